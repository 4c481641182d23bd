package image

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Mount implements backend.Backend. The target of a raw device is a file.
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
		if err := loop.Keep(); err != nil {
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

// Serves implements backend.Backend.
func (Backend) Serves(data backend.Data, mountPoint linux.Stat) (bool, error) {
	loop, err := find(data)
	if loop == nil {
		return false, err
	}
	defer loop.Close()
	return loop.Device == deviceBehind(mountPoint), nil
}

// Users implements backend.Backend.
func (Backend) Users(data backend.Data) ([]string, error) {
	loop, err := find(data)
	if loop == nil {
		return nil, err
	}
	defer loop.Close()
	return loop.MountPoints()
}

// Unmounted implements backend.Backend.
func (Backend) Unmounted(was linux.Stat) error {
	number, ours := linux.LoopNumber(deviceBehind(was))
	if !ours {
		return nil
	}
	if was.IsBlockDevice() {
		loop, err := linux.OpenLoop(number)
		if errors.Is(err, unix.EIO) {
			// The kernel tells nothing of a device on an XFS that has shut down, and it would keep that from being
			// unmounted.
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

// Release implements backend.Backend.
func (Backend) Release(data backend.Data) error {
	loop, foreign, err := findAll(data)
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
