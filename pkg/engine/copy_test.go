package engine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/backend/builtin"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

var hardXFS = []string{"sizeLimit", "hard", "fstype", "xfs"}

func (n *node) trySnapshot(name string, of Volume) (Volume, error) {
	return n.CreateSnapshot(n.t.Context(), name, of.ID, volume.SnapshotClass{})
}

func (n *node) snapshotOf(v Volume, name string) Volume {
	n.t.Helper()
	made, err := n.trySnapshot(name, v)
	testenv.Must(n.t, err)
	return made
}

func (n *node) tryCopy(name string, from Volume, size int64, parameters ...string) (Volume, error) {
	request := n.request(name, size, parameters...)
	request.Source = Source{ID: from.ID, Snapshot: from.Snapshot}
	if from.Block {
		request.Class, _ = request.Class.WithAccess(true, "")
	}
	return n.Create(n.t.Context(), request)
}

// withContent calls use with the file that stands for a volume's content, while the volume is mounted.
func (n *node) withContent(v Volume, use func(*os.File)) {
	n.t.Helper()
	testenv.NeedRoot(n.t)
	target := n.target("content-" + v.Name)
	testenv.Must(n.t, n.Publish(PublishRequest{ID: v.ID, Target: target, Block: v.Block}))
	name := target + "/data"
	if v.Block {
		name = target
	}
	file, err := os.OpenFile(name, os.O_RDWR|os.O_CREATE, 0o644)
	testenv.Must(n.t, err)
	use(file)
	testenv.Must(n.t, errors.Join(file.Close(), n.Unpublish(v.ID, target)))
}

func (n *node) put(v Volume, text string) {
	n.t.Helper()
	n.withContent(v, func(file *os.File) {
		_, err := file.WriteString(text)
		testenv.Must(n.t, err)
	})
}

func (n *node) wantContent(v Volume, text string) {
	n.t.Helper()
	n.withContent(v, func(file *os.File) {
		if found, err := io.ReadAll(io.LimitReader(file, int64(len(text)))); err != nil || string(found) != text {
			n.t.Errorf("%s begins with %.20q (%v), want %.20q", v.Name, found, err, text)
		}
	})
}

func (n *node) deleteAll() {
	n.t.Helper()
	for _, v := range n.List() {
		testenv.Must(n.t, n.Delete(v.ID))
	}
	for _, v := range n.Snapshots() {
		testenv.Must(n.t, n.DeleteSnapshot(v.ID))
	}
	n.wantNoImages()
}

// copiesBetweenKinds snapshots and clones a mounted volume of each kind, and restores it as each kind after the source
// has gone.
func copiesBetweenKinds(t *testing.T, disk string, kinds ...[]string) {
	n := startNode(t, disk)
	for _, from := range kinds {
		source, err := n.tryCreate("source", 16*mebibyte, from...)
		testenv.Must(t, err)
		var snapshot, clone Volume
		n.withContent(source, func(file *os.File) {
			_, err := file.WriteString("before") // and not synced
			testenv.Must(t, err)
			snapshot = n.snapshotOf(source, "source")
			clone, err = n.tryCopy("clone", source, 0, from...)
			testenv.Must(t, err)
		})
		n.put(source, "after!")
		testenv.Must(t, n.Delete(source.ID))
		n.restart()
		n.wantContent(clone, "before")
		for i, to := range kinds {
			restored, err := n.tryCopy(fmt.Sprint("restored", i), snapshot, source.Size+8*mebibyte, to...)
			if err != nil || restored.Size != max(source.Size+8*mebibyte,
				builtin.All().Of(restored.Volume).Limits(restored.Volume).MinSize) {
				t.Fatalf("%q as %q: %+v, %v", from, to, restored.Volume, err)
			}
			n.wantContent(restored, "before")
		}
		n.deleteAll()
	}
}

