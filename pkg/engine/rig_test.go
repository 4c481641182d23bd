package engine

import (
	"os"
	"slices"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// rig is a node whose disk and state folder are on a filesystem that can lose its power.
type rig struct {
	*node
	filesystem *testenv.Filesystem
	fault      *fault
	peer       *node // where moves come from; nothing goes wrong there
	off        atomic.Bool
}

func startRig(t *testing.T, fstype string) *rig {
	// Images are allocated and hardly written, so little of this size takes memory.
	r := &rig{filesystem: testenv.NewFilesystemInMemory(t, fstype, 16<<30), fault: &fault{}}
	r.peer = startNode(t, testenv.NewFilesystemInMemory(t, "ext4", 4<<30).Path+"/disk")
	r.node = newNode(t, r.filesystem.Path+"/disk")
	r.options.StateDir, r.options.hook = r.filesystem.Path+"/state", r.fault.hook
	t.Cleanup(r.halt)
	r.restart()
	return r
}

func (r *rig) cutPower() {
	r.off.Store(true)
	if err := r.filesystem.CutPower(); err != nil {
		r.t.Error(err)
	}
}

// halt ends what a power cut ends besides writes: the driver, its mounts and its loop devices.
func (r *rig) halt() {
	r.stop()
	loops := r.filesystem.DetachLoops()
	for _, target := range slices.Backward(testenv.MountsBelow(r.t, r.base)) {
		testenv.Must(r.t, unix.Unmount(target, unix.MNT_DETACH))
		testenv.Must(r.t, os.Remove(target))
	}
	testenv.Eventually(r.t, func() error { return testenv.NoLoops(r.t, r.disk) })
	for _, number := range loops {
		linux.RemoveIdleLoop(number)
	}
}

// powerOn leaves the driver to be started.
func (r *rig) powerOn() {
	r.halt()
	r.filesystem.PowerOn()
	r.off.Store(false)
}

func (r *rig) reboot() {
	r.powerOn()
	r.restart()
}
