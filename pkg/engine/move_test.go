package engine

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// startApart gives a node a filesystem of its own, so that its syncs wait for no other test.
func startApart(t *testing.T) *node {
	return startNode(t, testenv.NewFilesystem(t, "ext4", 256*mebibyte).Path+"/disk")
}

func (n *node) expect(v Volume) (Volume, error) {
	return n.CreateIncoming(n.t.Context(), IncomingRequest{Move: "move-1", Source: v.Volume, UsedBytes: v.UsedBytes})
}

// transfer streams v to its copy, and calls stop once the copy has caught up. It gives the receiver's error.
func transfer(ctx context.Context, from, to *node, v, arriving Volume, stop func()) error {
	return watchedTransfer(ctx, from, to, v, arriving, MoveWatcher{Stage: func(stage MoveStage) {
		if stage == MoveCaughtUp {
			stop()
		}
	}})
}

func watchedTransfer(ctx context.Context, from, to *node, v, arriving Volume, watcher MoveWatcher) error {
	near, far := net.Pipe()
	var sender sync.WaitGroup
	defer sender.Wait()
	sender.Go(func() { _ = from.SendMove(ctx, v.ID, near, watcher) })
	return to.Receive(ctx, arriving.ID, far)
}

func TestAMoveTakesTheLastWriteOfEveryBackend(t *testing.T) {
	for _, kind := range []string{"soft", "hard", "block"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			from, to := startApart(t), startApart(t)
			v, err := from.tryCreate("v", 16*mebibyte, "keepDeletedFor", "1h", "sizeLimit",
				strings.Replace(kind, "block", "hard", 1))
			path := from.target("pod") + "/data"
			if kind == "block" {
				testenv.Must(t, from.Delete(v.ID))
				v, err = from.tryBlock("v", 16*mebibyte)
				path = from.target("pod")
			}
			testenv.Must(t, err)
			pod := PublishRequest{ID: v.ID, Target: from.target("pod"), Block: v.Block}
			testenv.Must(t, errors.Join(from.Publish(pod), os.WriteFile(path, []byte("first"), 0o644)))
			arriving, err := to.expect(v)
			testenv.Must(t, err)
			caughtUp, received := make(chan struct{}), make(chan error, 1)
			go func() { received <- transfer(t.Context(), from, to, v, arriving, func() { close(caughtUp) }) }()
			select {
			case <-caughtUp:
			case err := <-received:
				t.Fatalf("the transfer ended before the fence: %v", err)
			}

			testenv.Must(t, errors.Join(from.Fence(v.ID), from.Publish(pod)))
			wantError(t, from.Publish(PublishRequest{ID: v.ID, Target: from.target("other"), Block: v.Block}),
				volume.ErrRefused, "being moved")
			_, err = from.Grow(v.ID, pod.Target, SizeRange{Required: 32 * mebibyte})
			wantError(t, err, volume.ErrRefused, "being moved")
			testenv.Must(t, errors.Join(os.WriteFile(path, []byte("last write"), 0o644),
				from.Unpublish(v.ID, pod.Target), <-received))

			from.restart()
			to.restart()
			for n, id := range map[*node]volume.ID{from: v.ID, to: arriving.ID} {
				wantError(t, n.Publish(PublishRequest{ID: id, Target: n.target("early"), Block: v.Block}),
					volume.ErrRefused, "being moved")
				wantError(t, n.Delete(id), volume.ErrRefused, "being moved")
			}
			wantError(t, from.DeleteIncoming(v.ID), volume.ErrRefused, "kept")
			testenv.Must(t,
				errors.Join(to.Activate(arriving.ID), to.Activate(arriving.ID), from.DeleteFenced(v.ID),
					from.DeleteFenced(v.ID)))
			wantError(t, to.DeleteIncoming(arriving.ID), volume.ErrRefused, "kept")
			wantError(t, to.DeleteFenced(arriving.ID), volume.ErrRefused, "kept")
			to.wantContent(arriving, "last write")
			if again, err := to.expect(v); err != nil || again.ID != arriving.ID || again.Size != v.Size ||
				again.KeepSeconds != v.KeepSeconds {
				t.Errorf("the move is now answered with %+v, %v", again.Volume, err)
			}
			if kind != "block" { // which left its first try in the trash
				from.wantOnly()
			}
		})
	}
}

