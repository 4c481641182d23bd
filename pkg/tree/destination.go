package tree

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

// Destination says how entries get their owners in a tree that is being filled, and that nothing else writes to.
//
// Where root is squashed nobody can give a file away, so each entry is made by its owner. User 0 and group 0 become
// the server's anonymous ids, as they do for a pod. The top is there already: if its owner is not the wanted one, it
// keeps the owner and the mode that it has.
type Destination struct {
	NFS, Squashed bool
	top           uint64
}

// NewDestination tries out whether root may give a directory on NFS to another user.
func NewDestination(to Place) Destination {
	var stat unix.Stat_t
	fd := to.Dir.Fd()
	if to.Name != "" || unix.Fstat(fd, &stat) != nil || isOnDevice(&stat) || !isNFS(fd) {
		return Destination{}
	}
	err := unix.Fchown(fd, int(stat.Uid^1), -1)
	if err == nil {
		_ = unix.Fchown(fd, int(stat.Uid), -1) // a server that fails this fails the filling too
	}
	return Destination{NFS: true, Squashed: linux.IsRefused(err), top: stat.Ino}
}

// Create runs create, which makes an entry in a directory with plain system calls, for a user and a group.
func (d Destination) Create(dirfd int, uid, gid uint32, create func() error) error {
	if !d.Squashed {
		return create()
	}
	err := linux.As(uid, gid, create)
	if errors.Is(err, unix.EACCES) {
		err = lend(dirfd, 0o333, func(*unix.Stat_t) error { return linux.As(uid, gid, create) })
	}
	if errors.Is(err, unix.EPERM) {
		return fmt.Errorf("%w: an NFS server that squashes root makes no device node: "+
			"leave that out, or export with no_root_squash", err)
	}
	return explainRefusal(err)
}

// MayRewrite reports whether a file that is there can become this user's, and be written to.
func (d Destination) MayRewrite(found *unix.Stat_t, uid uint32) bool {
	return !d.Squashed || found.Uid == uid && found.Mode&(mayRead|mayWrite) == mayRead|mayWrite
}

// Link makes name a hard link to the entry first of another directory.
func (d Destination) Link(firstDir int, first string, dirfd int, name string) error {
	if !d.Squashed {
		return unix.Linkat(firstDir, first, dirfd, name, 0)
	}
	var stat unix.Stat_t
	fd, err := OpenPath(firstDir, first, &stat)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return d.Create(dirfd, stat.Uid, stat.Gid, func() error {
		return unix.Linkat(unix.AT_FDCWD, linux.ProcPath(fd), dirfd, name, unix.AT_SYMLINK_FOLLOW)
	})
}

// Attrs is what SetAsOwner sets.
type Attrs struct {
	UID, GID, Mode uint32
	Xattrs         []Xattr
	Atime, Mtime   unix.Timespec
}

// SetAsOwner gives its attributes to an inode that Create has made where root is squashed, and takes other xattrs away.
func (d Destination) SetAsOwner(in Inode, a Attrs) error {
	var has unix.Stat_t
	if err := unix.Fstat(in.Fd, &has); err != nil {
		return err
	}
	if IsDir(&has) {
		defer lockModes(has.Dev)()
		if err := freshStat(in.Fd, &has); err != nil {
			return err
		}
	}
	// Whichever id the server gives root, only that id's own files let root set a time.
	owned := has.Uid == a.UID || a.UID == 0 && a.setTimes(in) == nil
	switch {
	case owned:
	case has.Ino == d.top:
		a.GID, a.Mode = has.Gid, has.Mode
	default:
		return fmt.Errorf("it belongs to user %d and is to be user %d's, which an NFS server that squashes users "+
			"does not allow: export with no_root_squash and without all_squash, or try again if the owner "+
			"has just changed", has.Uid, a.UID)
	}
	if a.GID == 0 {
		a.GID = has.Gid
	}
	return linux.As(has.Uid, a.GID, func() error { return a.set(in, &has) })
}

func (a Attrs) set(in Inode, has *unix.Stat_t) error {
	if has.Gid != a.GID {
		if err := unix.Fchownat(in.Fd, "", -1, int(a.GID), unix.AT_EMPTY_PATH); err != nil {
			return fmt.Errorf("set its group: %w", err)
		}
	}
	if has.Mode&unix.S_IFMT == unix.S_IFLNK && len(a.Xattrs) == 0 {
		return a.setTimes(in)
	}
	const forXattrs = mayRead | mayWrite
	if has.Mode&forXattrs != forXattrs {
		if err := unix.Chmod(linux.ProcPath(in.Fd), has.Mode&^unix.S_IFMT|forXattrs); err != nil {
			return fmt.Errorf("set its mode: %w", err)
		}
	}
	old, err := in.Xattrs()
	if err == nil {
		err = in.RemoveXattrs(old)
	}
	if err != nil {
		return err
	}
	for _, x := range a.Xattrs {
		if err := unix.Setxattr(linux.ProcPath(in.Fd), x.Name, []byte(x.Value), 0); err != nil {
			return fmt.Errorf("the NFS server does not take its attribute %q, of %d bytes: %w: remove that, "+
				"or use a class on a node's own disk", x.Name, len(x.Value), err)
		}
	}
	if err := unix.Chmod(linux.ProcPath(in.Fd), a.Mode&^unix.S_IFMT); err != nil {
		return fmt.Errorf("set its mode: %w", err)
	}
	return a.setTimes(in)
}

func (a Attrs) setTimes(in Inode) error {
	return unix.UtimesNanoAt(in.Fd, "", []unix.Timespec{a.Atime, a.Mtime}, unix.AT_EMPTY_PATH)
}
