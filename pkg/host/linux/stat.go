package linux

import (
	"io/fs"

	"golang.org/x/sys/unix"
)

// FileID tells one file from all others on the machine, whichever mount it is seen through.
type FileID struct{ Device, Inode uint64 }

// Stat describes a file. A link is described itself.
type Stat struct {
	FileID
	Mode      uint32
	Size      int64
	Allocated int64  // in bytes
	Rdev      uint64 // the device that a device node stands for
	MountID   uint64
	MountRoot bool
}

// IsDir reports whether the file is a directory.
func (s Stat) IsDir() bool { return s.Mode&unix.S_IFMT == unix.S_IFDIR }

// IsFile reports whether the file is a regular one.
func (s Stat) IsFile() bool { return s.Mode&unix.S_IFMT == unix.S_IFREG }

// IsBlockDevice reports whether the file is the node of a block device.
func (s Stat) IsBlockDevice() bool { return s.Mode&unix.S_IFMT == unix.S_IFBLK }

// StatPath describes a file by a path of this process.
func StatPath(name string) (Stat, error) { return (&Dir{fd: unix.AT_FDCWD}).Stat(name) }

// Stat describes an entry, or with an empty name the directory itself.
func (d *Dir) Stat(name string) (Stat, error) {
	var x unix.Statx_t
	const flags = unix.AT_EMPTY_PATH | unix.AT_SYMLINK_NOFOLLOW | unix.AT_NO_AUTOMOUNT
	if err := unix.Statx(d.fd, name, flags, unix.STATX_BASIC_STATS|unix.STATX_MNT_ID, &x); err != nil {
		return Stat{}, d.failed("stat", name, err)
	}
	return Stat{
		FileID:    FileID{Device: unix.Mkdev(x.Dev_major, x.Dev_minor), Inode: x.Ino},
		Mode:      uint32(x.Mode),
		Size:      int64(x.Size),
		Allocated: int64(x.Blocks) * 512,
		Rdev:      unix.Mkdev(x.Rdev_major, x.Rdev_minor),
		MountID:   x.Mnt_id,
		MountRoot: x.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0,
	}, nil
}

// Space is what statfs says of a filesystem.
type Space struct {
	Total, Free int64
	Available   int64 // to a user other than root
	Inodes      int64 // 0 where the filesystem sets no limit
	FreeInodes  int64
	ReadOnly    bool
}

// Space describes the directory's filesystem.
func (d *Dir) Space() (Space, error) {
	var s unix.Statfs_t
	err := unix.Fstatfs(d.fd, &s)
	return spaceOf(&s), d.failed("statfs", "", err)
}

// SpaceAt describes the filesystem at a path of this process.
func SpaceAt(name string) (Space, error) {
	var s unix.Statfs_t
	if err := unix.Statfs(name, &s); err != nil {
		return Space{}, &fs.PathError{Op: "statfs", Path: name, Err: err}
	}
	return spaceOf(&s), nil
}

func spaceOf(s *unix.Statfs_t) Space {
	return Space{
		Total: int64(s.Blocks) * s.Frsize, Free: int64(s.Bfree) * s.Frsize, Available: int64(s.Bavail) * s.Frsize,
		Inodes: int64(s.Files), FreeInodes: int64(s.Ffree),
		ReadOnly: s.Flags&unix.ST_RDONLY != 0,
	}
}
