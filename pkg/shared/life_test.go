package shared

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

var byClaim = settings{"pathPattern": "{{ .PVC.Namespace }}/{{ .PVC.Name }}/"}

func TestNodesCreateAndDeleteTheSameVolumesAtOnce(t *testing.T) {
	c := newCluster(t)
	nodes := c.nodes("a", "b", "c")
	each := func(call func(*node, int) error) {
		var running sync.WaitGroup
		for _, n := range nodes {
			for i := range 6 {
				running.Go(func() {
					if err := call(n, i); err != nil {
						t.Error(err)
					}
				})
			}
		}
		running.Wait()
	}
	each(func(n *node, i int) error {
		_, err := n.tryCreate(n.request(fmt.Sprint("v", i), byClaim))
		return err
	})
	found := nodes[1].Inventories()[0].Volumes
	if len(found) != 6 {
		t.Fatalf("the share has %+v", found)
	}
	each(func(n *node, i int) error { return n.Delete(found[i].ID) })
	_ = os.Remove(c.export + "/shop") // its maker need not have been the last to go
	c.waitEmpty()
}

func TestDataIsNotErasedUnderACutOffNode(t *testing.T) {
	c := newCluster(t)
	a, b := c.pair()
	v := a.create("data", nil)
	target := b.publish(v)
	wantError(t, a.Delete(v.ID), volume.ErrRefused, "mounted on node b")
	b.stop()
	a.waitLiving(c, "a")
	wantError(t, a.Delete(v.ID), volume.ErrRefused, "mounted on node b")

	c.gone.Store("b", nil)
	testenv.Must(t, a.Delete(v.ID))
	trash := a.Inventories()[0].Trash
	if len(trash) != 1 || time.Until(trash[0].Expires()) < 6*24*time.Hour {
		t.Fatalf("the trash has %+v", trash)
	}
	testenv.WantFile(t, target+"/file", "data")

	b.start().wait("")
	a.waitLiving(c, "a", "b")
	wantError(t, a.Purge(v.ID), volume.ErrRefused, "mounted on node b")
	testenv.Must(t, errors.Join(b.Unpublish(v.ID, target), a.Purge(v.ID)))
	c.waitEmpty()
}

func TestARebootEndsItsNodesMounts(t *testing.T) {
	a, b := newCluster(t).pair()
	v := a.create("data", nil)
	exclusive := engine.PublishRequest{ID: v.ID, Exclusive: true}
	target, err := b.tryPublish(exclusive)
	testenv.Must(t, err)
	a.waitLiving(a.cluster, "a", "b")
	_, err = a.tryPublish(exclusive)
	wantError(t, err, volume.ErrRefused, "allows one pod")
	b.stop()
	testenv.Must(t, unix.Unmount(target, 0))
	b.start()
	testenv.Eventually(t, func() error { return a.Delete(v.ID) })
	testenv.Must(t, b.Unpublish(v.ID, target))
	if _, err := os.Stat(target); err == nil {
		t.Error("the target is left")
	}
}

func TestTwoClustersLeaveEachOtherAlone(t *testing.T) {
	first := newCluster(t)
	second := first.beside()
	ours, theirs := first.oneEach(second)
	v, patterned := ours.create("data.1", nil), ours.create("site.1", byClaim)
	theirs.waitRuns(first)
	same := theirs.create("data.2", nil)
	reusing := settings{"pathPattern": byClaim["pathPattern"], "reuseDirectory": "true"}
	_, err := theirs.tryCreate(theirs.request("site.2", reusing))
	wantError(t, err, volume.ErrRefused, "another cluster's")
	_, err = theirs.tryCreate(theirs.request("site.3", byClaim))
	wantError(t, err, volume.ErrRefused, "belongs to volume site.1")
	wantError(t, theirs.Delete(v.ID), volume.ErrRefused, "another cluster's")
	wantError(t, theirs.SetClaim(v.ID, v.Claim), volume.ErrRefused, "still runs")
	if found := theirs.Inventories()[0]; len(found.Volumes) != 1 || len(found.Left) != 0 {
		t.Errorf("the second cluster sees %+v", found)
	}
	testenv.Must(t, theirs.Delete(same.ID))
	testenv.WantFile(t, first.file(v), "data.1")
	testenv.WantFile(t, first.file(patterned), "site.1")
}

// oneEach starts one node of each cluster, under one name.
func (c *cluster) oneEach(other *cluster) (own, others *node) {
	own, others = c.unmounted("a").mount().start(), other.unmounted("a").mount().start()
	own.wait("")
	others.wait("")
	return own, others
}

