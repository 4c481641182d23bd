package linux

import (
	"errors"
	"io/fs"

	"golang.org/x/sys/unix"
)

// From linux/statfs.h.
const stNoSymFollow = 0x2000

// cloneWithAttributes stands in for mount_setattr, which came in Linux 5.12. Earlier kernels change only a mount that
// is attached. So it attaches this one at target in a mount namespace that nothing else sees, changes it there, and
// gives a detached clone, which has the same flags and peers. A crash leaves nothing behind.
func cloneWithAttributes(mount int, target string, add, drop uint64) (clone int, err error) {
	err = inScratchNamespace(func() error {
		if err := unix.MoveMount(mount, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
			return err
		}
		// The namespace outlives this call by a moment, and must not keep the filesystem mounted.
		defer func() {
			// Unless it is private, the mounts inside it would go from its peers too.
			if unix.Mount("", ProcPath(mount), "", unix.MS_REC|unix.MS_PRIVATE, "") == nil {
				_ = unix.Unmount(ProcPath(mount), unix.MNT_DETACH)
			}
		}()
		if err := remount(mount, add, drop); err != nil {
			return err
		}
		clone, err = cloneMount(mount)
		return err
	})
	return clone, err
}

// remount changes an attached mount. The call replaces all its flags, so those that it has are given again.
func remount(mount int, add, drop uint64) error {
	if add|drop == 0 {
		return nil // a remount would wait for any sync of the filesystem
	}
	var has unix.Statfs_t
	if err := unix.Fstatfs(mount, &has); err != nil {
		return err
	}
	flags := unix.MS_REMOUNT | unix.MS_BIND | atimeFlag(has.Flags, add)
	for _, f := range []struct {
		statfs    int64
		attribute uint64
		mount     uintptr
	}{
		{unix.ST_RDONLY, unix.MOUNT_ATTR_RDONLY, unix.MS_RDONLY},
		{unix.ST_NOSUID, unix.MOUNT_ATTR_NOSUID, unix.MS_NOSUID},
		{unix.ST_NODEV, unix.MOUNT_ATTR_NODEV, unix.MS_NODEV},
		{unix.ST_NOEXEC, unix.MOUNT_ATTR_NOEXEC, unix.MS_NOEXEC},
		{unix.ST_NODIRATIME, unix.MOUNT_ATTR_NODIRATIME, unix.MS_NODIRATIME},
		{stNoSymFollow, unix.MOUNT_ATTR_NOSYMFOLLOW, unix.MS_NOSYMFOLLOW},
	} {
		if add&f.attribute != 0 || has.Flags&f.statfs != 0 && drop&f.attribute == 0 {
			flags |= f.mount
		}
	}
	return unix.Mount("", ProcPath(mount), "", flags, "")
}

func atimeFlag(statfs int64, attributes uint64) uintptr {
	never, relative := statfs&unix.ST_NOATIME != 0, statfs&unix.ST_RELATIME != 0
	if attributes&AtimeChosen != 0 {
		mode := attributes & unix.MOUNT_ATTR__ATIME
		never, relative = mode == unix.MOUNT_ATTR_NOATIME, mode == unix.MOUNT_ATTR_RELATIME
	}
	switch {
	case never:
		return unix.MS_NOATIME
	case relative:
		return unix.MS_RELATIME
	}
	return unix.MS_STRICTATIME
}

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
