package engine

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestAnUnmountedDiskIsOfflineUntilItIsBack(t *testing.T) {
	for _, restart := range []bool{false, true} {
		t.Run(fmt.Sprint("restart=", restart), func(t *testing.T) {
			fs := testenv.NewFilesystem(t, "ext4", 64<<20)
			n := startNode(t, fs.Path+"/volumes")
			v := n.create("v")
			target := n.mount(v, "t")
			fs.Unmount()
			if restart {
				n.restart()
			}
			_, err := n.Get(v.ID)
			for _, err := range []error{
				err, n.Delete(v.ID), n.Publish(PublishRequest{ID: v.ID, Target: n.target("u")}),
			} {
				wantError(t, err, volume.ErrOffline, n.disk, "accept-disk "+n.disk)
			}
			if _, err := n.tryCreate("new", 1); err == nil || !strings.Contains(err.Error(), "offline") {
				t.Errorf("create: %v", err)
			}
			if capacity := n.Capacity(volume.Class{}); capacity != (Capacity{}) {
				t.Errorf("capacity is %+v", capacity)
			}
			testenv.Must(t, errors.Join(n.Unpublish(v.ID, target), testenv.Holds(fs.Path)))
			fs.Mount()
			testenv.WantFile(t, n.mount(v, "t")+"/data", "v")
		})
	}
}

func TestAReplacedDiskServesOnceAccepted(t *testing.T) {
	n := startNode(t)
	old := n.create("old")
	testenv.Must(t, errors.Join(os.Rename(n.disk, n.base+"/pulled"), os.Mkdir(n.disk, 0o755)))
	wantError(t, n.Delete(old.ID), volume.ErrOffline)
	wantError(t, n.AcceptDisk("/no/such/disk"), volume.ErrNotFound)
	testenv.Must(t, n.AcceptDisk(n.disk+"/"))
	n.restart()
	n.wantIntact(n.create("new"))
	wantError(t, n.Publish(PublishRequest{ID: old.ID, Target: n.target("t")}), volume.ErrNotFound, "replaced")
	testenv.Must(t, n.Delete(old.ID))
	testenv.WantFile(t, n.base+"/pulled/old/data", "old")
}

func TestAnotherDiskAtThePathIsNotTakenForOurs(t *testing.T) {
	n, other := startNode(t), startNode(t)
	v := n.create("v")
	other.create("v")
	other.stop()
	testenv.Must(t, errors.Join(os.Rename(n.disk, n.base+"/pulled"), os.Rename(other.disk, n.disk)))
	wantError(t, n.Delete(v.ID), volume.ErrOffline, "in the place of")
	testenv.WantFile(t, v.HostPath()+"/data", "v")
}

func TestALostIdentityIsMendedFromTheRecords(t *testing.T) {
	n := startNode(t)
	v := n.create("v")
	n.stop()
	testenv.Must(t, errors.Join(os.Remove(n.disk+"/.localpath/disk.json"), os.RemoveAll(n.options.StateDir)))
	n.restart()
	wantError(t, n.Disks()[0].Offline, volume.ErrOffline, "disk.json", "accept-disk")
	testenv.Must(t, n.AcceptDisk(n.disk))
	n.wantIntact(v)
}

func TestADiskOfALaterFormatIsLeftAlone(t *testing.T) {
	n := newNode(t)
	const identity = `{"format": 99, "id": {"of": "another shape"}}`
	testenv.Write(t, n.disk+"/.localpath/disk.json", identity)
	n.restart()
	wantError(t, n.AcceptDisk(n.disk), volume.ErrOffline, "upgrade")
	testenv.WantFile(t, n.disk+"/.localpath/disk.json", identity)
}

func TestAVolumeOfAnotherNodeIsNotReportedDeleted(t *testing.T) {
	v := startNode(t).create("v")
	wantError(t, startNode(t).Delete(v.ID), volume.ErrRefused, "does not have")
}

func TestADiskMayMoveToAnotherPath(t *testing.T) {
	n := startNode(t)
	v := n.create("v")
	n.stop()
	v.Disk = n.base + "/elsewhere"
	testenv.Must(t, os.Rename(n.disk, v.Disk))
	n.disks = []string{v.Disk}
	n.restart()
	n.wantIntact(v)
	testenv.Eventually(t, func() error {
		if disks := n.Disks(); len(disks) != 1 {
			return fmt.Errorf("the old path is still listed: %v", disks)
		}
		return nil
	})
	n.wantIntact(v)
}

