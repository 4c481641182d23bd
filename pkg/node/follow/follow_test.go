package follow

import (
	"crypto/rand"
	"errors"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// prepare gives node a the volume, with a scheduled snapshot of "first" and the VolumeSnapshot s of "second".
func prepare(t *testing.T, block bool) (w *world, a, b *node, v engine.Volume, point string) {
	t.Parallel()
	w = newWorld(t)
	a, b = w.addNode("a"), w.addNode("b")
	v = a.create(block)
	write(t, v, "first")
	point = a.schedule(v)
	write(t, v, "second")
	a.takeSnapshot(v, "s")
	write(t, v, "present")
	return w, a, b, v, point
}

func (m *move) awaitDrafts() {
	m.from.w.t.Helper()
	m.from.w.eventually("the drafts", func() bool {
		d := m.to.draftsOf(m.copy.ID)
		d.Lock()
		defer d.Unlock()
		return len(d.whole) == 2
	})
}

func TestBothKindsFollowThereAndBack(t *testing.T) {
	for name, block := range map[string]bool{"files": false, "block": true} {
		t.Run(name, func(t *testing.T) {
			w, a, b, v, point := prepare(t, block)
			taken := a.snapshotOf("s").Since
			for _, way := range [][2]*node{{a, b}, {b, a}, {a, b}} {
				m := w.startMove(way[0], way[1], v)
				m.awaitDrafts()
				if m.from.Pending(v.ID) == 0 || len(m.to.Engine.Snapshots()) > 0 {
					t.Fatal("a snapshot has followed before the commit")
				}
				m.commit()
				w.eventually("the hand-over", func() bool { return m.from.Pending(v.ID) == 0 })
				wantData(t, m.to.snapshotOf("s"), "second")
				if len(m.from.Engine.Snapshots()) != 1 || len(m.from.inHistory("*/snapshots/config")) != 1 {
					t.Fatal("a snapshot was given up while the move could be reverted")
				}
				m.end()
				m.awaitFollowed()
				v = m.copy
			}
			a.stop()
			b.restart()
			s := b.snapshotOf("s")
			if left := b.inHistory("*/arriving/*"); !s.Since.Equal(taken) || s.Source != v.ID || len(left) > 0 {
				t.Errorf("the snapshot is %+v, and the drafts are %q", s.Volume, left)
			}
			_, err := b.Engine.Replace(t.Context(), []engine.Replacement{{ID: v.ID, Snapshot: s.ID}}, func() {})
			testenv.Must(t, err)
			wantData(t, v, "second")
			b.wantRevert(v, point, "first")
		})
	}
}

func TestEarlierSnapshotsJoinThoseOfTheNewNodeAfterThePurgeAndRestarts(t *testing.T) {
	w, a, b, v, point := prepare(t, false)
	w.onCall.Store(new(func(method string) error {
		if strings.HasPrefix(method, "Expect") {
			return nil
		}
		return volume.ErrOffline
	}))
	m := w.startMove(a, b, v)
	w.eventually("the keys", func() bool { return len(b.inHistory("*/snapshots/config")) == 1 })
	m.commit()
	m.end()
	testenv.Must(t, w.api.Client.Moves().Remove(t.Context(), &m.VolumeMove, nil))
	later := b.schedule(m.copy)
	a.restart()
	b.restart()
	w.onCall.Store(nil)
	m.awaitFollowed()
	found, err := b.history.Verify(t.Context(),
		nodeapi.Verify{Keeping: volume.Snapshots, Volume: m.copy.ID}, noProgress)
	if err != nil || len(found.Points) != 2 || len(found.Damaged)+len(found.Faults) > 0 {
		t.Fatalf("the check of the repository gives %+v, %v", found, err)
	}
	b.wantRevert(m.copy, point, "first")
	b.wantRevert(m.copy, later, "present")
	b.schedule(m.copy)
	wantData(t, b.snapshotOf("s"), "second")
}

func TestBothNodesMayRestartAtEachCall(t *testing.T) {
	w, a, b, v, point := prepare(t, false)
	w.onCall.Store(new(func(string) error { return volume.ErrOffline }))
	m := w.startMove(a, b, v)
	m.commit()
	m.end()
	for allowed := 0; len(a.inHistory("*"))+len(a.Engine.Snapshots()) > 0; allowed++ {
		a.stop()
		b.restart()
		var mu sync.Mutex
		calls := 0
		w.onCall.Store(new(func(string) error {
			mu.Lock()
			defer mu.Unlock()
			if calls++; calls > allowed {
				return volume.ErrOffline
			}
			return nil
		}))
		a.restart()
		w.eventually("a call to fail", func() bool {
			mu.Lock()
			defer mu.Unlock()
			return calls > allowed || len(a.inHistory("*")) == 0
		})
		id := kube.StatusHandle(w.content("s"))
		if !a.InUse(id) && len(b.Engine.Namesakes(id)) == 0 {
			t.Fatalf("after %d calls no node has the snapshot", allowed)
		}
	}
	wantData(t, b.snapshotOf("s"), "second")
	b.wantRevert(m.copy, point, "first")
}

func TestAnUndoneMoveLeavesNothing(t *testing.T) {
	w, a, b, v, point := prepare(t, false)
	m := w.startMove(a, b, v)
	m.awaitDrafts()
	m.Status.Undo("it was cancelled")
	w.api.Put(&m.VolumeMove)
	testenv.Eventually(t, func() error { return b.Engine.DeleteIncoming(m.copy.ID) })
	m.enter(v1alpha1.MoveEnded)
	w.eventually("nothing to be left", func() bool {
		return len(b.inHistory("*"))+len(a.inHistory("*/leaving")) == 0 && a.Pending(v.ID) == 0
	})
	wantData(t, a.snapshotOf("s"), "second")
	a.wantRevert(v, point, "first")
}

func TestAStandbyKeepsNothingOfAnUndoneSwitchOver(t *testing.T) {
	w, a, b, v, _ := prepare(t, false)
	m := w.planMove(a, b, v)
	var err error
	m.copy, err = b.Engine.CreateStandby(t.Context(), v.Volume, 0)
	testenv.Must(t, err)
	m.enter(v1alpha1.MoveCopying)
	m.awaitDrafts()
	m.Status.Undo("it was cancelled")
	m.enter(v1alpha1.MoveEnded)
	w.eventually("nothing to be left", func() bool { return len(b.inHistory("*/*")) == 0 })
	if kept := b.Engine.Namesakes(v.ID); len(kept) != 1 || kept[0].State != volume.Standby {
		t.Fatalf("the node has %+v", kept)
	}
}

func TestARevertedMoveTakesItsSnapshotsBack(t *testing.T) {
	w, a, b, v, point := prepare(t, false)
	m := w.startMove(a, b, v)
	m.awaitDrafts()
	m.commit()
	w.eventually("the hand-over", func() bool { return a.Pending(v.ID) == 0 })
	b.stop()
	m.enter(v1alpha1.MoveReverting)
	a.bind(v.ID)
	m.Status.Undo("the destination is lost")
	testenv.Must(t, a.Engine.Unfence(v.ID))
	m.enter(v1alpha1.MoveEnded)
	w.eventually("the note to go", func() bool { return len(a.inHistory("*/leaving")) == 0 })
	wantData(t, a.snapshotOf("s"), "second")
	a.wantRevert(v, point, "first")
}

func TestASnapshotWithoutRoomStaysUntilThereIsSome(t *testing.T) {
	w, a, b, v, point := prepare(t, false)
	large := make([]byte, 24*mebibyte)
	_, _ = rand.Read(large)
	testenv.Write(t, dataPath(v), string(large))
	a.takeSnapshot(v, "large")
	testenv.Write(t, dataPath(v), "present")
	ballast := b.disk.Path + "/ballast"
	testenv.Write(t, ballast, strings.Repeat("x", int(b.Engine.Disks()[0].Free-23*mebibyte)))
	m := w.startMove(a, b, v)
	m.commit()
	m.end()
	w.eventually("the event, and the others", func() bool {
		events, err := w.api.Client.Events("shop").List(t.Context(), metav1.ListOptions{})
		return err == nil && len(events.Items) == 1 && events.Items[0].Reason == volume.EventSnapshotsLeft &&
			strings.Contains(events.Items[0].Message, "VolumeSnapshot large is still on node a") &&
			a.Pending(v.ID) == 0 && len(a.Engine.Snapshots()) == 1
	})
	wantData(t, a.snapshotOf("large"), string(large))
	wantData(t, b.snapshotOf("s"), "second")
	b.wantRevert(m.copy, point, "first")

	testenv.Must(t, os.Remove(ballast))
	m.awaitFollowed()
	wantData(t, b.snapshotOf("large"), string(large))
}

func TestANodeTakesOnlyWhatTheClusterLeadsToIt(t *testing.T) {
	w, a, b, v, _ := prepare(t, false)
	w.onCall.Store(new(func(string) error { return volume.ErrOffline }))
	_, followers, err := (&sender{Service: a.Service, source: v.ID}).look(t.Context())
	testenv.Must(t, err)
	repository, snapshot := followers[0].Follower, followers[1].Follower
	repository.PV, snapshot.PV = v.Name, v.Name
	want := func(what string, kind error, caller string, f nodeapi.Follower) {
		t.Helper()
		if err := b.Expect(t.Context(), caller, f); !errors.Is(err, kind) {
			t.Errorf("%s: got %v, want %v", what, err, kind)
		}
	}
	want("with no move", volume.ErrBusy, "a", repository)
	m := w.startMove(a, b, v)
	want("from a third node", volume.ErrBusy, "c", repository)
	if _, err := b.Keep(t.Context(), "a", snapshot); !errors.Is(err, volume.ErrBusy) {
		t.Errorf("before the commit: %v", err)
	}
	m.commit()
	want("a third node's repository", volume.ErrRefused, "c", repository)
	want("a third node's snapshot", volume.ErrBusy, "c", snapshot)
	want("the repository", nil, "a", repository)
	want("the snapshot", nil, "a", snapshot)
	repository.Repository.Config[0]++
	want("another repository", volume.ErrRefused, "a", repository)
	repository.Repository.Keys["../config"] = nil
	want("a key with a path", volume.ErrInvalid, "a", repository)
	snapshot.Snapshot.Source = volume.NewID(v.ID.Disk(), "pvc-other")
	want("another volume's snapshot", volume.ErrInvalid, "a", snapshot)
}

func TestDraftsThatNoSenderComesBackForAreErased(t *testing.T) {
	w, a, b, v, _ := prepare(t, false)
	m := w.startMove(a, b, v)
	m.awaitDrafts()
	w.onCall.Store(new(func(string) error { return volume.ErrOffline }))
	drafts := func(after time.Duration) int {
		b.sweepDrafts(t.Context(), time.Now().Add(after))
		return len(b.inHistory("*/arriving/*"))
	}
	if drafts(2*draftsStay) != 2 {
		t.Fatal("they were erased during the move")
	}
	m.commit()
	if drafts(0) != 2 || drafts(2*draftsStay) != 0 || len(b.inHistory("*/snapshots/config")) != 1 {
		t.Fatalf("after the move the folder has %q", b.inHistory("*/*/*"))
	}
}
