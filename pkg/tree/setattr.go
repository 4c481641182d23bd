package tree

import (
	"cmp"
	"context"
	"fmt"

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
	r := regrouper{ctx: ctx, gid: gid, keepMode: keepMode}
	err = walkTree(dir.Fd(), ".", &r)
	return r.refused, err
}

type regrouper struct {
	ctx      context.Context
	gid      uint32
	keepMode func(*unix.Stat_t) bool
	refused  error
}

func (r *regrouper) entry(dirfd int, name string) (bool, error) {
	if name == "." {
		return true, nil
	}
	fd, err := openPath(dirfd, name)
	if err != nil {
		return false, unlessChanged(err)
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	if err := cmp.Or(r.ctx.Err(), unix.Fstat(fd, &stat)); err != nil {
		return false, err
	}
	if err := r.change(fd, &stat); err != nil && r.refused == nil {
		r.refused = fmt.Errorf("%q: %w", name, err)
	}
	return isDir(&stat), nil
}

func (r *regrouper) change(fd int, stat *unix.Stat_t) error {
	if stat.Gid != r.gid {
		if err := unix.Fchownat(fd, "", -1, int(r.gid), unix.AT_EMPTY_PATH); err != nil {
			return err
		}
	}
	mode := stat.Mode
	switch kind := stat.Mode & unix.S_IFMT; {
	case kind == unix.S_IFLNK:
		return nil
	case r.keepMode(stat):
	case kind == unix.S_IFDIR:
		mode |= GroupDirectoryBits
	default:
		mode |= GroupFileBits
	}
	if mode == stat.Mode && mode&(unix.S_ISUID|unix.S_ISGID) == 0 { // a change of group clears these two
		return nil
	}
	return unix.Chmod(linux.ProcPath(fd), mode&^unix.S_IFMT)
}

func (*regrouper) left(_ int, _ string, cause error) error { return unlessChanged(cause) }
