package tartree

import (
	"archive/tar"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

func clearXattrs(dirfd int, name string) error {
	fd, err := tree.OpenPath(dirfd, name, nil)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	in := tree.Inode{Fd: fd, PathOnly: true}
	old, err := in.Xattrs()
	if err != nil {
		return err
	}
	return in.RemoveXattrs(old)
}

// setAttrs gives a file its entry's attributes. stale says that it may have xattrs, inherited or from an earlier entry.
func (u *unpacker) setAttrs(dirfd int, name string, e *archive.Entry, stale bool) error {
	if u.owners.Squashed {
		return u.setAsOwner(dirfd, name, e)
	}
	if stale {
		if err := clearXattrs(dirfd, name); err != nil {
			return err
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
	for _, x := range u.xattrsOf(e) {
		if err := unix.Lsetxattr(linux.ProcPath(dirfd)+"/"+name, x.Name, []byte(x.Value), 0); err != nil {
			return fmt.Errorf("the volume's filesystem does not take its attribute %s, of %d bytes: %w",
				archive.Quote(x.Name), len(x.Value), err)
		}
	}
	times := []unix.Timespec{timespec(e.Accessed), timespec(e.Modified)}
	return unix.UtimesNanoAt(dirfd, name, times, unix.AT_SYMLINK_NOFOLLOW)
}

func (u *unpacker) setAsOwner(dirfd int, name string, e *archive.Entry) error {
	fd, err := tree.OpenPath(dirfd, name, nil)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return u.owners.SetAsOwner(tree.Inode{Fd: fd, PathOnly: true}, tree.Attrs{
		UID: e.UID, GID: e.GID, Mode: e.Mode, Xattrs: u.xattrsOf(e),
		Atime: timespec(e.Accessed), Mtime: timespec(e.Modified),
	})
}

// xattrsOf gives those to set, and counts those that are left out.
func (u *unpacker) xattrsOf(e *archive.Entry) (all []tree.Xattr) {
	for name, value := range e.Xattrs {
		switch {
		case !tree.IsPortable(name):
		case strings.HasPrefix(name, "user.") && e.Type != tar.TypeReg && e.Type != tar.TypeDir:
			u.leftOut[kindForeignXattrs]++
		default:
			all = append(all, tree.Xattr{Name: name, Value: value})
		}
	}
	return all
}

func timespec(t time.Time) unix.Timespec {
	return unix.Timespec{Sec: t.Unix(), Nsec: int64(t.Nanosecond())}
}
