// Package backend is the seam between a volume's life, which is the engine's, and the way that its data is kept.
package backend

import (
	"context"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Data is where one volume's data lies: a single entry of a directory, so that a rename moves all of it.
type Data struct {
	Parent *linux.Dir
	Name   string
	Volume *volume.Volume
}

// WithDir calls use with the data's directory. A link, a file or another mount in its place is refused.
func (d Data) WithDir(use func(*linux.Dir) error) error {
	dir, err := d.Parent.Sub(d.Name)
	if err != nil {
		return err
	}
	defer dir.Close()
	return use(dir)
}

// Backend keeps volumes' data in one way. Only Make ever creates data: the other methods fail with
// fs.ErrNotExist where it is missing. Calls for different volumes may run in parallel.
type Backend interface {
	// Limits gives the smallest size that a volume can have, and what it takes from its disk beyond its size.
	Limits(v *volume.Volume) Limits
	// Prepare fills in the backend's own fields of a new volume, before that is recorded. It changes nothing on the
	// disk.
	Prepare(disk *linux.Dir, v *volume.Volume) error
	// Make durably builds empty data. After a failure the caller removes the entry, and calls Forget.
	Make(ctx context.Context, data Data) error
	// Forget drops what the disk keeps for a volume apart from its data, when that is about to be erased.
	Forget(disk *linux.Dir, v *volume.Volume) error

	// Mount mounts the data at target, which exists and is empty.
	Mount(data Data, target string, flags volume.MountFlags) error
	// Serves reports whether a mount point shows this data.
	Serves(data Data, mountPoint linux.Stat) (bool, error)
	// Users lists where the data is mounted. It reads the kernel, so it holds across restarts.
	Users(data Data) ([]string, error)
	// Unmounted frees what a mount of any volume needed, if it was the last. It gets the mount point as that was.
	Unmounted(was linux.Stat) error
	// Release frees what is still held for data with no Users, and fails if something else holds it.
	Release(data Data) error

	// Open calls use with the content: the top directory as a pod sees it, or the file of a raw device.
	// It must not begin while Mount or another Open of this data does.
	Open(data Data, use func(tree.Place) error) error
	// Flush lets the content show all that pods have written.
	Flush(data Data) error

	// Measure says how much the data holds. If that takes a walk, it calls pace as tree.Measure does.
	Measure(data Data, pace func(entries int) error) (Use, error)
	// CanGrow says why Grow cannot work on this node, or gives nil.
	CanGrow(v *volume.Volume) error
	// Grow durably raises the data's size while it is in use. After a failure it still works at its old size.
	Grow(data Data, size int64) error
}

// Limits are in bytes.
type Limits struct{ MinSize, Overhead int64 }

// Use is how much a volume holds, as its pod would count.
type Use struct {
	tree.Size
	// Taken is how many bytes it has of its disk. What it has reserved beyond that is still owed to it.
	Taken int64
	// Unreserved says why the disk no longer keeps a hard volume's room, and how to mend that. It is empty while it
	// does.
	Unreserved string
}

// MountAttributes turns flags into the attributes that package linux takes.
func MountAttributes(flags volume.MountFlags) (attributes uint64) {
	for flag, attribute := range attributeOf {
		if flags&flag != 0 {
			attributes |= attribute
		}
	}
	return attributes
}

var attributeOf = map[volume.MountFlags]uint64{
	volume.ReadOnly:    unix.MOUNT_ATTR_RDONLY,
	volume.NoSuid:      unix.MOUNT_ATTR_NOSUID,
	volume.NoDev:       unix.MOUNT_ATTR_NODEV,
	volume.NoExec:      unix.MOUNT_ATTR_NOEXEC,
	volume.NoDirAtime:  unix.MOUNT_ATTR_NODIRATIME,
	volume.NoAtime:     linux.AtimeChosen | unix.MOUNT_ATTR_NOATIME,
	volume.RelAtime:    linux.AtimeChosen | unix.MOUNT_ATTR_RELATIME,
	volume.StrictAtime: linux.AtimeChosen | unix.MOUNT_ATTR_STRICTATIME,
}

// InitRoot durably gives a new volume's top directory its owner and mode.
func InitRoot(dir *linux.Dir, root volume.Root) error {
	uid, gid := unix.Geteuid(), unix.Getegid()
	if root.UID != nil {
		uid = *root.UID
	}
	if root.GID != nil {
		gid = *root.GID
	}
	if err := dir.SetOwnerAndMode(uid, gid, root.Mode); err != nil {
		return err
	}
	return dir.Sync()
}
