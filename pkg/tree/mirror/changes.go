package mirror

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"
)

// ErrDisturbed says that a place changed while it was read.
var ErrDisturbed = errors.New("it changed while it was read")

// Undisturbed calls read, and then gives ErrDisturbed if anything in the place has changed meanwhile. It sees what an
// Idle pass would.
func Undisturbed(ctx context.Context, place Place, read func() error) error {
	w, err := startWatch(place.Dir.Fd(), Idle, StampsUnknown)
	if err != nil {
		return err
	}
	if err := read(); err != nil {
		return err
	}
	name := place.Name
	if name == "" {
		name = "."
	}
	err = walkTree(place.Dir.Fd(), name, inspector{ctx, w})
	if (err != nil && unlessChanged(err) == nil) || errors.Is(err, ErrMoved) || w.clockWentBack() {
		return ErrDisturbed
	}
	return err
}

type inspector struct {
	ctx   context.Context
	watch watch
}

func (i inspector) entry(dirfd int, name string) (bool, error) {
	var stat unix.Stat_t
	if err := errors.Join(i.ctx.Err(), unix.Fstatat(dirfd, name, &stat, unix.AT_SYMLINK_NOFOLLOW)); err != nil {
		return false, err
	}
	if !i.watch.still(&stat) {
		return false, ErrDisturbed
	}
	return isDir(&stat), nil
}

func (inspector) left(_ int, _ string, cause error) error {
	if errors.Is(cause, unix.EXDEV) { // another mount is no part of the place
		return nil
	}
	return cause
}
