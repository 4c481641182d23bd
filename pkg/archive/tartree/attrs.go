package tartree

import (
	"archive/tar"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

func clearXattrs(dirfd int, name string) error {
	fd, err := tree.OpenPath(dirfd, name, nil)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	in := tree.Inode{Fd: fd, PathOnly: true}
	old, err := in.Xattrs()
	if err != nil {
		return err
	}
	return in.RemoveXattrs(old)
}

// setAttrs gives a file its entry's attributes. stale says that it may have xattrs, inherited or from an earlier entry.
func (u *unpacker) setAttrs(dirfd int, name string, e *archive.Entry, stale bool) error {
	if stale {
		if err := clearXattrs(dirfd, name); err != nil {
			return err
		}
	}
	// The owner goes first, since changing it clears setuid bits and capabilities.
	if err := unix.Fchownat(dirfd, name, int(e.UID), int(e.GID), unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return err
	}
	if e.Type != tar.TypeSymlink {
		if err := unix.Fchmodat(dirfd, name, e.Mode, 0); err != nil {
			return err
		}
	}
	for xattr, value := range e.Xattrs {
		switch {
		case !tree.IsPortable(xattr):
		case strings.HasPrefix(xattr, "user.") && e.Type != tar.TypeReg && e.Type != tar.TypeDir:
			u.leftOut[kindForeignXattrs]++
		default:
			if err := unix.Lsetxattr(linux.ProcPath(dirfd)+"/"+name, xattr, []byte(value), 0); err != nil {
				return fmt.Errorf("the volume's filesystem does not take its attribute %s, of %d bytes: %w",
					archive.Quote(xattr), len(value), err)
			}
		}
	}
	times := []unix.Timespec{timespec(e.Accessed), timespec(e.Modified)}
	return unix.UtimesNanoAt(dirfd, name, times, unix.AT_SYMLINK_NOFOLLOW)
}

func timespec(t time.Time) unix.Timespec {
	return unix.Timespec{Sec: t.Unix(), Nsec: int64(t.Nanosecond())}
}
