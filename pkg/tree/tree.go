// Package tree walks, measures, removes, regroups and relabels directory trees whose contents a pod controls.
// It works from descriptors, takes any depth, follows no link and enters no other mount.
// On NFS that squashes root it acts as each file's owner.
// Its subpackage mirror copies trees, and stream sends them to another node.
package tree

import (
	"context"
	"errors"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

// Place is a tree or a single file: Dir itself if Name is empty, else the regular file Name in Dir.
type Place struct {
	Dir  *linux.Dir
	Name string
}

// IsFile reports whether s is of a regular file.
func IsFile(s *unix.Stat_t) bool { return s.Mode&unix.S_IFMT == unix.S_IFREG }

// IsDir reports whether s is of a directory.
func IsDir(s *unix.Stat_t) bool { return s.Mode&unix.S_IFMT == unix.S_IFDIR }

// IsChanged reports whether an error says that an entry has gone, has changed its type or is a mount point.
func IsChanged(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) ||
		errors.Is(err, unix.EXDEV) || errors.Is(err, unix.ESTALE) // on NFS, another node has removed it
}

func ignoreChanged(err error) error {
	if IsChanged(err) {
		return nil
	}
	return err
}

// OpenDir opens a directory below dirfd, by a path that has no link and crosses no mount.
func OpenDir(dirfd int, name string) (int, error) { return openDir(dirfd, name, unix.RESOLVE_BENEATH) }

func openDir(dirfd int, name string, resolve uint64) (int, error) {
	how := unix.OpenHow{
		Flags:   unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC,
		Resolve: resolve | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	}
	for {
		fd, err := unix.Openat2(dirfd, name, &how)
		if errors.Is(err, unix.EACCES) {
			return openDirAsOwners(dirfd, name, how.Resolve)
		}
		if !errors.Is(err, unix.EINTR) {
			return fd, err
		}
	}
}

// OpenDeep is OpenDir for a path of any length.
func OpenDeep(from int, relative string) (int, error) {
	for fd := from; ; {
		part, rest := relative, ""
		if len(relative) >= unix.PathMax {
			if cut := strings.LastIndexByte(relative[:unix.PathMax], '/'); cut > 0 {
				part, rest = relative[:cut], relative[cut+1:]
			}
		}
		next, err := OpenDir(fd, part)
		if fd != from {
			_ = unix.Close(fd)
		}
		if err != nil || rest == "" {
			return next, err
		}
		fd, relative = next, rest
	}
}

// OpenPath opens an entry as O_PATH, which has no effect even on a FIFO or a device. It fills stat, unless that is nil.
func OpenPath(dirfd int, name string, stat *unix.Stat_t) (fd int, _ error) {
	err := asOwner(dirfd, maySearch, func() (err error) {
		fd, err = unix.Openat2(dirfd, name, &unix.OpenHow{
			Flags: unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_XDEV,
		})
		return err
	})
	if err != nil || stat == nil {
		return fd, err
	}
	if err := Fstat(fd, stat); err != nil {
		_ = unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

// Reopen opens for reading what OpenPath has shown to be a regular file. It does not wait for a lease.
func Reopen(path int) (fd int, _ error) {
	err := asOwner(path, mayRead, func() (err error) {
		fd, err = linux.Reopen(path, unix.O_RDONLY|unix.O_NOATIME|unix.O_NONBLOCK)
		return err
	})
	return fd, err
}

// ExtentFunc is called with a range of a file.
type ExtentFunc func(offset, length int64) error

// EachExtent goes through [start, end) of a file. It calls data for at most step bytes at a time, and hole, unless
// that is nil, for each whole hole.
func EachExtent(ctx context.Context, fd int, start, end, step int64, data, hole ExtentFunc) error {
	for at := start; at < end; {
		next, err := Seek(fd, at, unix.SEEK_DATA, end)
		if err == nil && next > at && hole != nil {
			err = hole(at, next-at)
		}
		if err != nil || next == end {
			return err
		}
		at = next
		if next, err = Seek(fd, at, unix.SEEK_HOLE, end); err != nil {
			return err
		}
		for ; at < next; at += min(step, next-at) {
			if err := ctx.Err(); err != nil {
				return err
			}
			if err := data(at, min(step, next-at)); err != nil {
				return err
			}
		}
	}
	return nil
}

// Seek finds the next data or hole before end. On ext4 and btrfs it also waits for a write that is under way.
func Seek(fd int, from int64, whence int, end int64) (int64, error) {
	var at int64
	err := asOwner(fd, mayRead, func() (err error) {
		at, err = unix.Seek(fd, from, whence)
		return err
	})
	if errors.Is(err, unix.ENXIO) {
		return end, nil
	}
	return min(at, end), err
}
