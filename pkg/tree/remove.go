package tree

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

// ErrMounted says that a mount was in the way of a removal.
var ErrMounted = errors.New("something is mounted")

// Remove erases an entry of parent and all below it. A missing entry is no error.
// It removes what it can, and reports the first thing that it had to leave, such as another mount.
func Remove(ctx context.Context, parent *linux.Dir, name string) error {
	return parent.Change("remove", name, func() error {
		r := remover{ctx: ctx}
		if err := Walk(parent.Fd(), name, Visitor{Entry: r.entry, Left: r.left, takesStale: true}); err != nil {
			return err
		}
		return r.firstFailure
	})
}

// RemoveBeneathMounts is Remove for a tree with other mounts in it. They are detached, with all their files intact.
func RemoveBeneathMounts(ctx context.Context, parent *linux.Dir, name string) error {
	return parent.BeneathMounts(func(view *linux.Dir) error { return Remove(ctx, view, name) })
}

type remover struct {
	ctx          context.Context
	firstFailure error
}

func (r *remover) entry(dirfd int, name string) (bool, error) {
	if err := r.ctx.Err(); err != nil {
		return false, err
	}
	err := Unlink(dirfd, name, 0)
	if errors.Is(err, unix.EISDIR) {
		return true, nil
	}
	r.noteFailure(name, err)
	return false, nil
}

func (r *remover) left(dirfd int, name string, cause error) error {
	if cause == nil {
		cause = Unlink(dirfd, name, unix.AT_REMOVEDIR)
	}
	r.noteFailure(name, cause)
	return r.ctx.Err()
}

func (r *remover) noteFailure(name string, err error) {
	switch {
	case r.firstFailure != nil || err == nil || errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ESTALE):
	case errors.Is(err, unix.EBUSY) && strings.HasPrefix(name, ".nfs"):
		r.firstFailure = fmt.Errorf("%q stands for a deleted file that is still open on this node, "+
			"and goes when that is closed: %w", name, err)
	case errors.Is(err, unix.EXDEV) || errors.Is(err, unix.EBUSY):
		r.firstFailure = fmt.Errorf("%w on %q in it, and is left alone: unmount that", ErrMounted, name)
	default:
		r.firstFailure = fmt.Errorf("%q: %w", name, err)
	}
}
