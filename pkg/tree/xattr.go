package tree

import (
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const labelXattr = "security.selinux"

// Xattr is an extended attribute.
type Xattr struct{ Name, Value string }

// IsPortable reports whether a copy keeps an xattr. It leaves out the SELinux label, which belongs to the node and
// the pod, the second forms of an ACL that XFS and NFS have, and btrfs's settings.
func IsPortable(xattr string) bool {
	return xattr != labelXattr && !strings.HasPrefix(xattr, "trusted.SGI_ACL_") &&
		!strings.HasPrefix(xattr, "btrfs.") && xattr != "system.nfs4_dacl" && xattr != "system.nfs4_sacl"
}

// Inode is an open file of any type.
type Inode struct {
	Fd       int
	PathOnly bool // it is open as O_PATH, so most calls reach it only through /proc
}

// Xattrs reads the inode's portable xattrs.
func (in Inode) Xattrs() ([]Xattr, error) {
	names, err := readSized(func(b []byte) (int, error) {
		if in.PathOnly {
			return unix.Listxattr(linux.ProcPath(in.Fd), b)
		}
		return unix.Flistxattr(in.Fd, b)
	})
	if err != nil && !errors.Is(err, unix.ENOTSUP) {
		return nil, fmt.Errorf("list its attributes: %w", err)
	}
	var all []Xattr
	for name := range strings.SplitSeq(names, "\x00") {
		if name == "" || !IsPortable(name) {
			continue
		}
		value, err := readSized(func(b []byte) (int, error) { return unix.Getxattr(linux.ProcPath(in.Fd), name, b) })
		if errors.Is(err, unix.ENODATA) || name == nfs4ACL && saysOnlyMode(value, err) {
			continue
		}
		if err != nil {
			return nil, fmt.Errorf("read its attribute %q: %w", name, err)
		}
		all = append(all, Xattr{name, value})
	}
	return all, nil
}

// RemoveXattrs removes xattrs, except those that a security module insists on, and what an NFS server passes down.
func (in Inode) RemoveXattrs(xattrs []Xattr) error {
	for _, x := range xattrs {
		err := unix.Removexattr(linux.ProcPath(in.Fd), x.Name)
		if err != nil && !strings.HasPrefix(x.Name, "security.") && x.Name != nfs4ACL {
			return fmt.Errorf("remove its attribute %q: %w", x.Name, err)
		}
	}
	return nil
}

// readSized calls a function of the getxattr family, first for the size and then for the value.
func readSized(get func([]byte) (int, error)) (string, error) {
	for {
		n, err := get(nil)
		if err != nil || n == 0 {
			return "", err
		}
		buffer := make([]byte, n)
		if n, err := get(buffer); !errors.Is(err, unix.ERANGE) {
			return string(buffer[:max(n, 0)]), err
		}
	}
}
