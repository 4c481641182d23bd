package tree

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const entriesPerPace = 256

// Size is what a tree takes from its filesystem.
type Size struct{ Bytes, Inodes int64 }

// Measure adds up the blocks and inodes of an entry of parent and all below it, counting hard links once.
// Every few hundred entries it calls pace with their count so far. That may sleep, or end the walk with an error.
func Measure(parent *linux.Dir, name string, pace func(entries int) error) (Size, error) {
	if _, err := parent.Stat(name); err != nil {
		return Size{}, err
	}
	m := measurer{pace: pace, linked: map[linux.FileID]struct{}{}}
	if err := walkTree(parent.Fd(), name, &m); err != nil {
		return Size{}, fmt.Errorf("measure %s: %w", parent.Path(name), err)
	}
	return m.size, nil
}

type measurer struct {
	pace    func(entries int) error
	entries int
	size    Size
	linked  map[linux.FileID]struct{}
}

func (m *measurer) entry(dirfd int, name string) (bool, error) {
	if m.entries++; m.entries%entriesPerPace == 0 {
		if err := m.pace(m.entries); err != nil {
			return false, err
		}
	}
	var x unix.Statx_t
	const wanted = unix.STATX_TYPE | unix.STATX_NLINK | unix.STATX_INO | unix.STATX_BLOCKS
	if err := unix.Statx(dirfd, name, unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT, wanted, &x); err != nil {
		return false, unlessChanged(err)
	}
	if x.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 && name != "." {
		return false, nil
	}
	isDir := x.Mode&unix.S_IFMT == unix.S_IFDIR
	if isDir || x.Nlink < 2 || m.firstLink(&x) {
		m.size.Bytes += int64(x.Blocks) * 512
		m.size.Inodes++
	}
	return isDir, nil
}

// firstLink remembers a file to the end of the walk, since it may gain links meanwhile.
func (m *measurer) firstLink(x *unix.Statx_t) bool {
	id := linux.FileID{Device: unix.Mkdev(x.Dev_major, x.Dev_minor), Inode: x.Ino}
	_, seen := m.linked[id]
	m.linked[id] = struct{}{}
	return !seen
}

func (*measurer) left(_ int, _ string, cause error) error { return unlessChanged(cause) }

// unlessChanged drops the errors that a live tree gives when an entry goes or changes its type.
func unlessChanged(err error) error {
	for _, changed := range []error{unix.ENOENT, unix.ENOTDIR, unix.ELOOP, unix.EXDEV} {
		if errors.Is(err, changed) {
			return nil
		}
	}
	return err
}
