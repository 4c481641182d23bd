package mirror

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// This file is for StampsOnFlush.

// Each flush is a few round trips to a file server.
const flushWorkers = 8

// flushFile writes out a file's mapped pages, and renews the kernel's copy of its times.
func flushFile(fd int) error {
	if err := unix.Fdatasync(fd); err != nil {
		return err
	}
	return unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_FORCE_SYNC, unix.STATX_BASIC_STATS, &unix.Statx_t{})
}

// flushBeforeRead leaves a file with clean pages, so that the next write to any of them is stamped.
func (p *pass) flushBeforeRead(fd int) error {
	if p.stamping != StampsOnFlush || p.watch.held {
		return nil
	}
	return flushFile(fd)
}

// doubt makes the pass inexact if the file may have writes that are not stamped yet.
func (p *pass) doubt(file *unix.Stat_t) {
	if p.stamping == StampsOnFlush && !p.watch.held && file.Size > 0 {
		p.torn.Store(true)
	}
}

// flushAll has every write stamped that held writers left in mapped pages. It comes before the pass starts,
// or the stamps would look like a writer that is not held.
func (p *pass) flushAll() error {
	if p.stamping != StampsOnFlush || len(p.ledger.versions) == 0 {
		return nil
	}
	f := &flusher{}
	f.workers, f.ctx = errgroup.WithContext(p.ctx)
	f.workers.SetLimit(flushWorkers)
	err := walkTree(p.from.Dir.Fd(), cmp.Or(p.from.Name, "."), f)
	if err = cmp.Or(f.workers.Wait(), err); errors.Is(err, ErrMoved) || (err == nil && f.missed) {
		clear(p.ledger.versions) // so nothing is skipped
		return nil
	}
	return err
}

type flusher struct {
	ctx     context.Context
	workers *errgroup.Group
	missed  bool
}

func (f *flusher) entry(dirfd int, name string) (bool, error) {
	path, err := openPath(dirfd, name)
	if err != nil {
		return false, f.left(dirfd, name, err)
	}
	defer unix.Close(path)
	var stat unix.Stat_t
	if err := cmp.Or(f.ctx.Err(), unix.Fstat(path, &stat)); err != nil || !isFile(&stat) || stat.Size == 0 {
		return isDir(&stat), f.left(dirfd, name, err)
	}
	fd, err := reopen(path)
	if err != nil {
		return false, f.left(dirfd, name, err)
	}
	f.workers.Go(func() error {
		defer unix.Close(fd)
		if err := flushFile(fd); unlessChanged(err) != nil {
			return fmt.Errorf("sync %q: %w", name, err)
		}
		return nil
	})
	return false, nil
}

func (f *flusher) left(_ int, _ string, cause error) error {
	if cause != nil && (unlessChanged(cause) == nil || errors.Is(cause, unix.EWOULDBLOCK)) {
		f.missed = true
		return nil
	}
	return cause
}
