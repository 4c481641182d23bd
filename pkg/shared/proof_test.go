package shared

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestAFolderThatEachNodeHasForItselfIsRefused(t *testing.T) {
	c := newCluster(t)
	for _, n := range []*node{c.unmounted("a").start(), c.unmounted("b").start()} {
		_, err := n.tryCreate(n.request("data", nil))
		wantError(t, err, volume.ErrNoSpace, "is not shared")
		testenv.Must(t, testenv.Holds(n.root+sharePath))
	}
}

func TestANodeWithoutTheMountWaitsAndWritesNothing(t *testing.T) {
	c := newCluster(t)
	a, _ := c.pair()
	v, late := a.create("data", nil), c.unmounted("c").start()
	target, err := late.tryPublish(engine.PublishRequest{ID: v.ID})
	wantError(t, err, volume.ErrOffline, "Mount one filesystem")
	wantError(t, late.Delete(v.ID), volume.ErrOffline, "offline on node c")
	if _, err := os.Stat(target); err == nil {
		t.Error("the pod has got a folder")
	}
	testenv.Must(t, testenv.Holds(late.root+sharePath))
	late.mount().wait("")
	testenv.WantFile(t, late.publish(v)+"/file", "data")
}

func TestACopyOfTheShareIsNeverServed(t *testing.T) {
	c := newCluster(t)
	a, _ := c.pair()
	v, stale := a.create("data", nil), c.unmounted("c")
	testenv.Run(t, "sh", "-c", `cp -a "$0"/. "$1" || true`, c.export, stale.root+sharePath) // heartbeats come and go
	stale.start().wait("no other node writes")
	_, err := stale.tryPublish(engine.PublishRequest{ID: v.ID})
	wantError(t, err, volume.ErrOffline, "not shared")

	stale.stop()
	testenv.Must(t, unix.Mount(stale.root+sharePath, a.root+sharePath, "", unix.MS_BIND, ""))
	wantError(t, a.Delete(v.ID), volume.ErrOffline, "offline")
	a.wait("no other node writes")
}

func TestAShareFollowsToANewPath(t *testing.T) {
	a, _ := newCluster(t).pair()
	v := a.create("data", nil)
	testenv.Must(t, os.Mkdir(a.root+"/mnt/zone", 0o755))
	testenv.Must(t, unix.Mount(a.export, a.root+"/mnt/zone", "", unix.MS_BIND, ""))
	testenv.Must(t, unix.Unmount(a.root+sharePath, unix.MNT_DETACH))
	moved, _, err := config.Parse([]byte(`{"sharedFileSystemPath": "/mnt/zone"}`))
	testenv.Must(t, err)
	a.Configure(moved)
	testenv.Eventually(t, func() error { return a.Delete(v.ID) })
}

func TestAShareThatIsUnmountedOrReplacedIsOffline(t *testing.T) {
	c := newCluster(t)
	c.alone.Store(true)
	a := c.nodes("a")[0]
	v := a.create("data", nil)
	testenv.Must(t, unix.Unmount(a.root+sharePath, unix.MNT_DETACH))
	wantError(t, a.Delete(v.ID), volume.ErrOffline, "mount it again")
	a.stop()
	a.start().wait("accept-disk")
	testenv.Must(t, testenv.Holds(a.root+sharePath))

	testenv.Eventually(t, func() error { return a.AcceptDisk(sharePath) })
	wantError(t, a.Delete(v.ID), volume.ErrOffline, "no sharedFileSystemPath leads to it")
	testenv.WantFile(t, c.file(v), "data")
}

func TestAProofOutlastsTheOtherNodes(t *testing.T) {
	a, b := newCluster(t).pair()
	v := b.create("data", nil)
	a.stop()
	b.stop()
	a.start().wait("")
	target := a.publish(v)
	testenv.WantFile(t, target+"/file", "data")
	testenv.Must(t, a.Unpublish(v.ID, target))
	testenv.Must(t, a.Delete(v.ID))
	a.waitEmpty()
}

func TestAnOnlyNodeNeedsProofOnceItHasCompany(t *testing.T) {
	c := newCluster(t)
	c.alone.Store(true)
	a := c.nodes("a")[0]
	v := a.create("data", nil)
	c.alone.Store(false)
	a.stop()
	a.start().wait("")
	_, err := a.tryCreate(a.request("more", nil))
	wantError(t, err, volume.ErrNoSpace, "is not shared")
	testenv.WantFile(t, a.publish(v)+"/file", "data")
}

func TestCallsEndWhileTheServerHangs(t *testing.T) {
	a, _ := newCluster(t).pair()
	v := a.create("data", nil)
	target := a.publish(v)
	a.hang.Lock()
	_, err := a.tryPublish(engine.PublishRequest{ID: v.ID})
	unmounted, disks := errors.Join(a.Unpublish(v.ID, target), a.Unpublish(v.ID, a.root+"/target2")), a.Disks()
	if !a.Hangs() {
		t.Error("it does not say that a share hangs")
	}
	a.hang.Unlock()
	wantError(t, err, volume.ErrOffline, "does not answer")
	wantError(t, disks[0].Offline, volume.ErrOffline, "does not answer")
	testenv.Must(t, unmounted)
	testenv.Eventually(t, func() error { return a.Delete(v.ID) })
	a.waitEmpty()
}
