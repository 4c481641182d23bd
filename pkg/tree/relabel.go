package tree

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const labelXattr = "security.selinux"

// Relabel gives a directory and all in it an SELinux label, and counts what it changed. It leaves the times of
// files that have the label alone. It goes on past a file that refuses it, and gives the first such error.
func Relabel(ctx context.Context, dir *linux.Dir, label string) (changed int, err error) {
	r := relabeler{ctx: ctx, label: label, buffer: make([]byte, len(label)+1)}
	err = walkTree(dir.Fd(), ".", &r)
	return r.changed, cmp.Or(err, r.refused)
}

type relabeler struct {
	ctx     context.Context
	label   string
	buffer  []byte
	changed int
	refused error
}

func (r *relabeler) entry(dirfd int, name string) (bool, error) {
	fd, err := openPath(dirfd, name)
	if err != nil {
		return false, unlessChanged(err)
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	if err := cmp.Or(r.ctx.Err(), unix.Fstat(fd, &stat)); err != nil {
		return false, err
	}
	n, err := unix.Getxattr(linux.ProcPath(fd), labelXattr, r.buffer)
	if err == nil && strings.TrimSuffix(string(r.buffer[:n]), "\x00") == r.label {
		return isDir(&stat), nil
	}
	if err := unix.Setxattr(linux.ProcPath(fd), labelXattr, []byte(r.label), 0); err == nil {
		r.changed++
	} else if r.refused == nil {
		r.refused = fmt.Errorf("label %q: %w", name, err)
	}
	return isDir(&stat), nil
}

func (*relabeler) left(_ int, _ string, cause error) error { return unlessChanged(cause) }
