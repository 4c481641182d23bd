// Package backend is the interface between the engine and the ways in which a volume's data is kept.
// The engine tells backends apart only by their Traits and by the optional interfaces that they implement.
// Records also depend on the name: see volume.Volume.Hard and volume.Volume.FixedPath.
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
	Traits() Traits
	// Accepts reports whether the backend takes a new volume of the class on a disk. An error, which completes the
	// sentence "disk PATH ...", says that the class needs this backend and cannot have it there.
	Accepts(disk *linux.Dir, class volume.Class) (bool, error)
	// Limits gives the smallest size that a volume can have, and what it takes from its disk beyond its size.
	Limits(v *volume.Volume) Limits
	// Prepare fills in the backend's own fields of a new volume before that is recorded. It writes nothing.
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

// Traits are what the engine must know of a backend.
type Traits struct {
	Name volume.Backend // as in records
	// File says that the data is one file, which holds a filesystem or is a raw device. Otherwise it is a directory.
	File bool
	// Preallocated says that Make and Grow take all the blocks of a volume's size.
	Preallocated bool
}

// Formatter is a Backend whose Make fails with errors.ErrUnsupported where the node or disk lacks a format.
type Formatter interface {
	Format(v *volume.Volume) string
}

// Reflinker is a File backend whose snapshot can begin as a reflink of the whole file.
type Reflinker interface {
	// Written is how much of the file has ever been written to, and so what a copy of it takes.
	Written(data Data) (int64, error)
	// Share makes the existing file of to a reflink of from, at one instant.
	Share(from, to Data) error
	// Settle makes what Share made durable, and fit to be mounted read-only.
	Settle(data Data) error
	// Unshare gives what Share made blocks of its own. Before each step it calls proceed, whose error ends it.
	Unshare(data Data, proceed func() error) error
}

// ProjectQuotas is a Backend that limits a volume by the quota of its Project, which sets no blocks aside.
type ProjectQuotas interface {
	// Works reports whether such volumes can be made on a disk.
	Works(disk *linux.Dir) bool
	// SoftProject is shared by the soft volumes of a filesystem, so that one limit holds them all.
	SoftProject() uint32
	// JoinSoft puts a new, empty soft volume in SoftProject, on a disk where the backend Works.
	JoinSoft(data Data) error
	// Debts gives, by project, how much more each such volume on a filesystem may write, whichever node made it.
	Debts(disk *linux.Dir) (map[uint32]int64, error)
}

// Set is the backends of a node. A new volume gets the first that accepts its class.
// The very first keeps plain directories, and so also serves those that are adopted and the snapshots of trees.
type Set []Backend

// Plain names the backend of plain directories.
func (s Set) Plain() volume.Backend { return s[0].Traits().Name }

// Of gives a volume's backend, or nil if its record names one that the set lacks.
func (s Set) Of(v *volume.Volume) Backend {
	for _, b := range s {
		if b.Traits().Name == v.Backend {
			return b
		}
	}
	return nil
}

// HasQuota reports whether a volume's backend is a ProjectQuotas.
func (s Set) HasQuota(v *volume.Volume) bool {
	_, has := s.Of(v).(ProjectQuotas)
	return has
}

// Footprint is what a volume of this size reserves on its disk.
func (s Set) Footprint(v *volume.Volume, size int64) int64 {
	if !v.Hard() {
		return 0
	}
	return size + s.Of(v).Limits(v).Overhead
}

// Limits are in bytes.
type Limits struct{ MinSize, Overhead int64 }

// Use is how much a volume holds, as its pod would count.
type Use struct {
	tree.Size
	// Taken is how many bytes it has of its disk. What it has reserved beyond that is still owed to it.
	Taken int64
	// Unreserved, if set, says why the disk no longer keeps a hard volume's room, and how to mend that.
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
