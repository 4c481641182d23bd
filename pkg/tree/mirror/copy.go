package mirror

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

// sink is the destination of a copy, here or at the end of a stream. One goroutine moves it from directory to
// directory.
type sink interface {
	begin(ctx context.Context, mode Mode) error
	down(name string) error
	up() error
	// list, a keep for each name of the source's directory, and prune remove all other names. Keep makes directories.
	list() error
	keep(name string, isDir bool) error
	prune() error
	// hold gives the present directory to other goroutines.
	hold() (sinkDir, error)
	// image is for a Place that is one file.
	image(from *content) error
	// end follows every begin that succeeded, once all directories are released.
	end() error
}

type sinkDir interface {
	file(name string, a *attrs, from *content) error
	special(name string, a *attrs) error
	// link makes name another name of the file at a path from the root.
	link(name, path string) error
	// release gives the directory its attributes, unless they are nil.
	release(a *attrs) error
}

// Copy brings a destination up to date with a source, pass after pass. Nothing else may write to the destination.
// It keeps owners, modes, times, xattrs and ACLs, hard links, special files and holes. It syncs nothing that it writes.
type Copy struct {
	from     Place
	to       sink
	workers  int
	progress func(int64)
	read     func(linux.FileID)
	stamping Stamping
	ledger   *ledger
	// lastChange is the latest change time that made a pass inexact, in nanoseconds.
	lastChange atomic.Int64
}

// NewCopy prepares a copy on this machine. A destination that is one file must exist, and never shrinks or loses
// blocks.
func NewCopy(from, to Place, options Options) *Copy {
	if options.Reflink {
		source, _ := from.Dir.Stat("")
		destination, _ := to.Dir.Stat("")
		options.Reflink = source.Device == destination.Device
	}
	return newCopy(from, newTarget(to, options), min(max(runtime.GOMAXPROCS(0), 3), 8), options)
}

func newCopy(from Place, to sink, workers int, options Options) *Copy {
	if options.Progress == nil {
		options.Progress = func(int64) {}
	}
	if options.Read == nil {
		options.Read = func(linux.FileID) {}
	}
	return &Copy{
		from: from, to: to, workers: workers,
		progress: options.Progress, read: options.Read, stamping: options.Stamping, ledger: newLedger(),
	}
}

// pass is one walk of the source.
type pass struct {
	*Copy
	ctx      context.Context
	thorough bool
	watch    watch
	batches  chan batch

	torn                    atomic.Bool
	changed, bytes, entries atomic.Int64

	linksMu sync.Mutex
	links   map[linux.FileID]*linkedFile
}

// Pass copies what has changed since the pass before. One that failed may be followed by another.
func (c *Copy) Pass(ctx context.Context, mode Mode) (Result, error) {
	p := &pass{Copy: c, ctx: ctx, thorough: mode == Thorough, links: map[linux.FileID]*linkedFile{}}
	if err := p.run(mode); err != nil {
		return Result{}, fmt.Errorf("copy %s: %w", c.from.Dir.Path(c.from.Name), err)
	}
	return Result{
		Exact: !p.torn.Load(), Changed: p.changed.Load(), Bytes: p.bytes.Load(), Entries: p.entries.Load(),
	}, nil
}

func (p *pass) run(mode Mode) (err error) {
	if mode.expectsWriters() { // or a source whose writers have just gone quiet would fail pass after pass
		select {
		case <-time.After(min(time.Until(time.Unix(0, p.lastChange.Load()).Add(landing)), landing)):
		case <-p.ctx.Done():
			return p.ctx.Err()
		}
	}
	if !mode.expectsWriters() {
		if err := p.flushAll(); err != nil {
			return err
		}
	}
	if p.watch, err = startWatch(p.from.Dir.Fd(), mode, p.stamping); err != nil {
		return err
	}
	if err := p.to.begin(p.ctx, mode); err != nil {
		return err
	}
	p.ledger.nextPass()
	if p.from.Name == "" {
		err = p.tree()
	} else {
		err = p.image()
	}
	if p.watch.clockWentBack() {
		p.torn.Store(true)
		clear(p.ledger.versions)
	}
	if ended := p.to.end(); err == nil {
		return ended
	}
	return err
}

func (p *pass) tree() error {
	workers, ctx := errgroup.WithContext(p.ctx)
	p.ctx, p.batches = ctx, make(chan batch, p.workers)
	for range p.workers {
		workers.Go(p.work)
	}
	workers.Go(func() error {
		defer close(p.batches)
		s := survey{pass: p}
		defer s.abandon()
		err := walkTree(p.from.Dir.Fd(), ".", &s)
		if errors.Is(err, ErrMoved) {
			p.torn.Store(true)
			return nil
		}
		return err
	})
	err := workers.Wait()
	for b := range p.batches {
		b.dir.abandon()
	}
	return err
}

func (p *pass) image() error {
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
	p.doubt(&before)
	p.entries.Add(1)
	if err := stretches(p.ctx, fd, 0, before.Size, before.Size, func(_, n int64) error {
		p.bytes.Add(n)
		return nil
	}, skip); err != nil {
		return err
	}
	if had, _ := p.ledger.take(0); p.inPlace(had, &before) {
		p.ledger.settle(0, had)
		return nil
	}
	p.changed.Add(1)
	if err := p.to.image(&content{ctx: p.ctx, fd: fd, size: before.Size, progress: p.progress}); err != nil {
		return err
	}
	if err := unix.Fstat(fd, &after); err != nil {
		return err
	}
	p.ledger.settle(0, p.judge(&before, &after))
	return nil
}

func (p *pass) inPlace(had version, s *unix.Stat_t) bool {
	return !p.thorough && had == p.ledger.version(s)
}

// judge notes whether an inode held still while it was read, and gives the version to remember.
func (p *pass) judge(before, after *unix.Stat_t) version {
	v := p.ledger.version(after)
	if v != p.ledger.version(before) || !p.watch.still(after) {
		p.torn.Store(true)
		for last := p.lastChange.Load(); after.Ctim.Nano() > last &&
			!p.lastChange.CompareAndSwap(last, after.Ctim.Nano()); {
			last = p.lastChange.Load()
		}
		return unsettled
	}
	if !p.watch.settled(after) {
		return unsettled
	}
	return v
}

func (p *pass) count(s *unix.Stat_t) {
	p.entries.Add(1)
	if isFile(s) {
		p.doubt(s)
		p.bytes.Add(min(s.Size, s.Blocks*512))
	}
}

// unlessGone turns an entry that went, changed its type or is leased into an inexact pass.
func (p *pass) unlessGone(name string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.EXDEV):
		return fmt.Errorf("something is mounted on %q in it: unmount that", name)
	case unlessChanged(err) == nil || errors.Is(err, unix.EWOULDBLOCK):
		p.torn.Store(true)
		return nil
	}
	return fmt.Errorf("%q: %w", name, err)
}
