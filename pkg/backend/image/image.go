// Package image keeps a volume as a preallocated file on a loop device: a filesystem, or a raw block device.
// Only Make formats. Nothing here repairs or reformats a file that does not mount.
package image

import (
	"cmp"
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const blockBytes = 4096

// Backend implements backend.Backend.
type Backend struct{}

// Limits implements backend.Backend.
func (Backend) Limits(v *volume.Volume) backend.Limits {
	if v.Block {
		return backend.Limits{MinSize: 1 << 20}
	}
	return formatOf(v).limits
}

// length is that of the file which gives a volume this size.
func (b Backend) length(v *volume.Volume, size int64) int64 {
	return (size+blockBytes-1)/blockBytes*blockBytes + b.Limits(v).Overhead
}

// Prepare implements backend.Backend.
func (Backend) Prepare(_ *linux.Dir, v *volume.Volume) error {
	v.Path = volume.ImagePath(v.ID)
	if !v.Block {
		v.FSType = formatOf(v).name
	}
	return nil
}

// Make implements backend.Backend.
func (b Backend) Make(ctx context.Context, data backend.Data) error {
	var file *os.File
	if err := data.Parent.Change("create", data.Name, func() (err error) {
		file, err = data.Parent.Open(data.Name, os.O_RDWR|os.O_CREATE|os.O_EXCL)
		return err
	}); err != nil {
		return err
	}
	defer file.Close()
	linux.OverwriteInPlace(file)
	length := b.length(data.Volume, data.Volume.Size)
	if err := extend(data, file, length); err != nil || data.Volume.Block {
		return err
	}
	if err := data.Parent.Change("format", data.Name, func() error {
		return formatOf(data.Volume).make(ctx, file)
	}); err != nil {
		return err
	}
	if err := withRoot(data, func(root *linux.Dir) error {
		// Databases refuse to start in a directory that is not empty. e2fsck makes it again if it needs it.
		if err := linux.IgnoreMissing(root.Rmdir("lost+found")); err != nil {
			return err
		}
		return backend.InitRoot(root, data.Volume.Root)
	}); err != nil {
		return err
	}
	if _, err := refill(data); err != nil { // formatting may punch holes
		return err
	}
	return file.Sync()
}

// extend durably makes a file at least this long, with blocks for the new part.
func extend(data backend.Data, file *os.File, length int64) error {
	return data.Parent.Change("allocate", data.Name, func() error {
		before, err := file.Stat()
		if err != nil || before.Size() >= length {
			return cmp.Or(err, file.Sync())
		}
		if err := linux.Allocate(file, before.Size(), length-before.Size()); err != nil {
			if errors.Is(err, unix.EFBIG) {
				err = volume.ErrOutOfRange.Errorf("the disk's filesystem allows no file of %s: ask for less, "+
					"or use project quotas", volume.FormatBytes(length))
			}
			return errors.Join(err, file.Truncate(before.Size())) // frees the blocks past the end
		}
		if err := file.Truncate(length); err != nil {
			return err
		}
		return file.Sync()
	})
}

// refill gives blocks to any holes in the image, and describes the file as it is then.
func refill(data backend.Data) (linux.Stat, error) {
	found, err := data.Parent.Stat(data.Name)
	if err != nil || found.Allocated >= found.Size {
		return found, err
	}
	file, err := data.Parent.Open(data.Name, os.O_RDWR)
	if err != nil {
		return found, err
	}
	defer file.Close()
	// XFS wants free space for a whole range, even for the part of it that has blocks.
	const step = 16 << 20
	for offset := int64(0); offset < found.Size; offset += step {
		if err := linux.Allocate(file, offset, min(step, found.Size-offset)); err != nil {
			return found, err
		}
	}
	return data.Parent.Stat(data.Name)
}

// Forget implements backend.Backend.
func (Backend) Forget(*linux.Dir, *volume.Volume) error { return nil }

// CanGrow implements backend.Backend.
func (Backend) CanGrow(v *volume.Volume) error {
	if v.FSType == "ext4" && !linux.CanGrowExt4() {
		return volume.ErrRefused.Errorf("ext4 cannot grow on this node, whose containers lack CAP_SYS_RESOURCE: " +
			"use a class with fstype: xfs")
	}
	return nil
}

// Grow makes the filesystem fill the file, which never gets shorter. So it cannot shrink what an interrupted call grew.
func (b Backend) Grow(data backend.Data, size int64) error {
	if err := b.CanGrow(data.Volume); err != nil {
		return err
	}
	file, err := data.Parent.Open(data.Name, os.O_RDWR)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := extend(data, file, b.length(data.Volume, size)); err != nil {
		return err
	}
	if err := data.Parent.Change("resize", data.Name, func() error { return resize(data) }); err != nil ||
		data.Volume.Block {
		return err
	}
	grown, err := file.Stat()
	if err != nil {
		return err
	}
	// ext4 zeroes its new inode tables by punching holes. If they cannot be filled now, Measure tries again.
	defer func() { _, _ = refill(data) }()
	return withRoot(data, func(root *linux.Dir) error {
		if err := formatOf(data.Volume).grow(root, uint64(grown.Size()/blockBytes)); err != nil {
			return err
		}
		return root.SyncFilesystem()
	})
}

func resize(data backend.Data) error {
	loop, err := find(data)
	if loop == nil {
		return err
	}
	defer loop.Close()
	return loop.Resize()
}
