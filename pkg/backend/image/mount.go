package image

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Mount takes a file as the target of a raw device.
func (Backend) Mount(data backend.Data, target string, flags volume.MountFlags) error {
	attributes := backend.MountAttributes(flags)
	if !data.Volume.Block {
		return withFilesystem(data, func(filesystem *linux.Filesystem) error {
			return filesystem.Attach(target, attributes)
		})
	}
	// A read-only mount of a node does not stop writes to the device, so the device itself has to refuse them.
	readOnly := flags&volume.ReadOnly != 0
	return withDevice(data, readOnly, func(loop *linux.Loop) error {
		if loop.ReadOnly() != readOnly {
			return volume.ErrRefused.Errorf("raw volume %s cannot be read-only for one pod and writable for another: "+
				"stop the first", data.Volume.ID)
		}
		if err := loop.CancelDetach(); err != nil {
			return err
		}
		return linux.Bind(loop.Fd(), target, attributes)
	})
}

func deviceBehind(mountPoint linux.Stat) uint64 {
	if mountPoint.IsBlockDevice() {
		return mountPoint.Rdev
	}
	return mountPoint.Device
}

func (Backend) Serves(data backend.Data, mountPoint linux.Stat) (serves bool, err error) {
	err = ifAttached(data, func(loop *linux.Loop) error {
		serves = loop.Device == deviceBehind(mountPoint)
		return nil
	})
	return serves, err
}

func (Backend) Users(data backend.Data) (mountPoints []string, err error) {
	err = ifAttached(data, func(loop *linux.Loop) (err error) {
		mountPoints, err = loop.MountPoints()
		return err
	})
	return mountPoints, err
}

func (Backend) Unmounted(was linux.Stat) error {
	number, ours := linux.LoopNumber(deviceBehind(was))
	if !ours {
		return nil
	}
	if was.IsBlockDevice() {
		loop, err := linux.OpenLoop(number)
		if errors.Is(err, unix.EIO) {
			// A device on an XFS that has shut down cannot be queried, and would keep that from being unmounted.
			return linux.DetachUnboundLoop(number)
		}
		if loop == nil {
			return err
		}
		return detachIfUnmounted(loop)
	}
	linux.RemoveIdleLoop(number)
	return nil
}

func (Backend) Release(data backend.Data) error {
	loop, foreign, err := find(data)
	if loop != nil {
		err = release(data, loop)
	}
	if err == nil && foreign {
		return held(data)
	}
	return err
}

func release(data backend.Data, loop *linux.Loop) error {
	if err := detachIfUnmounted(loop); err != nil {
		return err
	}
	file, err := lock(data) // free once the kernel has detached it
	if err != nil {
		return err
	}
	linux.RemoveIdleLoop(loop.Number)
	linux.Unlock(file)
	return nil
}

// Open mounts a snapshot read-only.
func (Backend) Open(data backend.Data, use func(tree.Place) error) error {
	if data.Volume.Block {
		// A sync reports a failed write once for each descriptor, so copies must not share one.
		own, err := data.Parent.Sub(".")
		if err != nil {
			return err
		}
		defer own.Close()
		return use(tree.Place{Dir: own, Name: data.Name})
	}
	return withRoot(data, func(root *linux.Dir) error { return use(tree.Place{Dir: root}) })
}

// Flush syncs a raw device, which has a page cache of its own.
func (Backend) Flush(data backend.Data) error {
	if !data.Volume.Block {
		return nil
	}
	return ifAttached(data, func(loop *linux.Loop) error {
		return os.NewSyscallError("sync "+loop.Path(), unix.Fsync(loop.Fd()))
	})
}
