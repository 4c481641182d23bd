package scan

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/restic"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
)

const (
	queuedEntries = 256
	// A pod can make sparse files of any size at no cost, and each 8 MiB of them takes an id in a tree.
	maxApparentBytes = 16 << 40
)

// item is an entry on its way to the ledger.
type item struct {
	entry *entry // nil if it has gone
	ready sync.WaitGroup
	dirfd int    // that it is read from, or that an end closes
	name  string // by which it is opened
	old   *entry
}

// walker lists the source. Readers fill in its items, and a writer takes them in their order.
type walker struct {
	*pass
	ctx            context.Context
	toRead, queued chan *item
	names          []byte
}

func (p *pass) run(ctx context.Context, old *ledgerReader, next *ledgerWriter) error {
	group, ctx := errgroup.WithContext(ctx)
	w := &walker{
		pass: p, ctx: ctx, toRead: make(chan *item, queuedEntries), queued: make(chan *item, queuedEntries),
		names: make([]byte, 32<<10),
	}
	// After a failure each goroutine still drains its channel, so none waits for ever and every directory is closed.
	fail := func(err error) {
		if err != nil {
			group.Go(func() error { return err })
			<-ctx.Done()
		}
	}
	for range 2 * restic.Workers {
		group.Go(func() error {
			for it := range w.toRead {
				if ctx.Err() == nil {
					fail(w.readItem(it))
				}
				it.ready.Done()
			}
			return nil
		})
	}
	group.Go(func() error {
		for it := range w.queued {
			if it.ready.Wait(); ctx.Err() == nil && it.entry != nil {
				fail(w.record(it.entry, next))
			}
			if it.entry != nil && it.entry.isEnd() {
				_ = unix.Close(it.dirfd)
			}
		}
		return ctx.Err()
	})
	group.Go(func() error {
		defer close(w.queued)
		defer close(w.toRead)
		if p.From.Name != "" {
			return w.visit(p.From.Dir.Fd(), p.From.Name, ImageName, old, 0)
		}
		return w.visit(p.From.Dir.Fd(), ".", TreeName, old, 0)
	})
	return group.Wait()
}

func (w *walker) record(e *entry, to *ledgerWriter) error {
	w.mu.Lock()
	if c, cloned := w.clones[e]; cloned {
		w.held[to.records] = c
		delete(w.clones, e)
	}
	w.mu.Unlock()
	return to.write(e)
}

// visit queues the entry name of a directory, which the ledger calls saveAs.
func (w *walker) visit(dirfd int, name, saveAs string, ledger *ledgerReader, depth int) error {
	if err := w.ctx.Err(); err != nil {
		return err
	}
	old := ledger.find(saveAs)
	if old != nil && old.isDir() {
		defer ledger.leave()
	} else {
		ledger = nil
	}
	var stat unix.Stat_t
	if err := tree.Lstat(dirfd, name, &stat); err != nil {
		return w.tolerateChange(name, err)
	}
	if tree.IsDir(&stat) {
		return w.tolerateChange(name, w.visitDir(dirfd, name, saveAs, stat.Ino, ledger, depth))
	}
	if w.apparent += stat.Size; w.apparent > maxApparentBytes || w.apparent < 0 {
		return fmt.Errorf("with %q its files have sizes of over 16Ti in all, which is the limit even for holes", name)
	}
	it := &item{entry: &entry{name: saveAs, status: statusOf(&stat), device: stat.Dev}, dirfd: dirfd, name: name}
	if w.isUpToDate(old, it.entry) {
		old.device, it.entry = stat.Dev, old
		w.Progress(old.dataBytes())
	} else {
		it.old = old
		it.ready.Add(1)
		w.toRead <- it
	}
	w.queued <- it
	return nil
}

func (w *walker) isUpToDate(old, now *entry) bool {
	if old == nil || !old.settled || !w.trustLedger || w.how.Mode == mirror.Thorough || old.status != now.status {
		return false
	}
	return w.checked || !slices.ContainsFunc(old.blocks, func(b block) bool { return !w.has(b.id) })
}

func (w *walker) visitDir(parent int, name, saveAs string, inode uint64, ledger *ledgerReader, depth int) error {
	if depth > MaxDepth {
		return fmt.Errorf("it lies over %d directories deep, which is the limit", MaxDepth)
	}
	fd, err := tree.OpenDir(parent, name)
	if err != nil {
		return err
	}
	var stat unix.Stat_t
	dir := &entry{name: saveAs}
	var names []string
	err = errors.Join(tree.Fstat(fd, &stat), dir.readAttrs(&stat, tree.Inode{Fd: fd}),
		tree.ReadNames(fd, w.names, func(name string) error {
			names = append(names, name)
			return w.ctx.Err()
		}))
	w.queued <- &item{entry: dir}
	defer func() { w.queued <- &item{entry: &entry{}, dirfd: fd} }()
	if errors.Is(err, unix.ESTALE) { // on NFS, another node has removed it
		return unix.ESTALE
	}
	if err != nil {
		return err
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) { // a directory that changes may list a name twice
		if err := w.visit(fd, name, name, ledger, depth+1); err != nil {
			return err
		}
	}
	if stat.Ino != inode {
		w.noteChange()
	}
	_, err = w.checkUnchanged(fd, &stat)
	return err
}

func (e *entry) readAttrs(stat *unix.Stat_t, in tree.Inode) error {
	e.status, e.device = statusOf(stat), stat.Dev
	attrs, err := mirror.ReadAttrs(stat, in)
	if err == nil {
		e.symlink, e.xattrs = attrs.Symlink, attrs.Xattrs
	}
	return err
}

// entryError names the entry at which a pass has failed, and not each directory above it.
type entryError struct{ error }

func (e entryError) Unwrap() error { return e.error }

// tolerateChange turns the error of an entry that went, changed its type or is leased into an inexact pass.
// Only a bare errno can say so: the same from the repository's folder is a failure.
func (p *pass) tolerateChange(name string, err error) error {
	errno, bare := err.(unix.Errno) //nolint:errorlint // see above
	_, named := errors.AsType[entryError](err)
	switch {
	case err == nil || named:
		return err
	case bare && errno == unix.EXDEV:
		p.note(func() { p.result.Mounts++ })
	case bare && (tree.IsChanged(errno) || errno == unix.EWOULDBLOCK):
		p.noteChange()
	default:
		return entryError{fmt.Errorf("%q: %w", name, err)}
	}
	return nil
}

// readItem looks before it opens: a pod may have swapped the name for a FIFO or a device, which must not be opened.
func (w *walker) readItem(it *item) error {
	e := it.entry
	it.entry = nil
	var before unix.Stat_t
	fd, err := tree.OpenPath(it.dirfd, it.name, &before)
	if err != nil {
		return w.tolerateChange(e.name, err)
	}
	defer unix.Close(fd)
	if tree.IsDir(&before) || before.Ino != e.inode {
		w.noteChange()
		return nil
	}
	in := tree.Inode{Fd: fd, PathOnly: !tree.IsFile(&before)}
	if !in.PathOnly {
		if in.Fd, err = tree.Reopen(fd); err != nil {
			return w.tolerateChange(e.name, err)
		}
		defer unix.Close(in.Fd)
	}
	cloned := false
	if err = e.readAttrs(&before, in); err == nil && e.isFile() {
		cloned, err = w.readFile(w.ctx, e, it.old, in.Fd)
	}
	if err == nil {
		e.settled, err = w.checkUnchanged(in.Fd, &before)
	}
	if err != nil {
		return w.tolerateChange(e.name, err)
	}
	e.settled, it.entry = e.settled && !cloned, e
	return nil
}