func (n *node) waitRuns(c *cluster) {
	testenv.Eventually(n.t, func() error {
		if !n.at(sharePath).now().members.runs(digest(c.id)) {
			return errors.New("it has not been heard")
		}
		return nil
	})
}

func TestAClaimWaitsForWhatALostClusterHasLeft(t *testing.T) {
	lost := newCluster(t)
	next := lost.beside()
	old, n := lost.oneEach(next)
	v := old.create("data.1", nil)
	old.publish(v)
	old.stop()
	n.waitLiving(lost)
	_, err := n.tryCreate(n.request("data.2", nil))
	wantError(t, err, volume.ErrRefused, "localpath recover data -n shop")
	next.annotations = settings{volume.StartEmpty: "true"}
	n.create("data.2", nil)

	if left := n.Inventories()[0].Left; len(left) != 1 || left[0].ID != v.ID {
		t.Fatalf("%+v are left", left)
	}
	testenv.Must(t, n.SetClaim(v.ID, v.Claim))

	old.start().wait("")
	_, err = old.tryPublish(engine.PublishRequest{ID: v.ID})
	wantError(t, err, volume.ErrRefused, "another cluster's")
	n.waitRuns(lost)
	wantError(t, n.Delete(v.ID), volume.ErrRefused, "still mounted")
}

func TestALostClustersSnapshotsAndTrashCanBeTakenOver(t *testing.T) {
	lost := newCluster(t)
	next := lost.beside()
	old, n := lost.oneEach(next)
	archived := settings{"archiveOnDelete": "true"}
	earlier, unrelated := old.create("data.1", archived), old.create("site.1", archived)
	testenv.Must(t, errors.Join(old.Delete(earlier.ID), old.Delete(unrelated.ID)))
	v := old.create("data.2", nil)
	snapshot, err := old.CreateSnapshot(t.Context(), "monday", v.ID, volume.SnapshotClass{})
	testenv.Must(t, err)
	n.waitRuns(lost)
	wantError(t, n.SetClaim(v.ID, v.Claim), volume.ErrRefused, "still runs")
	wantError(t, n.SetClaim(snapshot.ID, v.Claim), volume.ErrRefused, "still runs")
	if found := n.Inventories()[0]; len(found.Trash)+len(found.Snapshots)+len(found.LeftSnapshots) != 0 {
		t.Fatalf("of a cluster that runs, it sees %+v", found)
	}
	old.stop()
	n.waitLiving(lost)

	if left := n.Inventories()[0].LeftSnapshots; len(left) != 1 || left[0].ID != snapshot.ID {
		t.Fatalf("%+v are left", left)
	}
	testenv.Must(t, errors.Join(n.SetClaim(v.ID, v.Claim), n.SetClaim(snapshot.ID, v.Claim)))
	if trash := n.Inventories()[0].Trash; len(trash) != 1 || trash[0].ID != earlier.ID {
		t.Fatalf("the trash has %+v", trash)
	}
	restored, err := n.Restore(t.Context(), earlier.ID)
	testenv.Must(t, errors.Join(err, n.DeleteSnapshot(snapshot.ID)))
	testenv.WantFile(t, n.file(restored), "data.1")
	wantError(t, n.Purge(unrelated.ID), volume.ErrRefused, "another cluster's")
}

func TestTheTrashGivesAVolumeBack(t *testing.T) {
	a, b := newCluster(t).pair()
	class := settings{"pathPattern": byClaim["pathPattern"], "archiveOnDelete": "true"}
	v := a.create("data.1", class)
	testenv.Must(t, b.Delete(v.ID))
	next := a.create("data.2", class)
	restored, err := b.Restore(t.Context(), v.ID)
	testenv.Must(t, err)
	testenv.WantFile(t, a.publish(restored)+"/file", "data.1")
	testenv.WantFile(t, a.file(next), "data.2")
	wantError(t, a.Purge(v.ID), volume.ErrRefused, "not in the trash")

	testenv.Must(t, a.Delete(a.create("brief", settings{"keepDeletedFor": "1s"}).ID))
	testenv.Eventually(t, func() error { return testenv.Holds(a.export + "/.localpath/shared/aside") })
}

