package engine

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// holding makes a volume of a claim, whose content is its age and its name.
func (n *node) holding(name string, k kind, age string) Volume {
	n.t.Helper()
	request := n.requestFor(name, fresh(k, false))
	request.Class.Claim = volume.Claim{Namespace: "shop", Name: name}
	v, err := n.Fill(n.t.Context(), request, filling(age+name))
	testenv.Must(n.t, err)
	return v
}

func fromBackup(v Volume, age string) Replacement {
	point := volume.Point{Size: v.Size, Block: v.Block, Bytes: pageBytes}
	return Replacement{ID: v.ID, Backup: &Backup{Point: point, Write: filling(age + v.Name)}}
}

func (n *node) tryReplace(replacements ...Replacement) ([]Volume, error) {
	return n.Replace(n.t.Context(), replacements, func() {})
}

func (n *node) replace(replacements ...Replacement) []Volume {
	n.t.Helper()
	old, err := n.tryReplace(replacements...)
	testenv.Must(n.t, err)
	return old
}

// startReplace returns once the Replace waits for the users.
func (n *node) startReplace(ctx context.Context, replacements ...Replacement) <-chan error {
	n.t.Helper()
	waiting, ended, e := make(chan struct{}), make(chan error, 1), n.Engine
	go func() {
		_, err := e.Replace(ctx, replacements, func() { close(waiting) })
		ended <- err
	}()
	select {
	case <-waiting:
	case err := <-ended:
		ended <- err
	}
	return ended
}

func (n *node) wantAge(age string, group ...Volume) {
	n.t.Helper()
	if has := n.sharedContent(group); has != age {
		n.t.Fatalf("the volumes have the %s data", has)
	}
}

func (n *node) tryMount(v Volume) error {
	return n.Publish(PublishRequest{ID: v.ID, Target: n.target("another"), Block: v.Block})
}

func TestAReplaceWaitsForEveryUserAndKeepsNewOnesOff(t *testing.T) {
	for _, k := range []kind{softKind, rawKind, ext4Kind} {
		t.Run(k.name, func(t *testing.T) {
			t.Parallel()
			n, began := startApart(t), time.Now().Truncate(time.Millisecond)
			idle, used := n.holding("idle", softKind, "old"), n.holding("used", k, "old")
			pod := promise{id: used.ID, kind: k}
			testenv.Must(t, n.publishFor(pod))
			ended := n.startReplace(t.Context(), fromBackup(idle, "new"), fromBackup(used, "new"))
			for _, v := range []Volume{idle, used} {
				testenv.Eventually(t, func() error {
					if err := n.tryMount(v); err == nil || !strings.Contains(err.Error(), "being replaced") {
						return errors.Join(errors.New("it is not held"), err)
					}
					return nil
				})
			}
			_, err := n.tryReplace(fromBackup(idle, "other"))
			wantError(t, err, volume.ErrBusy, "already")
			time.Sleep(2 * usersPoll)
			testenv.WantFile(t, idle.HostPath()+"/data", "oldidle")
			n.wantAge("old", used) // its pod's call may be repeated
			testenv.Must(t, errors.Join(n.endPod(used.ID, n.podOf(used.ID)), <-ended))
			n.wantAge("new", idle, used)
			n.wantOldData([]Volume{idle, used}, n.Trash(), began)
			n.wantEmptied()
		})
	}
}

