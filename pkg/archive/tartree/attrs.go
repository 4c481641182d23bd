package tartree

import (
	"archive/tar"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

func entryXattrs(dirfd int, name string) ([]xattr, error) {
	fd, err := openPath(dirfd, name)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	return inode{fd: fd, pathOnly: true}.xattrs()
}

// describe gives a file all that its entry says of it. stale says that it may have attributes, inherited or from an
// earlier entry.
func (u *tarUnpacker) describe(dirfd int, name string, e *archive.Entry, stale bool) error {
	path := linux.ProcPath(dirfd) + "/" + name
	if stale {
		old, err := entryXattrs(dirfd, name)
		if err != nil {
			return err
		}
		for _, x := range old {
			if err := unix.Lremovexattr(path, x.name); err != nil && !strings.HasPrefix(x.name, "security.") {
				return fmt.Errorf("remove its attribute %q: %w", x.name, err)
			}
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
		case !travels(xattr):
		case strings.HasPrefix(xattr, "user.") && e.Type != tar.TypeReg && e.Type != tar.TypeDir:
			u.leftOut[tarForeignAttributes]++
		default:
			if err := unix.Lsetxattr(path, xattr, []byte(value), 0); err != nil {
				return fmt.Errorf("the volume's filesystem does not take its attribute %s, of %d bytes: %w",
					archive.Quote(xattr), len(value), err)
			}
		}
	}
	return unix.UtimesNanoAt(dirfd, name, []unix.Timespec{tarTime(e.Accessed), tarTime(e.Modified)},
		unix.AT_SYMLINK_NOFOLLOW)
}

func tarTime(t time.Time) unix.Timespec {
	return unix.Timespec{Sec: t.Unix(), Nsec: int64(t.Nanosecond())}
}
