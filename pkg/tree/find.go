package tree

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/linux"
)

var errFound = errors.New("found")

// Find gives the name of some entry that matches, at or below an entry of parent, or "" if there is none.
func Find(ctx context.Context, parent *linux.Dir, name string, matches func(*unix.Stat_t) bool) (string, error) {
	f := finder{ctx: ctx, matches: matches}
	if err := walkTree(parent.Fd(), name, &f); err != nil && !errors.Is(err, errFound) {
		return "", fmt.Errorf("search %s: %w", parent.Path(name), err)
	}
	return f.found, nil
}

type finder struct {
	ctx     context.Context
	matches func(*unix.Stat_t) bool
	found   string
}

func (f *finder) entry(dirfd int, name string) (bool, error) {
	var stat unix.Stat_t
	if err := unix.Fstatat(dirfd, name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return false, unlessChanged(err)
	}
	if f.matches(&stat) {
		f.found = name
		return false, errFound
	}
	return stat.Mode&unix.S_IFMT == unix.S_IFDIR, f.ctx.Err()
}

func (*finder) left(_ int, _ string, cause error) error { return unlessChanged(cause) }
