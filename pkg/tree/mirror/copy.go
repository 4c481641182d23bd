package mirror

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

// Copy brings a destination up to date with a source, pass after pass. Nothing else may write to the destination.
// It keeps owners, modes, times, xattrs and ACLs, hard links, special files and holes. Its caller must sync the result.
type Copy struct {
	from       tree.Place
	to         Sink
	workers    int
	options    Options
	ledger     *ledger
	begun      bool
	lastChange atomic.Int64 // the latest change time that made a pass inexact, in nanoseconds
}

// NewCopy prepares a copy on this machine. A destination that is one file must exist, and never loses size or blocks.
func NewCopy(from, to tree.Place, options Options) *Copy {
	if options.Reflink {
		source, _ := from.Dir.Stat("")
		destination, _ := to.Dir.Stat("")
		options.Reflink = source.Device == destination.Device
	}
	return NewCopyTo(from, NewTarget(to, options), min(max(runtime.GOMAXPROCS(0), 3), 8), options)
}

// NewCopyTo prepares a copy to any sink. Reflink and Reserve are up to the sink.
func NewCopyTo(from tree.Place, to Sink, workers int, options Options) *Copy {
	if options.Progress == nil {
		options.Progress = func(int64) {}
	}
	if options.OnRead == nil {
		options.OnRead = func(linux.FileID) {}
	}
	empty := &ledger{seed: rand.Uint64(), entries: map[pathKey]version{}}
	return &Copy{from: from, to: to, workers: workers, options: options, ledger: empty}
}

// pass is one walk of the source.
type pass struct {
	*Copy
	ctx      context.Context
	mode     Mode
	isOnly   bool // it is the first, and with no writers it should be the last
	detector Detector
	batches  chan batch

	inexact                 atomic.Bool
	changed, bytes, entries atomic.Int64
	changedBytes            atomic.Int64

	linksMu sync.Mutex
	links   map[linux.FileID]*firstLink
}

// Pass copies what has changed since the pass before. One that failed may be followed by another.
func (c *Copy) Pass(ctx context.Context, mode Mode) (Result, error) {
	p := &pass{Copy: c, ctx: ctx, mode: mode, links: map[linux.FileID]*firstLink{}}
	p.isOnly, c.begun = !c.begun && c.ledger.summer == nil && !mode.ExpectsWriters(), true
	if err := p.run(); err != nil {
		return Result{}, fmt.Errorf("copy %s: %w", c.from.Dir.Path(c.from.Name), err)
	}
	return Result{
		Exact: !p.inexact.Load(), Changed: p.changed.Load(), Bytes: p.bytes.Load(), Entries: p.entries.Load(),
		ChangedBytes: p.changedBytes.Load(),
	}, nil
}

func (p *pass) run() (err error) {
	if p.mode.ExpectsWriters() && p.options.Start.IsZero() {
		// Without this wait, a source whose writers have just gone quiet would fail pass after pass.
		select {
		case <-time.After(min(time.Until(time.Unix(0, p.lastChange.Load()).Add(writeDelay)), writeDelay)):
		case <-p.ctx.Done():
			return p.ctx.Err()
		}
	} else if err := p.flushAll(); err != nil {
		return err
	}
	start := cmp.Or(p.options.Start, time.Now())
	if p.detector, err = StartDetector(p.from.Dir, p.mode, p.options.MmapTimes, start); err != nil {
		return err
	}
	if err := p.to.Begin(p.ctx, p.mode); err != nil {
		return err
	}
	p.ledger.startPass()
	if p.from.Name == "" {
		err = p.copyTree()
	} else {
		err = p.copyImage()
	}
	if p.detector.ClockWentBack() {
		p.inexact.Store(true)
		clear(p.ledger.entries)
	}
	return cmp.Or(err, p.to.End())
}

