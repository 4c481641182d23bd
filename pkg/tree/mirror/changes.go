package mirror

import (
	"cmp"
	"context"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

// A write updates a file's times when it starts, and its data may arrive this much later. Tests shorten them.
var (
	writeDelay      = time.Second
	largeWriteDelay = 10 * time.Second // large files take direct writes, which no lock or sync waits for
)

const (
	largeFile      = 1 << 20
	clockTolerance = 100 * time.Millisecond
)

// Detector tells from an inode's change time, read after its content, whether it has changed since start.
type Detector struct {
	start     time.Time
	noWriters bool
	mmapTimes MmapTimes
}

// StartDetector begins a pass over a place. Passes with one start, which has just been, are exact of one instant.
func StartDetector(dir *linux.Dir, mode Mode, mmapTimes MmapTimes, start time.Time) (Detector, error) {
	filesystem, err := dir.FilesystemMagic()
	if err != nil {
		return Detector{}, err
	}
	if isWellKnown(filesystem) {
		mmapTimes = MmapTimesOnWrite
	}
	d := Detector{start: start, noWriters: !mode.ExpectsWriters(), mmapTimes: mmapTimes}
	if d.noWriters {
		if err := d.awaitTick(); err != nil || mode == Held {
			return d, err
		}
	}
	// The sync makes every mapped page clean. It follows the start, so a page that is dirtied again shows as a change.
	return d, unix.Syncfs(dir.Fd())
}

// awaitTick waits until the coarse clock, from which files get their times, has passed the start.
func (d Detector) awaitTick() error {
	for {
		var coarse unix.Timespec
		err := unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &coarse)
		if err != nil || coarse.Nano() > d.start.UnixNano() || d.ClockWentBack() {
			return err
		}
		time.Sleep(time.Millisecond)
	}
}

// IsUnchanged reports whether the inode is as it was at the start. It misses writes that show only after a flush.
func (d Detector) IsUnchanged(s *unix.Stat_t) bool {
	if d.noWriters {
		return d.changedBefore(s, 0)
	}
	return d.changedBefore(s, writeDelay) && (d.mmapTimes != MmapTimesUnknown || !tree.IsFile(s) || s.Size == 0)
}

// isRecordable reports whether any later change will give the inode another version, so the ledger can trust this one.
func (d Detector) isRecordable(s *unix.Stat_t) bool {
	return !d.noWriters && d.IsUnchanged(s) && (s.Size < largeFile || d.changedBefore(s, largeWriteDelay))
}

// IsSettled is isRecordable for a ledger that outlasts the copy, and so the absence of writers. It needs the sync
// that every mode but Held makes.
func (d Detector) IsSettled(s *unix.Stat_t) bool {
	d.noWriters = false
	return d.isRecordable(s)
}

// QuietAt is when a pass could next be exact, if the inode changes no more.
func QuietAt(s *unix.Stat_t) time.Time {
	return time.Now().Add(min(time.Until(time.Unix(s.Ctim.Unix())), 0) + writeDelay)
}

// changedBefore reports whether the inode's last change was at least margin before the start.
func (d Detector) changedBefore(s *unix.Stat_t, margin time.Duration) bool {
	changed := time.Unix(s.Ctim.Unix())
	if s.Ctim.Nsec == 0 && !d.noWriters { // the filesystem may keep whole seconds
		margin += time.Second
	}
	// A time in the future is old too: it was set before the clock went back, or on another machine.
	return !changed.After(d.start.Add(-margin)) || time.Until(changed) > writeDelay
}

// ClockWentBack compares the wall clock, which Round(0) selects, with the monotonic one.
func (d Detector) ClockWentBack() bool {
	now := time.Now()
	return now.Round(0).Sub(d.start.Round(0)) < now.Sub(d.start)-clockTolerance
}

// ErrChanged says that a place changed while it was read.
var ErrChanged = errors.New("it changed while it was read")

// ReadUnchanged calls read, and then gives ErrChanged if an Idle pass would have seen a change in the place meanwhile.
func ReadUnchanged(ctx context.Context, place tree.Place, read func() error) error {
	detector, err := StartDetector(place.Dir, Idle, MmapTimesUnknown, time.Now())
	if err != nil {
		return err
	}
	if err := read(); err != nil {
		return err
	}
	err = tree.Walk(place.Dir.Fd(), cmp.Or(place.Name, "."), tree.Visitor{
		Entry: func(dirfd int, name string) (bool, error) {
			var stat unix.Stat_t
			if err := errors.Join(ctx.Err(), tree.Lstat(dirfd, name, &stat)); err != nil {
				return false, err
			}
			if !detector.IsUnchanged(&stat) {
				return false, ErrChanged
			}
			return tree.IsDir(&stat), nil
		},
		Left: func(_ int, _ string, cause error) error {
			if errors.Is(cause, unix.EXDEV) { // another mount is no part of the place
				return nil
			}
			return cause
		},
	})
	if tree.IsChanged(err) || errors.Is(err, tree.ErrMoved) || detector.ClockWentBack() {
		return ErrChanged
	}
	return err
}
