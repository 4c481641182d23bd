package image

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	filesystemLabel = volume.DriverName
	// rawLabel marks the loop devices that do not detach themselves.
	rawLabel = volume.DriverName + " raw"
	// A detach ends only when udev, or a measurement, has closed the device.
	detachTimeout = 2 * time.Second
)

// ifAttached calls use with the driver's loop device for the image, if it has one.
func ifAttached(data backend.Data, use func(*linux.Loop) error) error {
	loop, _, err := find(data)
	if loop == nil {
		return err
	}
	defer loop.Close()
	return use(loop)
}

// find opens the driver's loop device for the image, or gives nil. It also reports whether another program has
// attached the image. Mounting it beside that would corrupt it.
func find(data backend.Data) (ours *linux.Loop, foreign bool, err error) {
	file, err := data.Parent.Stat(data.Name)
	if err != nil {
		return nil, false, err
	}
	loops, err := linux.FindLoops(file.FileID, string(data.Volume.ID))
	for _, loop := range loops {
		if err == nil && ours == nil && (loop.Label() == filesystemLabel || loop.Label() == rawLabel) {
			ours = loop
		} else {
			foreign = true
			loop.Close()
		}
	}
	return ours, foreign, err
}

// lock opens the image for attaching. The loop device keeps the open file, and with it the lock,
// so the kernel itself sees to it that no image is attached twice.
func lock(data backend.Data) (*os.File, error) {
	file, err := data.Parent.Open(data.Name, os.O_RDWR)
	if err != nil {
		return nil, err
	}
	if err = linux.Lock(file, detachTimeout); err == nil {
		return file, nil
	}
	_ = file.Close()
	if errors.Is(err, linux.ErrLocked) {
		return nil, held(data)
	}
	return nil, err
}

func held(data backend.Data) error {
	return volume.ErrRefused.Errorf("something outside the driver still uses the image of volume %s: "+
		"`losetup -j %s` on the node shows its device",
		data.Volume.ID, data.Parent.Path(data.Name))
}

// withDevice calls use with the image's loop device. It attaches one if need be, and removes one that no mount needs.
func withDevice(data backend.Data, readOnly bool, use func(*linux.Loop) error) error {
	loop, foreign, err := find(data)
	if err != nil {
		return err
	}
	if foreign {
		loop.Close()
		return held(data)
	}
	if loop == nil {
		if loop, err = attach(data, readOnly); err != nil {
			return err
		}
	}
	err = use(loop)
	if err != nil && data.Volume.Block {
		return errors.Join(err, detachIfUnmounted(loop))
	}
	loop.Close()
	linux.RemoveIdleLoop(loop.Number)
	return err
}

func attach(data backend.Data, readOnly bool) (*linux.Loop, error) {
	file, err := lock(data)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	options := linux.LoopOptions{Label: filesystemLabel, ReadOnly: readOnly}
	if data.Volume.Block {
		options = linux.LoopOptions{Label: rawLabel, Raw: true, ReadOnly: readOnly}
	}
	return linux.AttachLoop(file, options)
}

// detachIfUnmounted closes loop. A bound node keeps no device attached, and its number could go to another volume:
// so a raw device is detached only when no bind of it is left.
func detachIfUnmounted(loop *linux.Loop) error {
	points, err := loop.MountPoints()
	if err != nil || len(points) > 0 || loop.Label() != rawLabel {
		loop.Close()
		return err
	}
	return loop.Detach()
}

func withFilesystem(data backend.Data, use func(*linux.Filesystem) error) error {
	return withDevice(data, data.Volume.Snapshot, func(loop *linux.Loop) error {
		f := formatOf(data.Volume)
		options := f.mountOptions
		if data.Volume.Snapshot {
			options = append(slices.Clip(options), "ro")
		}
		filesystem, err := linux.OpenFilesystem(f.name, loop.Path(), options...)
		if err != nil {
			return fmt.Errorf("image %s is left as it is (%s): %w", data.Parent.Path(data.Name), mountAdvice(data), err)
		}
		defer filesystem.Close()
		return use(filesystem)
	})
}

// withRoot calls use with the top directory of the image's filesystem, whether or not a pod has that mounted.
func withRoot(data backend.Data, use func(*linux.Dir) error) error {
	return withFilesystem(data, func(filesystem *linux.Filesystem) error {
		root, err := filesystem.Root()
		if err != nil {
			return err
		}
		defer root.Close()
		return use(root)
	})
}
