package linux

import (
	"errors"
	"io/fs"

	"golang.org/x/sys/unix"
)

// OpenWritable opens a mount point so that it can be changed even if the mount is read-only.
// It goes through a copy of the mount, which nobody else sees and which ends with use.
func OpenWritable(mountPoint string, use func(*Dir) error) error {
	space, err := SpaceAt(mountPoint)
	if err != nil {
		return err
	}
	path := mountPoint
	if space.ReadOnly {
		mount, err := unix.OpenTree(unix.AT_FDCWD, mountPoint, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		if err == nil {
			defer func(first int) { _ = unix.Close(first) }(mount)
			err = unix.MountSetattr(mount, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY})
		}
		if errors.Is(err, unix.ENOSYS) {
			if mount, err = cloneWithAttributes(mount, mountPoint, 0, unix.MOUNT_ATTR_RDONLY); err == nil {
				defer func() { _ = unix.Close(mount) }()
			}
		}
		if err != nil {
			return &fs.PathError{Op: "make a writable copy of the mount", Path: mountPoint, Err: err}
		}
		path = ProcPath(mount)
	}
	dir, err := OpenDir(path, nil)
	if err != nil {
		return err
	}
	defer dir.Close()
	return use(dir)
}
