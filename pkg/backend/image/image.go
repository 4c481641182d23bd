// Package image keeps a volume as a preallocated file on a loop device: a filesystem, or a raw block device.
// Only Make formats. Nothing here repairs or reformats a file that does not mount.
package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const blockBytes = 4096

// Backend implements backend.Backend, backend.Formatter and backend.Reflinker.
type Backend struct{}

var (
	_ backend.Formatter = Backend{}
	_ backend.Reflinker = Backend{}
)

func (Backend) Traits() backend.Traits {
	return backend.Traits{Name: volume.Image, File: true, Preallocated: true}
}

func (Backend) Accepts(_ *linux.Dir, class volume.Class) (bool, error) {
	return class.Backend == "" || class.Backend == volume.Image, nil
}

func (Backend) Format(v *volume.Volume) string {
	if v.Block {
		return "raw"
	}
	return formatOf(v).name
}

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

func (Backend) Prepare(_ *linux.Dir, v *volume.Volume) error {
	v.Path = volume.ImagePath(v.ID)
	if !v.Block {
		v.FSType = formatOf(v).name
	}
	return nil
}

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

func (Backend) Forget(*linux.Dir, *volume.Volume) error { return nil }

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
	err = data.Parent.Change("resize", data.Name, func() error { return ifAttached(data, (*linux.Loop).Resize) })
	if err != nil || data.Volume.Block {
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

// Measure also takes back blocks that the file has lost, as when a pod zeroes a raw device or the disk was copied
// sparsely. A raw device counts as wholly used.
func (Backend) Measure(data backend.Data, _ func(entries int) error) (use backend.Use, err error) {
	found, err := refill(data)
	if !found.IsFile() {
		return use, err
	}
	use.Taken = found.Allocated // on ZFS, which allocates nothing ahead, the rest stays owed
	if err != nil && !errors.Is(err, errors.ErrUnsupported) {
		use.Unreserved = fmt.Sprintf("its image lacks blocks for %s, so a write may fail (%v). Free space on the disk",
			volume.FormatBytes(found.Size-found.Allocated), errors.Unwrap(err))
	}
	if data.Volume.Block {
		use.Bytes = data.Volume.Size
		return use, nil
	}
	use.Size, err = filesystemUse(data)
	return use, err
}

func filesystemUse(data backend.Data) (tree.Size, error) {
	points, err := Backend{}.Users(data)
	if err != nil {
		return tree.Size{}, err
	}
	for _, point := range points {
		if space, mounted := mountedSpace(point); mounted {
			return tree.Size{Bytes: space.Total - space.Free, Inodes: space.Inodes - space.FreeInodes}, nil
		}
	}
	file, err := data.Parent.Open(data.Name, os.O_RDONLY)
	if err != nil {
		return tree.Size{}, err
	}
	defer file.Close()
	block := make([]byte, blockBytes)
	if _, err := file.ReadAt(block, 0); err != nil {
		return tree.Size{}, err
	}
	return formatOf(data.Volume).used(block), nil
}

// mountedSpace reports false if the mount has gone meanwhile, which would give the figures of the disk below.
func mountedSpace(point string) (linux.Space, bool) {
	space, err := linux.SpaceAt(point)
	if err != nil {
		return space, false
	}
	found, err := linux.StatPath(point)
	return space, err == nil && found.MountRoot
}
