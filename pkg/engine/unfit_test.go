package engine

import (
	"errors"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func newTmpfs(t *testing.T) string {
	return testenv.MountMemory(t, "tmpfs", testenv.TempDir(t)+"/ram")
}

// rebootMemory stops the node and empties a tmpfs, as a reboot does.
func (n *node) rebootMemory(tmpfs string) {
	n.stop()
	testenv.Must(n.t, unix.Unmount(tmpfs, unix.MNT_DETACH))
	testenv.MountMemory(n.t, "tmpfs", tmpfs)
	n.restart()
}

// unfitNodes each prepare a node that is unfit, and say what its messages hold.
var unfitNodes = map[string]func(t *testing.T) (*node, []string){
	"tmpfs": func(t *testing.T) (*node, []string) {
		return newNode(t, newTmpfs(t)+"/disk"), []string{"in memory (tmpfs)", "disks", "memoryDisks"}
	},
	"overlay on tmpfs": func(t *testing.T) (*node, []string) {
		return newNode(t, testenv.MountOverlay(t, newTmpfs(t))+"/disk"), []string{"in memory (an overlay on tmpfs)"}
	},
	"state folder": func(t *testing.T) (*node, []string) {
		n := newNode(t)
		n.options.StateDir = testenv.MountOverlay(t, newTmpfs(t)) + "/state"
		return n, []string{"state folder is kept in memory", "stateDir"}
	},
	"kernel": func(t *testing.T) (*node, []string) {
		n := newNode(t)
		n.options.Unfit = errors.New("the kernel is too old")
		return n, []string{"too old"}
	},
}

func TestAnUnfitDiskTakesNothingAndGivesUpWhatItHas(t *testing.T) {
	for name, prepare := range unfitNodes {
		t.Run(name, func(t *testing.T) {
			n, words := prepare(t)
			unfit := n.options
			n.options.Unfit, n.options.StateDirIsDefault, n.options.MemoryDisks = nil, true, n.disks
			n.restart()
			old := n.create("old")
			n.options = unfit
			n.restart()

			_, err := n.tryCreate("new", 1)
			wantError(t, err, volume.ErrNoSpace, words...)
			_, err = n.trySnapshot("snapshot", old)
			wantError(t, err, volume.ErrRefused, words...)
			other := startApart(t)
			_, err = n.expect(other.create("arriving"))
			wantError(t, err, volume.ErrNoSpace, words...)
			testenv.Write(t, n.disk+"/theirs/data", "theirs")
			_, err = n.Adopt(AdoptRequest{Name: "theirs", Path: n.disk + "/theirs"})
			wantError(t, err, volume.ErrRefused, words...)
			if room, listed := n.Capacity(volume.Class{}), n.Disks()[0]; room != (Capacity{}) || listed.Unfit == nil ||
				listed.Volumes != 1 || n.UnfitFor(volume.Class{}, "") == nil {
				t.Fatalf("it has the room %+v, and is listed as %+v", room, listed)
			}

			target := n.mount(old, "pod")
			testenv.WantFile(t, target+"/data", "old")
			testenv.Must(t, n.Unpublish(old.ID, target))
			moved, err := other.expect(old)
			testenv.Must(t, err)
			testenv.Must(t, transfer(t.Context(), n, other, old, moved, func() { _ = n.Fence(old.ID) }))
			testenv.Must(t, errors.Join(other.Activate(moved.ID), n.DeleteFenced(old.ID)))
			other.wantIntact(moved)
		})
	}
}

func TestAFitDiskServesBesideAnUnfitOne(t *testing.T) {
	overlay := testenv.MountOverlay(t, testenv.NewFilesystem(t, "ext4", 64*mebibyte).Path) + "/disk"
	n := startNode(t, newTmpfs(t), overlay)
	v := n.create("v")
	if testenv.WantFile(t, n.mount(v, "pod")+"/data", "v"); v.Disk != overlay || n.UnfitFor(volume.Class{}, "") != nil {
		t.Fatalf("the volume went to %s", v.Disk)
	}
}

func TestAdoptionSaysThatADirectoryIsInMemory(t *testing.T) {
	n, base := startNode(t), testenv.MountOverlay(t, newTmpfs(t))
	testenv.Write(t, base+"/v/data", "v")
	a := AdoptRequest{Name: "v", Path: base + "/v", Bases: []string{base}}
	for _, a.DryRun = range []bool{true, false} {
		_, err := n.Adopt(a)
		wantError(t, err, volume.ErrRefused, base, "in memory", "memoryDisks")
	}
	testenv.Must(t, testenv.Holds(base, "v"))
	n.options.MemoryDisks = a.Bases
	n.restart()
	v, err := n.Adopt(a)
	testenv.Must(t, err)
	n.wantIntact(v)
}

func TestAMemoryDiskStartsAfreshAfterAReboot(t *testing.T) {
	for _, state := range []string{"on a disk", "in memory too"} {
		t.Run(state, func(t *testing.T) {
			ram := newTmpfs(t)
			n := newNode(t, ram+"/disk")
			if state == "in memory too" {
				n.options.StateDir = ram + "/state"
			}
			var err error
			n.options.Config, _, err = config.Parse([]byte(strings.ReplaceAll(
				`{"nodePathMap": [{"node": "node1", "paths": ["DISK"]}], "memoryDisks": ["DISK/"]}`, "DISK", n.disk)))
			testenv.Must(t, err)
			n.restart()
			lost := n.create("v")
			n.restart()
			n.wantIntact(lost)

			n.rebootMemory(ram)
			fresh := n.create("v")
			wantError(t, n.Publish(PublishRequest{ID: lost.ID, Target: n.target("pod")}), volume.ErrNotFound,
				"in memory",
				"delete its claim")
			// A pod from before the reboot must not get a final error.
			testenv.Write(t, n.target("old/vol_data.json"), "{}")
			testenv.Must(t, os.Mkdir(n.target("old/mount"), 0o750))
			wantError(t, n.Publish(PublishRequest{ID: lost.ID, Target: n.target("old/mount")}), volume.ErrOffline,
				"in memory")
			testenv.Must(t, errors.Join(n.Unpublish(lost.ID, n.target("old/mount")), n.Delete(lost.ID)))
			n.wantIntact(fresh)
		})
	}
}

func TestAMemoryDiskWaitsForItsMount(t *testing.T) {
	ram := newTmpfs(t)
	n := newNode(t, ram)
	n.options.MemoryDisks = n.disks
	n.restart()
	n.stop()
	testenv.Must(t, unix.Unmount(ram, 0))
	n.restart()
	_, err := n.tryCreate("v", 1)
	wantError(t, err, volume.ErrNoSpace, "offline")
	testenv.Must(t, testenv.Holds(ram))
	testenv.MountMemory(t, "tmpfs", ram)
	n.create("v")
}

func TestADiskThatLastsIsNeverGivenUpUnasked(t *testing.T) {
	ram, lasting := newTmpfs(t), testenv.TempDir(t)
	n := newNode(t, ram+"/disk")
	n.options.MemoryDisks = n.disks
	n.restart()
	v := n.create("v")

	// The operator copies the disk out of memory, and forgets the setting. Then its mount fails, and bares the tmpfs.
	n.stop()
	testenv.Run(t, "cp", "-a", n.disk+"/.", lasting)
	testenv.Must(t,
		errors.Join(os.RemoveAll(n.disk), os.Mkdir(n.disk, 0o700), unix.Mount(lasting, n.disk, "", unix.MS_BIND, "")))
	n.restart()
	n.wantIntact(v)
	n.stop()
	testenv.Must(t, unix.Unmount(n.disk, 0))
	n.restart()
	wantError(t, n.Delete(v.ID), volume.ErrOffline, "not mounted")
	testenv.Must(t, testenv.Holds(n.disk))
}

func TestMountingADiskMendsAnUnfitOneUnlessItHidesVolumes(t *testing.T) {
	for _, used := range []bool{false, true} {
		n := newNode(t, newTmpfs(t)+"/disk")
		if used {
			n.options.MemoryDisks = n.disks
			n.restart()
			n.create("hidden")
			n.options.MemoryDisks = nil
		}
		n.restart()
		testenv.Must(t, unix.Mount(testenv.TempDir(t), n.disk, "", unix.MS_BIND, ""))
		if _, err := n.tryCreate("v", 1); used {
			wantError(t, err, volume.ErrNoSpace, "offline", "accept-disk")
		} else {
			testenv.Must(t, err)
		}
	}
}
