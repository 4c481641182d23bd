package tree

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

// What a call needs of the mode's bits for the owner.
const (
	mayRead   = 0o400
	mayWrite  = 0o200
	maySearch = 0o100
)

// asOwner runs one system call on fd or in it. An NFS server that squashes root refuses root what a pod keeps private.
// The call is then made as the owner of fd, who borrows the bits that it needs if the mode lacks them.
func asOwner(fd int, needs uint32, call func() error) error {
	err := call()
	var stat unix.Stat_t
	if !linux.IsRefused(err) || unix.Fstat(fd, &stat) != nil || isOnDevice(&stat) {
		return err
	}
	if err = linux.As(stat.Uid, stat.Gid, call); !linux.IsRefused(err) || !isNFS(fd) {
		return err
	}
	return explainRefusal(lend(fd, needs, func(s *unix.Stat_t) error { return linux.As(s.Uid, s.Gid, call) }))
}

func explainRefusal(err error) error {
	if !linux.IsRefused(err) {
		return err
	}
	return fmt.Errorf("%w: the NFS server refuses this to root and to the owner: on the server, give root's "+
		"files to another user, or export with no_root_squash and without all_squash", err)
}

// isOnDevice is true on most local filesystems, and never on NFS.
func isOnDevice(s *unix.Stat_t) bool { return unix.Major(s.Dev) != 0 }

func isNFS(fd int) bool {
	var s unix.Statfs_t
	return unix.Fstatfs(fd, &s) == nil && s.Type == unix.NFS_SUPER_MAGIC
}

// Lstat describes an entry as it is now: NFS would else hide another node's writes for up to a minute.
func Lstat(dirfd int, name string, stat *unix.Stat_t) error {
	err := asOwner(dirfd, maySearch, func() error {
		return unix.Fstatat(dirfd, name, stat, unix.AT_SYMLINK_NOFOLLOW|unix.AT_STATX_FORCE_SYNC)
	})
	if err == nil {
		hideLoans(stat)
	}
	return err
}

// Fstat is Lstat for an open file.
func Fstat(fd int, stat *unix.Stat_t) error {
	err := freshStat(fd, stat)
	if err == nil {
		hideLoans(stat)
	}
	return err
}

func freshStat(fd int, stat *unix.Stat_t) error {
	return unix.Fstatat(fd, "", stat, unix.AT_EMPTY_PATH|unix.AT_STATX_FORCE_SYNC)
}

// Unlink is unlinkat.
func Unlink(dirfd int, name string, flags int) error {
	unlink := func() error { return unix.Unlinkat(dirfd, name, flags) }
	err := asOwner(dirfd, mayWrite|maySearch, unlink)
	var stat unix.Stat_t
	if linux.IsRefused(err) && Lstat(dirfd, name, &stat) == nil { // the directory may be sticky, and root's
		if again := linux.As(stat.Uid, stat.Gid, unlink); !linux.IsRefused(again) {
			return again
		}
	}
	return err
}

// Readlink gives a symlink's text. The buffer has unix.PathMax bytes.
func Readlink(dirfd int, name string, buffer []byte) (text string, _ error) {
	err := asOwner(dirfd, maySearch, func() error {
		n, err := unix.Readlinkat(dirfd, name, buffer)
		text = string(buffer[:max(n, 0)])
		return err
	})
	return text, err
}

// openDirAsOwners is openDir a step at a time, since each directory may admit only its own owner.
func openDirAsOwners(dirfd int, relative string, resolve uint64) (fd int, _ error) {
	name, rest, _ := strings.Cut(relative, "/")
	var path int
	err := asOwner(dirfd, maySearch, func() (err error) {
		path, err = unix.Openat2(dirfd, name, &unix.OpenHow{
			Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: resolve,
		})
		return err
	})
	if err != nil {
		return -1, err
	}
	defer unix.Close(path)
	if rest = strings.TrimLeft(rest, "/"); rest != "" {
		return openDirAsOwners(path, rest, resolve)
	}
	err = asOwner(path, mayRead, func() (err error) {
		fd, err = linux.Reopen(path, unix.O_RDONLY|unix.O_DIRECTORY)
		return err
	})
	return fd, err
}

// XattrsOf is Xattrs for an inode that may be private, and whose status is s.
func (in Inode) XattrsOf(s *unix.Stat_t) (all []Xattr, err error) {
	if isOnDevice(s) {
		return in.Xattrs()
	}
	err = asOwner(in.Fd, mayRead, func() error {
		// To whoever may not read a file, NFS lists none of its attributes and gives no error.
		var denied error
		if s.Mode&0o444 != 0o444 {
			denied = unix.Faccessat2(in.Fd, "", unix.R_OK, unix.AT_EMPTY_PATH|unix.AT_EACCESS)
		}
		if !errors.Is(denied, unix.EACCES) {
			all, err = in.Xattrs()
			return err
		}
		return denied
	})
	return all, err
}

// OpenSub is parent.Sub for a directory that may be private. The result has no hook.
func OpenSub(parent *linux.Dir, relative string) (*linux.Dir, error) {
	fd, err := OpenDir(parent.Fd(), relative)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: parent.Path(relative), Err: err}
	}
	return linux.DirOf(fd, parent.Path(relative)), nil
}