func TestCopiesKeepTheirInstantBetweenAllKinds(t *testing.T) {
	for _, fstype := range []string{"ext4", "xfs", "btrfs"} {
		t.Run(fstype, func(t *testing.T) {
			t.Parallel()
			copiesBetweenKinds(t, testenv.NewFilesystem(t, fstype, 4<<30).Path+"/disk", nil, hard, hardXFS)
		})
	}
}

func TestRawDevicesAreCopiedWithWhatTheyHaveNotSynced(t *testing.T) {
	for _, fstype := range []string{"ext4", "xfs"} {
		n := startNode(t, testenv.NewFilesystem(t, fstype, 512*mebibyte).Path+"/disk")
		source, err := n.tryBlock("source", 4*mebibyte)
		testenv.Must(t, err)
		var snapshot Volume
		n.withContent(source, func(file *os.File) {
			_, err := file.WriteString("before")
			testenv.Must(t, err)
			snapshot = n.snapshotOf(source, "s")
		})
		n.put(source, "after!")
		restored, err := n.tryCopy("restored", snapshot, 8*mebibyte)
		testenv.Must(t, err)
		n.wantContent(restored, "before"+strings.Repeat("\x00", 8*mebibyte-6))
		request := n.request("as-files", 8*mebibyte)
		request.Source = Source{ID: snapshot.ID, Snapshot: true}
		_, err = n.Create(t.Context(), request)
		wantError(t, err, volume.ErrInvalid, "volumeMode: Block")
		n.deleteAll()
	}
}

func TestSnapshotsAndVolumesNeverPassForEachOther(t *testing.T) {
	n := startNode(t)
	v, other := n.create("one"), n.create("other")
	snapshot := n.snapshotOf(v, "one")
	wantError(t, n.Publish(PublishRequest{ID: snapshot.ID, Target: n.target("t")}), volume.ErrNotFound)
	testenv.Must(t, errors.Join(n.Delete(snapshot.ID), n.DeleteSnapshot(v.ID)))
	if again := n.snapshotOf(v, "one"); again.ID != snapshot.ID || !again.Since.Equal(snapshot.Since) ||
		len(n.List()) != 2 {
		t.Errorf("a retry gave %+v, and %d volumes are left", again.Volume, len(n.List()))
	}
	_, err := n.trySnapshot("one", other)
	wantError(t, err, volume.ErrExists)
	_, err = n.trySnapshot("of-a-snapshot", snapshot)
	wantError(t, err, volume.ErrNotFound)
	_, err = n.tryCopy("other", v, 0)
	wantError(t, err, volume.ErrExists, "other content")
	n.wantIntact(other)
}

func TestARestoreKnowsItsSnapshotOnAnotherDiskButNoOtherOfThatName(t *testing.T) {
	n := startNode(t)
	first := n.snapshotOf(n.create("one"), "nightly")
	restored, err := n.tryCopy("restored", first, 0)
	testenv.Must(t, errors.Join(err, n.DeleteSnapshot(first.ID)))
	followed := Volume{Volume: new(*first.Volume)}
	for _, disk := range []volume.DiskID{volume.NewDiskID(), first.ID.Disk()} { // away, and back again
		followed.ID = volume.FollowingID(disk, followed.ID)
		if again, err := n.tryCopy("restored", followed, 0); err != nil || again.ID != restored.ID {
			t.Errorf("a retry from %s gave %+v, %v", followed.ID, again.Volume, err)
		}
	}
	_, err = n.tryCopy("restored", n.snapshotOf(n.create("other"), "nightly"), 0)
	wantError(t, err, volume.ErrExists, "other content")
}

func TestContentThatDoesNotFitAHardSizeIsRefused(t *testing.T) {
	testenv.NeedRoot(t)
	n := startNode(t)
	v := n.create("soft")
	testenv.Write(t, v.HostPath()+"/big", strings.Repeat("x", 9*mebibyte))
	_, err := n.tryCopy("hard", v, 8*mebibyte, hard...)
	wantError(t, err, volume.ErrOutOfRange, "larger request")
	n.deleteAll()
}

