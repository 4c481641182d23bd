package linux

import (
	"errors"
	"fmt"
	"io/fs"
	"time"

	"golang.org/x/sys/unix"
)

// Bind mounts what fd refers to at target, adding the MOUNT_ATTR flags in attributes. The mounts inside it come
// along, and if its mount is shared, so do later ones, in both directions.
func Bind(fd int, target string, attributes uint64) error {
	mount, err := cloneMount(fd)
	if err != nil {
		return mountError(target, err)
	}
	defer func() { _ = unix.Close(mount) }()
	return attach(mount, target, attributes)
}

// cloneMount gives a detached bind mount of what fd refers to, and of the mounts inside it.
func cloneMount(fd int) (int, error) {
	return unix.OpenTree(fd, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE|unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
}

// AtimeChosen marks attributes whose atime mode replaces the source's. It is needed because relatime is 0.
const AtimeChosen = 1 << 63

// attach sets a detached mount's flags and only then puts it in place. A remount afterwards
// would not propagate, and would leave the host's copy of a read-only mount writable.
func attach(mount int, target string, attributes uint64) error {
	change := unix.MountAttr{Attr_set: attributes &^ AtimeChosen}
	if attributes&AtimeChosen != 0 {
		change.Attr_clr = unix.MOUNT_ATTR__ATIME
	}
	err := unix.MountSetattr(mount, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &change)
	if errors.Is(err, unix.ENOSYS) {
		if mount, err = cloneWithAttributes(mount, target, attributes, 0); err == nil {
			defer func() { _ = unix.Close(mount) }()
		}
	}
	if err != nil {
		return mountError(target, err)
	}
	return mountError(target, unix.MoveMount(mount, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH))
}

func mountError(target string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.ENOSYS):
		err = fmt.Errorf("%w: use Linux 5.10 or later", err)
	case errors.Is(err, unix.EPERM):
		err = fmt.Errorf("%w: run the driver as root, in a privileged container", err)
	}
	return &fs.PathError{Op: "mount", Path: target, Err: err}
}

// Unmount removes the top mount at target. It retries briefly, since even a stat makes a mount busy.
func Unmount(target string) error {
	err := unix.Unmount(target, unix.UMOUNT_NOFOLLOW)
	for tries := 0; errors.Is(err, unix.EBUSY) && tries < 20; tries++ {
		time.Sleep(10 * time.Millisecond)
		err = unix.Unmount(target, unix.UMOUNT_NOFOLLOW)
	}
	if err != nil {
		return &fs.PathError{Op: "unmount", Path: target, Err: err}
	}
	return nil
}