func TestAWaitingReplaceGivesUpCleanly(t *testing.T) {
	for name, c := range map[string]struct {
		meanwhile func(n *node, other Volume, cancel func()) error
		phrase    string
	}{
		"cancel": {func(_ *node, _ Volume, cancel func()) error { cancel(); return nil }, "canceled"},
		"stop":   {func(n *node, _ Volume, _ func()) error { return n.tryRestart() }, ""},
		"delete": {func(n *node, v Volume, _ func()) error { return n.Delete(v.ID) }, "has no volume"},
		"fence":  {func(n *node, v Volume, _ func()) error { return n.Fence(v.ID) }, "being moved"},
		"grow":   {func(n *node, v Volume, _ func()) error { return n.ReserveGrowth(v.ID, 4*mebibyte) }, "grew"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startApart(t)
			used, other := n.holding("used", softKind, "old"), n.holding("other", rawKind, "old")
			pod := n.mount(used, "pod")
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			ended := n.startReplace(ctx, fromBackup(used, "new"), fromBackup(other, "new"))
			testenv.Eventually(t, func() error { return c.meanwhile(n, other, cancel) })
			if err := <-ended; err == nil || !strings.Contains(err.Error(), c.phrase) {
				t.Fatalf("got %v, want %q", err, c.phrase)
			}
			n.wantAge("old", used)
			if name != "delete" {
				testenv.Must(t, n.Unfence(other.ID))
				n.wantAge("old", other)
			}
			testenv.Must(t, n.Unpublish(used.ID, pod))
			n.wantEmptied()
		})
	}
}

func TestAReplaceThatIsCancelledAsItBeginsToWaitChangesNothing(t *testing.T) {
	n := startApart(t)
	v := n.holding("v", ext4Kind, "old")
	ctx, cancel := context.WithCancel(t.Context())
	if _, err := n.Replace(ctx, []Replacement{fromBackup(v, "new")}, cancel); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
	n.wantAge("old", v)
	n.wantEmptied()
}

func TestAReplaceStopsNoPodWhileItsVolumeIsBeingCopied(t *testing.T) {
	n := startApart(t)
	v := n.holding("v", softKind, "old")
	reader, err := n.captures.Pin(t.Context(), Source{ID: v.ID})
	testenv.Must(t, err)
	_, err = n.Replace(t.Context(), []Replacement{fromBackup(v, "new")}, func() { t.Error("it waits for the pods") })
	reader.Unpin()
	wantError(t, err, volume.ErrRefused, "moved, copied or exported")
	n.wantAge("old", v)
	n.wantEmptied()
}

func TestAReplaceMendsMissingDataAndAnImageThatNoLongerMounts(t *testing.T) {
	n := startApart(t)
	lost, lostImage := n.holding("lost", nestedKind, "old"), n.holding("lost-image", rawKind, "old")
	broken := n.holding("broken", ext4Kind, "old")
	testenv.Must(t, errors.Join(os.RemoveAll(n.disk+"/shared"), os.Remove(lostImage.HostPath()),
		writeDurably(n.disk, broken.HostPath(), strings.Repeat("x", pageBytes), 0)))
	old := n.replace(fromBackup(lost, "new"), fromBackup(lostImage, "new"), fromBackup(broken, "new"))
	n.wantAge("new", lost, lostImage, broken)
	for i, v := range []Volume{lost, lostImage, broken} {
		if _, err := n.tryReplace(Replacement{ID: v.ID, Trashed: old[i].ID}); err == nil {
			t.Errorf("%s was given data that is not there", v.Name)
		}
	}
	n.wantAge("new", lost, lostImage, broken)
	n.wantEmptied()
}