func TestACopyOutlivesItsCallAndKeepsItsSource(t *testing.T) {
	n, reached, proceed := newNode(t), make(chan struct{}), make(chan struct{})
	n.options.hook = func(op, _ string) error {
		if op == "syncfs" {
			close(reached)
			<-proceed
		}
		return nil
	}
	n.restart()
	v := n.create("source")
	request := n.request("clone", 0)
	request.Source.ID = v.ID
	for range 2 {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		_, err := n.Create(ctx, request)
		cancel()
		wantError(t, err, volume.ErrBusy, "still copying")
		<-reached
	}
	wantError(t, n.Delete(v.ID), volume.ErrRefused, "being copied")
	if listed := n.List(); len(listed) != 1 {
		t.Errorf("a half-made clone is listed: %v", listed)
	}
	close(proceed)
	clone, err := n.Create(t.Context(), request)
	testenv.Must(t, errors.Join(err, n.Delete(v.ID)))
	testenv.WantFile(t, clone.HostPath()+"/data", "source")
	if again, err := n.Create(t.Context(), request); err != nil || again.ID != clone.ID {
		t.Errorf("a retry after the source had gone gave %v, %v", again, err)
	}
}

func TestSnapshotAndRestoreSurviveAFaultAtEveryStep(t *testing.T) {
	atEveryStep(t, func(n *node, during func(func())) {
		source := n.create("source")
		var snapshot, restored Volume
		both := func() (err error) {
			acknowledged := snapshot
			if snapshot, err = n.trySnapshot("s", source); err != nil {
				snapshot = acknowledged
				return err
			}
			if acknowledged.Volume != nil && acknowledged.ID != snapshot.ID {
				n.t.Errorf("acknowledged %s, then answered %s", acknowledged.ID, snapshot.ID)
			}
			restored, err = n.tryCopy("restored", snapshot, 0)
			return err
		}
		during(func() { _ = both() })
		for _, v := range append(n.List(), n.Snapshots()...) {
			testenv.WantFile(n.t, v.HostPath()+"/data", "source")
		}
		testenv.Eventually(n.t, both)
		testenv.WantFile(n.t, restored.HostPath()+"/data", "source")
		testenv.Must(n.t, n.DeleteSnapshot(snapshot.ID))
		n.wantOnly("restored", "source")
	})
}

func TestAFailedFillLeavesNothing(t *testing.T) {
	n, broken := startNode(t), errors.New("broken")
	_, err := n.Fill(t.Context(), n.request("v", 1, "keepDeletedFor", "1h"),
		func(_ context.Context, to tree.Place, _ func(int64, bool) error) error {
			return errors.Join(to.Dir.WriteFile("half", nil), broken)
		})
	if !errors.Is(err, broken) {
		t.Fatal(err)
	}
	n.wantOnly()
}

func TestReadHoldsStillOrFails(t *testing.T) {
	n := startNode(t)
	v := n.create("v")
	err := n.Read(t.Context(), v.ID, func(ctx context.Context, _ Volume, _ tree.Place) error {
		n.mount(v, "pod")
		return ctx.Err()
	})
	wantError(t, err, volume.ErrRefused, "a pod mounted")
	testenv.Must(t, n.Read(t.Context(), v.ID, func(_ context.Context, _ Volume, from tree.Place) error {
		testenv.Write(t, n.target("pod/data"), "later")
		testenv.WantFile(t, from.Dir.Path("data"), "v")
		return nil
	}))
	n.wantOnly("v")
}

func TestReadFailsIfSomethingThatIsNoPodWrites(t *testing.T) {
	n := startApart(t)
	v := n.create("v")
	testenv.Write(t, v.HostPath()+"/deep/er/file", "before")
	for _, name := range []string{"/deep/er/file", "/new"} {
		wantError(t, n.Read(t.Context(), v.ID, func(context.Context, Volume, tree.Place) error {
			return os.WriteFile(v.HostPath()+name, []byte("after!"), 0o644)
		}), volume.ErrRefused, "not one of its pods")
		testenv.Must(t, n.Read(t.Context(), v.ID, func(context.Context, Volume, tree.Place) error { return nil }))
	}
}
