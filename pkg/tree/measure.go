package tree

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/linux"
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
	m := measurer{pace: pace, linksToCome: map[linux.FileID]uint32{}}
	if err := walkTree(parent.Fd(), name, &m); err != nil {
		return Size{}, fmt.Errorf("measure %s: %w", parent.Path(name), err)
	}
	return m.size, nil
}

type measurer struct {
	pace        func(entries int) error
	entries     int
	size        Size
	linksToCome map[linux.FileID]uint32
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
	if x.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 {
		return false, nil
	}
	isDir := x.Mode&unix.S_IFMT == unix.S_IFDIR
	if isDir || x.Nlink < 2 || m.firstLink(&x) {
		m.size.Bytes += int64(x.Blocks) * 512
		m.size.Inodes++
	}
	return isDir, nil
}

// firstLink forgets a file at its last link, which keeps the map small in most trees.
func (m *measurer) firstLink(x *unix.Statx_t) bool {
	id := linux.FileID{Device: unix.Mkdev(x.Dev_major, x.Dev_minor), Inode: x.Ino}
	toCome, seen := m.linksToCome[id]
	if !seen {
		toCome = x.Nlink
	}
	if m.linksToCome[id] = toCome - 1; toCome == 1 {
		delete(m.linksToCome, id)
	}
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