func TestAReplaceRefusesBeforeItHoldsAnything(t *testing.T) {
	n := startApart(t)
	v, other := n.holding("v", nestedKind, "old"), n.holding("other", rawKind, "old")
	large := n.holding("large", kind{size: 128 * mebibyte, block: true}, "old")
	foreign := n.snapshotOf(n.create("foreign"), "foreign")
	huge, tooLarge := fromBackup(v, "new"), fromBackup(other, "new")
	huge.Backup.Point.Bytes, tooLarge.Backup.Point.Size = 1<<30, 2*mebibyte
	failing := fromBackup(other, "new")
	failing.Backup.Write = func(context.Context, tree.Place, func(int64, bool) error) error {
		return volume.ErrOffline.Errorf("the bucket is away")
	}
	othersOld := n.replace(fromBackup(other, "old"))[0]
	refuses := func(kind volume.Kind, phrase string, replacements ...Replacement) {
		t.Helper()
		_, err := n.Replace(t.Context(), replacements, func() { t.Error("it stops the pods") })
		wantError(t, err, kind, phrase)
	}
	refuses(volume.ErrInvalid, "name a volume")
	refuses(volume.ErrBusy, "already", fromBackup(v, "new"), fromBackup(v, "new"))
	refuses(volume.ErrNoSpace, "needs "+volume.FormatBytes(1<<30), huge)
	refuses(volume.ErrNoSpace, "needs "+volume.FormatBytes(large.Size), fromBackup(v, "new"), fromBackup(large, "new"))
	refuses(volume.ErrOutOfRange, "does not fit", tooLarge)
	refuses(volume.ErrOffline, "bucket", fromBackup(v, "new"), failing)
	refuses(volume.ErrRefused, "namespace", Replacement{ID: v.ID, Snapshot: foreign.ID})
	refuses(volume.ErrInvalid, "volumeMode", Replacement{ID: v.ID, Snapshot: n.snapshotOf(other, "raw").ID})
	refuses(volume.ErrNotFound, "no earlier data", Replacement{ID: v.ID, Trashed: othersOld.ID})
	refuses(volume.ErrNotFound, "no earlier data", Replacement{ID: v.ID, Trashed: "x"})
	testenv.Must(t, errors.Join(os.Rename(n.disk+"/shared", n.disk+"/moved"), os.Symlink("moved", n.disk+"/shared")))
	refuses(volume.ErrRefused, "cannot be reached", fromBackup(v, "new"))
	testenv.Must(t, errors.Join(os.Remove(n.disk+"/shared"), os.Rename(n.disk+"/moved", n.disk+"/shared")))
	n.wantAge("old", v, other, large)
	n.wantEmptied()
}

func TestAnUndoKeepsTheSizeThatAVolumeHasGrownTo(t *testing.T) {
	n := startApart(t)
	v := n.holding("v", rawKind, "old")
	snapshot, old := n.snapshotOf(v, "s"), n.replace(fromBackup(v, "new"))[0]
	testenv.Must(t, n.ReserveGrowth(v.ID, 4*mebibyte))
	v, err := n.Get(v.ID)
	testenv.Must(t, err)
	for _, r := range []Replacement{{ID: v.ID, Trashed: old.ID}, {ID: v.ID, Snapshot: snapshot.ID}} {
		n.replace(r)
		n.wantAge("old", v)
	}
	if !slices.ContainsFunc(n.Trash(), func(kept Volume) bool { return kept.ID == old.ID }) {
		t.Error("the undo has used up its source")
	}
	n.wantEmptied()
}

// wantRoomOfANewVolume fills v, and a new volume of its kind.
func (n *node) wantRoomOfANewVolume(v Volume, k kind) {
	n.t.Helper()
	fill := func(v Volume) int64 {
		pod := n.mount(v, "filler")
		defer func() { testenv.Must(n.t, n.Unpublish(v.ID, pod)) }()
		return testenv.Fill(n.t, pod)
	}
	took, want := fill(v), fill(n.holding("like-"+v.Name, k, "new"))
	if max(took-want, want-took) > v.Size/8 {
		n.t.Errorf("a volume of %d bytes took %d, and a new one %d", v.Size, took, want)
	}
}

func TestReplacedDataIsHeldToTheHardSize(t *testing.T) {
	n := startApart(t)
	v := n.holding("v", ext4Kind, "old")
	reserved := n.Disks()[0].Reserved
	if n.replace(fromBackup(v, "new")); n.Disks()[0].Reserved != reserved {
		t.Errorf("the disk has reserved %d bytes, want %d", n.Disks()[0].Reserved, reserved)
	}
	n.wantRoomOfANewVolume(v, ext4Kind)
}
