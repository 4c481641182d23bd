package mirror

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

// MmapTimes says when a write through a shared mapping updates a file's times. A pass relies on those times.
type MmapTimes int

const (
	// MmapTimesUnknown is assumed of a filesystem that is neither well known nor probed. Every pass reads every file.
	MmapTimesUnknown MmapTimes = iota
	// MmapTimesOnFlush is for times that are updated once the file has been synced, as on FUSE and virtiofs.
	MmapTimesOnFlush
	// MmapTimesOnWrite is for times that are updated at the first write to a page after the filesystem was synced.
	MmapTimesOnWrite
)

const (
	// Someone else's sync can make one round pass by chance.
	probeRounds = 3
	// maxSkew is how far a file server's clock may be from ours. It is well within writeDelay.
	maxSkew = 500 * time.Millisecond
)

func isWellKnown(filesystem uint32) bool {
	switch filesystem {
	case unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.F2FS_SUPER_MAGIC:
		return true
	}
	return false
}

// ProbeMmapTimes tries a filesystem out, on a file that has the given name in scratch only until it is open.
// The type does not tell: an overlay behaves like its upper layer, unless it is volatile, and FUSE like its server.
//
// Proving that nobody writes would not do instead. An idle database keeps its files open, and an overlay
// grants a read lease on a file that is still mapped for writing.
func ProbeMmapTimes(scratch *linux.Dir, name string) (MmapTimes, error) {
	filesystem, err := scratch.FilesystemMagic()
	if err != nil {
		return MmapTimesUnknown, err
	}
	if isWellKnown(filesystem) {
		return MmapTimesOnWrite, nil
	}
	file, err := createUnlinked(scratch, name)
	if err != nil {
		return MmapTimesUnknown, err
	}
	defer file.Close()
	if _, err := file.Write([]byte{1}); err != nil {
		return MmapTimesUnknown, err
	}
	p := probe{fd: int(file.Fd())}
	if p.page, err = unix.Mmap(p.fd, 0, 1, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		return MmapTimesUnknown, os.NewSyscallError("mmap", err)
	}
	defer func() { _ = unix.Munmap(p.page) }()
	noop := func(int) error { return nil }
	switch {
	case !p.updatesTime(flushFile, flushFile):
		return MmapTimesUnknown, p.err
	// FUSE's syncfs does not wait for the server.
	// The first test leaves no write under way that could pass the second by arriving late.
	case filesystem != unix.FUSE_SUPER_MAGIC && p.updatesTime(flushFile, noop) && p.updatesTime(unix.Syncfs, noop):
		return MmapTimesOnWrite, nil
	}
	return MmapTimesOnFlush, nil
}

var creatingProbe sync.Mutex

func createUnlinked(dir *linux.Dir, name string) (*os.File, error) {
	creatingProbe.Lock()
	defer creatingProbe.Unlock()
	file, err := dir.Open(name, os.O_RDWR|os.O_CREATE|os.O_EXCL)
	if err != nil {
		return nil, err
	}
	if err := unix.Unlinkat(dir.Fd(), name, 0); err != nil {
		return nil, errors.Join(os.NewSyscallError("unlink", err), file.Close())
	}
	return file, nil
}

type probe struct {
	fd   int
	page []byte
	err  error
}

// updatesTime reports whether a write to a dirty page, between these two steps, sets the file's time to the present.
func (p *probe) updatesTime(before, after func(fd int) error) bool {
	for range probeRounds {
		var stat unix.Stat_t
		p.err = errors.Join(p.write(), before(p.fd), unix.Futimes(p.fd, []unix.Timeval{{Sec: 1e9}, {Sec: 1e9}}))
		earliest := time.Now().Add(-maxSkew)
		p.err = errors.Join(p.err, p.write(), after(p.fd), unix.Fstat(p.fd, &stat))
		if stat.Mtim.Nsec == 0 { // the filesystem may keep whole seconds
			earliest = earliest.Truncate(time.Second)
		}
		mtime := time.Unix(stat.Mtim.Unix())
		if p.err != nil || mtime.Before(earliest) || time.Until(mtime) > maxSkew {
			return false
		}
	}
	return true
}

// write has the kernel store into the mapping, so that a full disk gives an error and not SIGBUS.
func (p *probe) write() error {
	zeros, err := os.Open("/dev/zero")
	if err != nil {
		return err
	}
	defer zeros.Close()
	_, err = io.ReadFull(zeros, p.page)
	return err
}

// Each flush is a few round trips to a file server.
const flushWorkers = 8

// flushFile writes out a file's mapped pages, and renews the kernel's copy of its times. With MmapTimesOnFlush, only
// that makes mapped writes show.
func flushFile(fd int) error {
	if err := unix.Fdatasync(fd); err != nil {
		return err
	}
	return unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_FORCE_SYNC, unix.STATX_BASIC_STATS, &unix.Statx_t{})
}

// flushBeforeRead leaves a file with clean pages, so that the next write to any of them updates its times.
func (p *pass) flushBeforeRead(fd int) error {
	if p.options.MmapTimes != MmapTimesOnFlush || !p.mode.ExpectsWriters() {
		return nil
	}
	return flushFile(fd)
}

// checkUnflushed makes the pass inexact if the file may have writes that its times do not show yet.
func (p *pass) checkUnflushed(file *unix.Stat_t) {
	if p.options.MmapTimes == MmapTimesOnFlush && p.mode.ExpectsWriters() && file.Size > 0 {
		p.inexact.Store(true)
	}
}

// flushAll makes the times show every write that paused writers left in mapped pages. It comes before the pass
// starts, or the new times would look like a writer that is still running.
func (p *pass) flushAll() error {
	if p.options.MmapTimes != MmapTimesOnFlush || len(p.ledger.entries) == 0 {
		return nil
	}
	workers, ctx := errgroup.WithContext(p.ctx)
	workers.SetLimit(flushWorkers)
	missed := false
	noteMissed := func(err error) error {
		if tree.IsChanged(err) || errors.Is(err, unix.EWOULDBLOCK) {
			missed = true
			return nil
		}
		return err
	}
	err := tree.WalkInodes(ctx, p.from, noteMissed, func(path int, name string, stat *unix.Stat_t) error {
		if !tree.IsFile(stat) || stat.Size == 0 {
			return nil
		}
		fd, err := tree.Reopen(path)
		if err != nil {
			return err
		}
		workers.Go(func() error {
			defer unix.Close(fd)
			if err := flushFile(fd); err != nil && !tree.IsChanged(err) {
				return fmt.Errorf("sync %q: %w", name, err)
			}
			return nil
		})
		return nil
	})
	err = cmp.Or(workers.Wait(), err)
	if errors.Is(err, tree.ErrMoved) || err == nil && missed {
		clear(p.ledger.entries) // so nothing is skipped
		return nil
	}
	return err
}