func TestAMoveThatIsCutShortResumesOrLeavesNothing(t *testing.T) {
	from, to := startApart(t), startApart(t)
	v := from.create("v")
	for _, resume := range []bool{false, true} {
		arriving, err := to.expect(v)
		testenv.Must(t, err)
		ctx, cancel := context.WithCancel(t.Context())
		if transfer(ctx, from, to, v, arriving, cancel) == nil {
			t.Fatal("a volume that was never fenced has arrived")
		}
		to.restart()
		wantError(t, to.Activate(arriving.ID), volume.ErrRefused, "incoming")
		if !resume {
			testenv.Must(t, to.DeleteIncoming(arriving.ID))
			to.wantOnly()
			continue
		}
		testenv.WantFile(t, to.disk+"/.localpath/tmp/"+string(arriving.ID)+"/data", "v")
		testenv.Must(t,
			errors.Join(from.Fence(v.ID), transfer(t.Context(), from, to, v, arriving, nil), to.Activate(arriving.ID)))
		to.wantIntact(arriving)
	}
}

func TestAMoveIsRefusedWhereItDoesNotFitOrWouldReplaceAVolume(t *testing.T) {
	from, to := startApart(t), startApart(t)
	v := from.create("v")
	v.UsedBytes = 300 * mebibyte
	_, err := to.expect(v)
	wantError(t, err, volume.ErrNoSpace, "not 300")
	other := to.create("v")
	v.UsedBytes = 0
	_, err = to.expect(v)
	wantError(t, err, volume.ErrExists, "another volume")
	to.wantIntact(other)
}

func TestAVolumeThatGrowsDuringItsMoveArrivesWithItsNewSize(t *testing.T) {
	from, to := startApart(t), startApart(t)
	v, err := from.tryBlock("v", 4*mebibyte)
	testenv.Must(t, err)
	from.put(v, "content")
	_, err = to.expect(v)
	testenv.Must(t, errors.Join(err, from.Publish(PublishRequest{ID: v.ID, Target: from.target("pod"), Block: true})))
	_, err = from.Grow(v.ID, from.target("pod"), SizeRange{Required: 8 * mebibyte})
	testenv.Must(t, errors.Join(err, from.Unpublish(v.ID, from.target("pod")), from.Fence(v.ID)))
	v, err = from.Get(v.ID)
	testenv.Must(t, err)
	arriving, err := to.expect(v)
	if testenv.Must(t, err); arriving.Size != 8*mebibyte || len(to.Moving()) != 1 {
		t.Fatalf("the copy has %d bytes, and %d volumes are moving", arriving.Size, len(to.Moving()))
	}
	testenv.Must(t, errors.Join(transfer(t.Context(), from, to, v, arriving, nil), to.Activate(arriving.ID)))
	to.wantContent(arriving, "content")
}

func TestArrivingSurvivesAFaultAtEveryStep(t *testing.T) {
	from := startApart(t)
	v := from.create("v")
	testenv.Must(t, from.Fence(v.ID))
	atEveryStep(t, func(to *node, during func(func())) {
		var promised volume.ID
		arrive := func() error {
			arriving, err := to.expect(v)
			if err == nil {
				err = transfer(to.t.Context(), from, to, v, arriving, nil)
			}
			if err != nil {
				return err
			}
			if promised != "" && promised != arriving.ID {
				to.t.Fatalf("%s had arrived, and now it is %s", promised, arriving.ID)
			}
			promised = arriving.ID
			return to.Activate(arriving.ID)
		}
		during(func() { _ = arrive() })
		testenv.Eventually(to.t, arrive)
		to.wantOnly("v")
		to.wantIntact(to.List()[0])
	})
}