func (p *pass) copyTree() error {
	workers, ctx := errgroup.WithContext(p.ctx)
	p.ctx, p.batches = ctx, make(chan batch, p.workers)
	for range p.workers {
		workers.Go(p.work)
	}
	workers.Go(func() error {
		defer close(p.batches)
		if err := (&scanner{pass: p}).run(); !errors.Is(err, tree.ErrMoved) || p.ledger.summer != nil {
			return err // Contents would forget the blocks of all that the walk has not reached
		}
		p.inexact.Store(true)
		return nil
	})
	err := workers.Wait()
	if _, local := p.to.(*Target); local && errors.Is(err, unix.ESTALE) && p.mode.ExpectsWriters() {
		p.inexact.Store(true) // on NFS, another node has removed what was being read
		err = nil
	}
	for b := range p.batches {
		b.dir.abandon()
	}
	return err
}

func (p *pass) copyImage() error {
	file, err := p.from.Dir.Open(p.from.Name, unix.O_RDONLY)
	if err != nil {
		return err
	}
	defer file.Close()
	fd := int(file.Fd())
	var before, after unix.Stat_t
	if err := unix.Fstat(fd, &before); err != nil {
		return err
	}
	if err := p.flushBeforeRead(fd); err != nil {
		return err
	}
	p.checkUnflushed(&before)
	p.entries.Add(1)
	if err := tree.EachExtent(p.ctx, fd, 0, before.Size, before.Size, func(_, length int64) error {
		p.bytes.Add(length)
		return nil
	}, nil); err != nil {
		return err
	}
	if recorded, _ := p.ledger.visit(0); p.isUpToDate(recorded, &before) {
		p.ledger.keep(0, recorded)
		return nil
	}
	if p.postpones(0, &before) {
		return nil
	}
	p.changed.Add(1)
	if err := p.to.Image(p.content(0, fd, &before)); err != nil {
		return err
	}
	if err := unix.Fstat(fd, &after); err != nil {
		return err
	}
	p.ledger.record(0, p.checkUnchanged(&before, &after))
	return nil
}

func (p *pass) content(key pathKey, fd int, s *unix.Stat_t) *Content {
	p.changedBytes.Add(min(s.Size, s.Blocks*512))
	c := &Content{Size: s.Size, ctx: p.ctx, fd: fd, progress: p.options.Progress, inOnlyPass: p.isOnly}
	if p.ledger.summer != nil {
		c.delta = p.ledger.deltaOf(key, s)
	}
	return c
}

func (p *pass) isUpToDate(recorded version, s *unix.Stat_t) bool {
	return p.mode != Thorough && recorded == p.ledger.versionOf(s)
}

// checkUnchanged makes the pass inexact if an inode that was read has changed. It returns the version to record.
func (p *pass) checkUnchanged(before, after *unix.Stat_t) version {
	v := p.ledger.versionOf(after)
	if v != p.ledger.versionOf(before) || !p.detector.IsUnchanged(after) {
		p.inexact.Store(true)
		changed, last := after.Ctim.Nano(), p.lastChange.Load()
		for changed > last && !p.lastChange.CompareAndSwap(last, changed) {
			last = p.lastChange.Load()
		}
		return noVersion
	}
	if lasting := p.ledger.summer != nil && p.mode != Held; !p.detector.isRecordable(after) &&
		(!lasting || !p.detector.IsSettled(after)) {
		return noVersion
	}
	return v
}

func (p *pass) count(s *unix.Stat_t) {
	p.entries.Add(1)
	if tree.IsFile(s) {
		p.checkUnflushed(s)
		p.bytes.Add(min(s.Size, s.Blocks*512))
	}
}

// tolerateChange turns the error of an entry that went, changed its type or is leased into an inexact pass.
func (p *pass) tolerateChange(name string, err error) error {
	switch {
	case errors.Is(err, unix.EXDEV):
		return fmt.Errorf("something is mounted on %q in it: unmount that", name)
	case tree.IsChanged(err) || errors.Is(err, unix.EWOULDBLOCK):
		p.inexact.Store(true)
		return nil
	}
	return fmt.Errorf("%q: %w", name, err)
}
