package tree

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

// The bits that the kubelet adds for an fsGroup.
const (
	GroupFileBits      = 0o660
	GroupDirectoryBits = 0o2770
)

// Regroup gives all that is below a directory to a group, and lets that group read and write it, unless keepMode
// says otherwise. It goes on past a file that refuses, and gives the first such error as refused.
func Regroup(ctx context.Context, dir *linux.Dir, gid uint32, keepMode func(*unix.Stat_t) bool) (refused, err error) {
	err = WalkInodes(ctx, Place{Dir: dir}, ignoreChanged, func(fd int, name string, stat *unix.Stat_t) error {
		if name == "." {
			return nil
		}
		if err := setGroup(fd, stat, gid, keepMode); err != nil && refused == nil {
			refused = fmt.Errorf("%q: %w", name, err)
		}
		return nil
	})
	return refused, err
}

func setGroup(fd int, stat *unix.Stat_t, gid uint32, keepMode func(*unix.Stat_t) bool) error {
	if stat.Gid != gid {
		if err := unix.Fchownat(fd, "", -1, int(gid), unix.AT_EMPTY_PATH); err != nil {
			return err
		}
	}
	mode := stat.Mode
	switch {
	case mode&unix.S_IFMT == unix.S_IFLNK:
		return nil
	case keepMode(stat):
	case IsDir(stat):
		mode |= GroupDirectoryBits
	default:
		mode |= GroupFileBits
	}
	if mode == stat.Mode && mode&(unix.S_ISUID|unix.S_ISGID) == 0 { // a change of group clears these two
		return nil
	}
	return unix.Chmod(linux.ProcPath(fd), mode&^unix.S_IFMT)
}

// Relabel gives a directory and all in it an SELinux label, and counts what it changed. It leaves the times of
// files that have the label alone. It goes on past a file that refuses it, and gives the first such error.
func Relabel(ctx context.Context, dir *linux.Dir, label string) (changed int, err error) {
	var refused error
	buffer := make([]byte, len(label)+1)
	err = WalkInodes(ctx, Place{Dir: dir}, ignoreChanged, func(fd int, name string, _ *unix.Stat_t) error {
		n, err := unix.Getxattr(linux.ProcPath(fd), labelXattr, buffer)
		if err == nil && strings.TrimSuffix(string(buffer[:n]), "\x00") == label {
			return nil
		}
		if err := unix.Setxattr(linux.ProcPath(fd), labelXattr, []byte(label), 0); err == nil {
			changed++
		} else if refused == nil {
			refused = fmt.Errorf("label %q: %w", name, err)
		}
		return nil
	})
	return changed, cmp.Or(err, refused)
}

// SetProject puts a directory that nothing writes to, and the files and directories in it, in a quota project.
// The top comes last, so that it shows whether all is done. The kernel cannot move links or other special files.
func SetProject(top *linux.Dir, project uint32) error {
	err := Walk(top.Fd(), ".", Visitor{Entry: func(dirfd int, name string) (bool, error) {
		var stat unix.Stat_t
		if err := unix.Fstatat(dirfd, name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
			return false, err
		}
		if name == "." || !IsDir(&stat) && !IsFile(&stat) {
			return name == ".", nil
		}
		fd, err := unix.Openat2(dirfd, name, &unix.OpenHow{
			Flags:   unix.O_RDONLY | unix.O_NONBLOCK | unix.O_CLOEXEC,
			Resolve: unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
		})
		if err != nil {
			return false, ignoreChanged(err)
		}
		defer unix.Close(fd)
		return IsDir(&stat), linux.SetProject(fd, project, IsDir(&stat))
	}})
	if err != nil {
		return fmt.Errorf("put %s in project %d: %w", top.Path(""), project, err)
	}
	return top.SetProject(project)
}
