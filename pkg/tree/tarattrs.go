package tree

import (
	"archive/tar"
	"errors"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/pkg/linux"
)

// Linux allows no more for an attribute, or for the list of a file's attributes.
const tarXattrBytes = 64 << 10

// A label belongs to the node and the pod, and is given when a volume is mounted.
const tarSELinuxLabel = "security.selinux"

// tarReadXattrs goes by a path under /proc, since symlinks and FIFOs have no descriptor that would do.
func tarReadXattrs(path string, buffer []byte) (map[string]string, error) {
	n, err := unix.Llistxattr(path, buffer)
	if errors.Is(err, unix.ENOTSUP) || err == nil && n == 0 {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("list its attributes: %w", err)
	}
	xattrs := map[string]string{}
	for name := range strings.SplitSeq(string(buffer[:n-1]), "\x00") {
		// XFS shows root each ACL a second time, in a form of its own.
		if name == tarSELinuxLabel || strings.HasPrefix(name, "trusted.SGI_ACL_") {
			continue
		}
		if n, err = unix.Lgetxattr(path, name, buffer); err != nil {
			return nil, fmt.Errorf("read its attribute %q: %w", name, err)
		}
		xattrs[name] = string(buffer[:n])
	}
	return xattrs, nil
}

// describe gives a file all that its entry says of it. stale says that it may have attributes, inherited or from an earlier entry.
func (u *tarUnpacker) describe(dirfd int, name string, e *archive.Entry, stale bool) error {
	path := linux.ProcPath(dirfd) + "/" + name
	if stale {
		old, err := tarReadXattrs(path, u.buffer[:tarXattrBytes])
		if err != nil {
			return err
		}
		for xattr := range old {
			if err := unix.Lremovexattr(path, xattr); err != nil && !strings.HasPrefix(xattr, "security.") {
				return fmt.Errorf("remove its attribute %q: %w", xattr, err)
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
		case xattr == tarSELinuxLabel:
		case strings.HasPrefix(xattr, "user.") && e.Type != tar.TypeReg && e.Type != tar.TypeDir:
			u.leftOut[tarForeignAttributes]++
		default:
			if err := unix.Lsetxattr(path, xattr, []byte(value), 0); err != nil {
				return fmt.Errorf("the volume's filesystem does not take its attribute %s, of %d bytes: %w", archive.Quote(xattr), len(value), err)
			}
		}
	}
	return unix.UtimesNanoAt(dirfd, name, []unix.Timespec{tarTime(e.Accessed), tarTime(e.Modified)}, unix.AT_SYMLINK_NOFOLLOW)
}

func tarTime(t time.Time) unix.Timespec {
	return unix.Timespec{Sec: t.Unix(), Nsec: int64(t.Nanosecond())}
}
