package linux

import (
	"errors"
	"runtime"

	"golang.org/x/sys/unix"
)

// IsRefused reports whether an error is for want of permission.
func IsRefused(err error) bool { return errors.Is(err, unix.EACCES) || errors.Is(err, unix.EPERM) }

// AsOwner runs do, and if that is refused runs it again as the user and group that own fd. A file server that
// squashes root takes this machine's word for every other id. So do must be safe to repeat, and is as for As.
func AsOwner(fd int, do func() error) error {
	err := do()
	if !IsRefused(err) {
		return err
	}
	var stat unix.Stat_t
	if unix.Fstatat(fd, "", &stat, unix.AT_EMPTY_PATH|unix.AT_STATX_FORCE_SYNC) != nil {
		return err
	}
	return As(stat.Uid, stat.Gid, do)
}

// As runs do with a user's rights to files, and what it makes is that user's. Goroutines that it starts stay root.
func As(uid, gid uint32, do func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	// These two calls change only this thread, and report no failure.
	oldGID, _ := unix.SetfsgidRetGid(int(gid))
	oldUID, _ := unix.SetfsuidRetUid(int(uid))
	defer func() { _, _ = unix.Setfsuid(oldUID), unix.Setfsgid(oldGID) }()
	return do()
}

// DirOf takes over a directory that is open for reading. path is for messages.
func DirOf(fd int, path string) *Dir { return &Dir{fd: fd, path: path} }
