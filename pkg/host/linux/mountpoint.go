package linux

import (
	"io/fs"
	"path/filepath"
	"slices"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// An unmount is passed on to the peers of the mount's parent, and so would take a mount inside a volume from all its
// pods. Removing the mount point instead drops what is mounted there in every namespace, and passes nothing on.
// The kernel allows that to a caller whose own namespace has no such mount.

// HasMountsBelow reports whether anything is mounted inside a mount point.
func HasMountsBelow(point string) (bool, error) {
	parent, err := filepath.EvalSymlinks(filepath.Dir(point))
	if err != nil {
		return false, err
	}
	point = filepath.Join(parent, filepath.Base(point))
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(point))
	return slices.ContainsFunc(mounts, func(m *mountinfo.Info) bool { return m.Mountpoint != point }), err
}

// RemoveMountPoint removes a directory that is empty beneath its mounts, and with it those and the mounts inside them.
// It touches no file of theirs, and leaves their other copies mounted.
func RemoveMountPoint(point string) error {
	parent, err := OpenDir(filepath.Dir(point), nil)
	if err != nil {
		return err
	}
	defer parent.Close()
	return inEmptyNamespace(func() error { return parent.Rmdir(filepath.Base(point)) })
}

// BeneathMounts calls use with a view of the directory in which nothing is mounted, and in which mount points can be
// removed. use can reach no file by a path, and must stay in its goroutine.
func (d *Dir) BeneathMounts(use func(*Dir) error) error {
	mount, err := unix.OpenTree(d.fd, "", unix.AT_EMPTY_PATH|unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return &fs.PathError{Op: "look beneath the mounts of", Path: d.path, Err: err}
	}
	view := &Dir{fd: mount, path: d.path, hook: d.hook}
	defer view.Close()
	return inEmptyNamespace(func() error { return use(view) })
}