func TestACopyOrAliasOfADiskIsNotServedBesideIt(t *testing.T) {
	n := startNode(t)
	v := n.create("v")
	n.stop()
	testenv.Run(t, "cp", "-a", n.disk, n.base+"/a-copy")
	testenv.Must(t, os.Symlink(n.disk, n.base+"/an-alias"))
	n.disks = append(n.disks, n.base+"/a-copy", n.base+"/an-alias")
	n.restart()
	disks := n.Disks()
	wantError(t, disks[0].Offline, volume.ErrOffline, "copy of disk "+n.disk)
	wantError(t, disks[1].Offline, volume.ErrOffline, "same folder")
	testenv.Must(t, n.Delete(v.ID))
	n.wantOnly()
	testenv.WantFile(t, n.base+"/a-copy/v/data", "v")
}

func TestLinksAreResolvedInsideTheHostRoot(t *testing.T) {
	outside := testenv.TempDir(t)
	n := newNode(t, "/var/lib/localpath")
	host := n.base + "/host"
	n.options.HostRoot = host
	testenv.Must(t, errors.Join(os.MkdirAll(host+"/var/lib", 0o755), os.Symlink(outside, host+"/var/lib/localpath")))
	n.restart()
	wantError(t, n.Disks()[0].Offline, volume.ErrOffline, "link to nothing")

	testenv.Must(t, os.MkdirAll(host+outside, 0o755))
	v, err := n.tryCreate("v", 1)
	testenv.Must(t, errors.Join(err, testenv.Holds(outside), testenv.Holds(host+outside, ".localpath", "v")))
	if v.HostPath() != "/var/lib/localpath/v" {
		t.Errorf("the path is %s", v.HostPath())
	}
}

func TestNodePathPicksTheDisk(t *testing.T) {
	base := testenv.TempDir(t)
	n := startNode(t, base+"/a", base+"/b")
	if v := n.create("v", "nodePath", base+"/b/"); v.Disk != base+"/b" {
		t.Errorf("it went to %s", v.Disk)
	}
	_, err := n.tryCreate("w", 1, "nodePath", base+"/c")
	wantError(t, err, volume.ErrNoSpace, base+"/c", base+"/a, "+base+"/b")
	testenv.Must(t, testenv.Holds(base, "a", "b"))
}

func TestAStaleCopyNeverStandsInForItsDisk(t *testing.T) {
	for _, seenTogether := range []bool{true, false} {
		n := startNode(t)
		v, copied := n.create("v"), n.base+"/copy"
		n.stop()
		testenv.Run(t, "cp", "-a", n.disk, copied)
		if n.disks = []string{n.disk, copied}; seenTogether {
			n.disks = []string{copied}
			n.restart()
		}
		testenv.Must(t, os.Rename(n.disk, n.base+"/away"))
		n.restart()
		_, err := n.Get(v.ID)
		wantError(t, err, volume.ErrOffline)
		wantError(t, n.Disks()[0].Offline, volume.ErrOffline, "old copy", "accept-disk "+copied)

		// Once the copy is accepted, it is the original that is stale.
		testenv.Must(t, errors.Join(n.AcceptDisk(copied), os.Rename(n.base+"/away", n.disk)))
		n.restart()
		if found, err := n.Get(v.ID); found.Disk != copied {
			t.Errorf("it is served from %s: %v", found.Disk, err)
		}
	}
}

func TestADiskMayMoveAndLeaveALink(t *testing.T) {
	n := startNode(t)
	v := n.create("v")
	n.stop()
	v.Disk = n.base + "/new"
	testenv.Must(t, errors.Join(os.Rename(n.disk, v.Disk), os.Symlink(v.Disk, n.disk)))
	n.disks = []string{v.Disk}
	n.restart()
	n.wantIntact(v)
	n.wantIntact(n.create("more"))
}

func TestARetryWaitsForTheDiskThatHasTheVolume(t *testing.T) {
	base := testenv.TempDir(t)
	n := startNode(t, base+"/a", base+"/b")
	testenv.Must(t, os.Rename(n.create("v").Disk, base+"/away"))
	_, err := n.tryCreate("v", 1<<20)
	wantError(t, err, volume.ErrOffline)
	n.create("another")
}

func TestADiskInsideAVolumeIsRefused(t *testing.T) {
	n := startNode(t)
	v := n.create("v")
	n.disks = append(n.disks, v.HostPath()+"/inner")
	n.restart()
	wantError(t, n.Disks()[1].Offline, volume.ErrOffline, "inside volume")
	testenv.Must(t, testenv.Holds(v.HostPath(), "data"))
}