func TestMissingDataIsNeverMadeAgain(t *testing.T) {
	a, _ := newCluster(t).pair()
	v := a.create("data", nil)
	testenv.Must(t, os.RemoveAll(a.export+"/"+v.Path))
	_, err := a.tryCreate(a.request("data", nil))
	testenv.Must(t, err)
	_, err = a.tryPublish(engine.PublishRequest{ID: v.ID})
	wantError(t, err, volume.ErrNotFound, "is missing: put it back")
	testenv.Must(t, a.Delete(v.ID))
	a.waitEmpty()
}

func TestOnlyAVolumeThatWasNeverUsedIsAbandoned(t *testing.T) {
	a, b := newCluster(t).pair()
	used, bound, unused := a.create("used", nil), a.create("bound", nil), a.create("unused", nil)
	testenv.Must(t, errors.Join(b.Unpublish(used.ID, b.publish(used)), b.ClearNew(bound.ID)))
	time.Sleep(a.at(sharePath).beats(abandonAfter + 1))
	testenv.Must(t, errors.Join(a.DeleteIfNew(used.ID), a.DeleteIfNew(bound.ID), a.DeleteIfNew(unused.ID)))
	testenv.Must(t, testenv.Holds(a.export, ".localpath", bound.Path, used.Path))
}

func TestEachVolumeHasOneLivingKeeper(t *testing.T) {
	c := newCluster(t)
	a, b := c.pair()
	v := b.create("data", nil)
	wantKeeper := func(keeper, other *node) {
		t.Helper()
		testenv.Eventually(t, func() error {
			kept := keeper.List()
			if len(kept) != 1 || kept[0].UsedInodes != 2 || other != nil && len(other.List()) > 0 {
				return fmt.Errorf("%s keeps %+v", keeper.name, kept)
			}
			return nil
		})
	}
	wantKeeper(a, b)
	b.publish(v)
	wantKeeper(b, a)
	a.publish(v)
	wantKeeper(a, b)
	a.stop()
	wantKeeper(b, nil)
	_, err := b.CreateSnapshot(t.Context(), "after", v.ID, volume.SnapshotClass{})
	testenv.Must(t, err)
}

func TestAFullShareStillMountsAndDeletes(t *testing.T) {
	c := newCluster(t)
	c.export = testenv.NewFilesystem(t, "ext4", 16<<20, "nodelalloc").Path + "/export"
	testenv.Must(t, os.Mkdir(c.export, 0o755))
	a, b := c.pair()
	v := a.create("data", nil)
	testenv.Fill(t, c.export+"/"+v.Path)
	_, err := b.tryCreate(b.request("more", nil))
	if err == nil {
		t.Fatal("the share is not full")
	}
	testenv.Must(t, b.Unpublish(v.ID, b.publish(v)))
	testenv.Must(t, b.Delete(v.ID))
	c.waitEmpty()
}

func TestWhatAShareCannotGiveIsRefused(t *testing.T) {
	a, _ := newCluster(t).pair()
	for name, value := range (settings{"sizeLimit": "hard", "standby": "1m", "snapshot": "@daily", "nodePath": "/a"}) {
		_, err := a.tryCreate(a.request("data", settings{name: value}))
		wantError(t, err, volume.ErrInvalid, name)
	}
	a.waitEmpty()
}

func TestADirectoryIsAdoptedAndHandedBackAsItIs(t *testing.T) {
	a, b := newCluster(t).pair()
	testenv.Must(t, os.MkdirAll(a.export+"/shop/data/inner", 0o700))
	testenv.Write(t, a.export+"/shop/data/file", "theirs")
	adopt := func(name, path string, dryRun bool) (engine.Volume, error) {
		return a.Adopt(engine.AdoptRequest{Name: name, Path: sharePath + path, DryRun: dryRun})
	}
	if v, err := adopt("pv", "/shop/data", true); err != nil || v.ID != "" {
		t.Fatalf("a dry run gives %+v, %v", v.Volume, err)
	}
	v, err := adopt("pv", "/shop/data", false)
	testenv.Must(t, err)
	for path, words := range (settings{
		"/shop": "holds", "/shop/data/inner": "inside", "/shop/data": "belongs to", "/none": "missing",
		"/.localpath": "not allowed", "/shop/../shop": "under no",
	}) {
		for _, dryRun := range []bool{true, false} {
			_, err := adopt("other", path, dryRun)
			wantError(t, err, volume.ErrRefused, words)
		}
	}
	testenv.WantFile(t, b.publish(v)+"/file", "theirs")
	testenv.Must(t, errors.Join(a.Disown(v.ID), a.Disown(v.ID), a.Delete(v.ID)))
	testenv.WantFile(t, a.file(v), "theirs")
}