func TestAFenceCountsOnlyOnceItIsDurable(t *testing.T) {
	atEveryStep(t, func(n *node, during func(func())) {
		v := n.create("v")
		var fenced, departed error
		during(func() {
			if fenced = n.Fence(v.ID); fenced == nil {
				departed = n.DeleteFenced(v.ID)
			} else if len(n.Moving()) > 0 {
				n.t.Error("a fence that failed would let the last pass begin")
			}
		})
		if now, err := n.Get(v.ID); fenced == nil && err == nil && (now.State != volume.Fenced || departed == nil) {
			n.t.Fatalf("the volume is %s again", now.State)
		}
		if fenced != nil {
			testenv.Must(n.t, n.Unfence(v.ID))
			n.wantIntact(v)
			return
		}
		testenv.Eventually(n.t, func() error { return n.DeleteFenced(v.ID) })
		n.wantOnly()
	})
}

// neighbour is the Peers of a node that has one other.
type neighbour struct {
	*node
	fetches int
	sending sync.WaitGroup
}

// startNeighbours starts two nodes, of which the second reaches the first.
func startNeighbours(t *testing.T) (from, to *node, peer *neighbour) {
	from, to = startApart(t), startApart(t)
	peer = &neighbour{node: from}
	t.Cleanup(peer.sending.Wait)
	to.options.Peers = peer
	to.restart()
	return from, to, peer
}

func (p *neighbour) Describe(_ context.Context, source Source, _ volume.Claim) (*volume.Volume, error) {
	v, err := p.node.Describe(source)
	return v.Volume, err
}

func (p *neighbour) Fetch(ctx context.Context, source Source, _ volume.Claim) (io.ReadWriteCloser, error) {
	near, far := net.Pipe()
	p.fetches++
	p.sending.Go(func() { _ = p.SendCopy(ctx, source, far) })
	return near, nil
}

func TestACopyFromAnotherNode(t *testing.T) {
	from, to, peer := startNeighbours(t)
	v := from.create("v")
	snapshot := from.snapshotOf(v, "s")
	_, err := to.tryCopy("huge", snapshot, 1<<30, "sizeLimit", "hard")
	if wantError(t, err, volume.ErrNoSpace); peer.fetches > 0 {
		t.Error("the data was asked for before there was room for it")
	}
	for name, source := range map[string]Volume{"clone": v, "restored": snapshot} {
		made, err := to.tryCopy(name, source, 16*mebibyte, "sizeLimit", "hard")
		testenv.Must(t, err)
		to.wantContent(made, "v")
	}
	to.deleteAll()
	testenv.Must(t, os.RemoveAll(v.HostPath()))
	_, err = to.tryCopy("empty", v, 0)
	wantError(t, err, volume.ErrNotFound, "missing")
	to.wantOnly()
}

func TestOnlyItsMoveCanEndACopy(t *testing.T) {
	from, to := startApart(t), startApart(t)
	v := from.create("v")
	wantKept := func(n *node, v Volume, state volume.State) {
		t.Helper()
		for verb, call := range map[string]func(){
			"Delete":         func() { _ = n.Delete(v.ID) },
			"DeleteIfNew":    func() { _ = n.DeleteIfNew(v.ID) },
			"DeleteSnapshot": func() { _ = n.DeleteSnapshot(v.ID) },
			"Disown":         func() { _ = n.Disown(v.ID) },
			"Purge":          func() { _ = n.Purge(v.ID) },
			"Restore":        func() { _, _ = n.Restore(t.Context(), v.ID) },
			"RemoveStray":    func() { _ = n.RemoveStray(n.disk + "/" + v.Path) },
			"Create":         func() { _, _ = n.tryCreate("v", v.Size) },
		} {
			call()
			if moving := n.Moving(); len(moving) != 1 || moving[0].ID != v.ID || moving[0].State != state {
				t.Fatalf("%s has ended a volume that was %s", verb, state)
			}
		}
	}
	arriving, err := to.expect(v)
	testenv.Must(t, errors.Join(err, from.Fence(v.ID)))
	wantKept(from, v, volume.Fenced)
	wantKept(to, arriving, volume.Incoming)
	testenv.Must(t, transfer(t.Context(), from, to, v, arriving, nil))
	wantKept(to, arriving, volume.Arrived)
	testenv.Must(t, to.Activate(arriving.ID))
	to.wantIntact(arriving)
}
