package tree

import (
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

// attrs is all of an inode but its data.
type attrs struct {
	inodeFields
	target string // of a symlink
	xattrs []xattr
}

// inodeFields goes over a stream as it stands.
type inodeFields struct {
	Mode, UID, GID uint32
	Rdev           uint64
	Size           int64
	Atime, Mtime   unix.Timespec
	// Linked is the source's inode, if that has several names.
	Linked linux.FileID
}

type xattr struct{ name, value string }

func attrsOf(s *unix.Stat_t, in inode) (*attrs, error) {
	a := &attrs{
		inodeFields: inodeFields{
			Mode: s.Mode, UID: s.Uid, GID: s.Gid, Rdev: s.Rdev, Size: s.Size, Atime: s.Atim, Mtime: s.Mtim,
		},
	}
	if hasLinks(s) {
		a.Linked = fileID(s)
	}
	var err error
	a.xattrs, err = in.xattrs()
	return a, err
}

func hasLinks(s *unix.Stat_t) bool       { return s.Nlink > 1 && !isDir(s) }
func fileID(s *unix.Stat_t) linux.FileID { return linux.FileID{Device: s.Dev, Inode: s.Ino} }

// inode is an open file. One that is open as O_PATH, as all but files and directories are, is reached through /proc.
type inode struct {
	fd       int
	pathOnly bool
}

// sized calls a function of the getxattr family, first for the size.
func sized(get func([]byte) (int, error)) (string, error) {
	for {
		n, err := get(nil)
		if err != nil || n == 0 {
			return "", err
		}
		buffer := make([]byte, n)
		if n, err = get(buffer); !errors.Is(err, unix.ERANGE) {
			return string(buffer[:max(n, 0)]), err
		}
	}
}

func (in inode) xattrs() ([]xattr, error) {
	names, err := sized(func(b []byte) (int, error) {
		if in.pathOnly {
			return unix.Listxattr(linux.ProcPath(in.fd), b)
		}
		return unix.Flistxattr(in.fd, b)
	})
	if err != nil && !errors.Is(err, unix.ENOTSUP) {
		return nil, fmt.Errorf("list its attributes: %w", err)
	}
	var all []xattr
	for name := range strings.SplitSeq(names, "\x00") {
		if name == "" || !travels(name) {
			continue
		}
		value, err := sized(func(b []byte) (int, error) { return unix.Getxattr(linux.ProcPath(in.fd), name, b) })
		if errors.Is(err, unix.ENODATA) {
			continue
		}
		if err != nil {
			return nil, fmt.Errorf("read its attribute %q: %w", name, err)
		}
		all = append(all, xattr{name, value})
	}
	return all, nil
}

// travels is false for a label, which belongs to the node and the pod, for XFS's second form of an ACL, and for btrfs's
// settings.
func travels(xattr string) bool {
	return xattr != labelXattr && !strings.HasPrefix(xattr, "trusted.SGI_ACL_") && !strings.HasPrefix(xattr, "btrfs.")
}

// describe gives an inode of the destination all its attributes, and takes away those that it inherited or had.
func (t *target) describe(in inode, a *attrs) error {
	old, err := in.xattrs()
	if err != nil {
		return err
	}
	if err := t.reserve(xattrBytes(a.xattrs) - xattrBytes(old)); err != nil {
		return err
	}
	for _, x := range old {
		if err := unix.Removexattr(linux.ProcPath(in.fd), x.name); err != nil &&
			!strings.HasPrefix(x.name, "security.") {
			return fmt.Errorf("remove its attribute %q: %w", x.name, err)
		}
	}
	// The owner goes first, since changing it clears setuid bits and capabilities.
	if err := unix.Fchownat(in.fd, "", int(a.UID), int(a.GID), unix.AT_EMPTY_PATH); err != nil {
		return fmt.Errorf("set its owner: %w", err)
	}
	for _, x := range a.xattrs {
		if err := unix.Setxattr(linux.ProcPath(in.fd), x.name, []byte(x.value), 0); err != nil {
			return fmt.Errorf("the destination's filesystem does not take its attribute %q, of %d bytes: %w", x.name,
				len(x.value), err)
		}
	}
	switch {
	case !in.pathOnly:
		err = unix.Fchmod(in.fd, a.Mode&^unix.S_IFMT)
	case a.Mode&unix.S_IFMT != unix.S_IFLNK:
		err = unix.Chmod(linux.ProcPath(in.fd), a.Mode&^unix.S_IFMT)
	}
	if err != nil {
		return fmt.Errorf("set its mode: %w", err)
	}
	return unix.UtimesNanoAt(in.fd, "", []unix.Timespec{a.Atime, a.Mtime}, unix.AT_EMPTY_PATH)
}

func xattrBytes(all []xattr) (bytes int64) {
	for _, x := range all {
		bytes += int64(len(x.name) + len(x.value))
	}
	return bytes
}

// openPath opens an entry without any effect on it, whatever it is.
func openPath(dirfd int, name string) (int, error) {
	how := unix.OpenHow{
		Flags: unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_XDEV,
	}
	return unix.Openat2(dirfd, name, &how)
}

// reopen opens for reading what openPath has shown to be a regular file. It does not wait for a lease.
func reopen(fd int) (int, error) {
	return unix.Open(linux.ProcPath(fd), unix.O_RDONLY|unix.O_NOATIME|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
}
