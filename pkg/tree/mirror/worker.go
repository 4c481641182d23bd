package mirror

import (
	"fmt"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

// batch is entries of one directory, for one worker to copy.
type batch struct {
	dir     *openDir
	entries []entry
}

// entry is a name as it was listed.
type entry struct {
	name  string
	key   pathKey
	inode uint64 // checked on opening, since XFS exchanges two names without updating their times
}

// openDir is a directory that is open in the source and in the sink. The scanner and each batch hold a reference.
type openDir struct {
	at         *dirPath
	fd         int
	to         SinkDir
	references atomic.Int32
	abandoned  atomic.Bool
	attrs      *Attrs
	version    version
}

// release drops a reference. Only the last sets the attributes, since making an entry changes a directory's times.
func (d *openDir) release(l *ledger) error {
	if d.references.Add(-1) > 0 {
		return nil
	}
	_ = unix.Close(d.fd)
	if d.abandoned.Load() {
		return d.to.Close(nil)
	}
	if err := d.to.Close(d.attrs); err != nil {
		return fmt.Errorf("%q: %w", d.at.name, err)
	}
	l.record(d.at.key, d.version)
	return nil
}

// abandon drops a reference whose work was not done, so the directory stays out of the ledger.
func (d *openDir) abandon() {
	d.abandoned.Store(true)
	_ = d.release(nil)
}

// firstLink is the first name that a pass met of a file with several. The others are linked to it.
type firstLink struct {
	at   *dirPath
	name string
	// copied is closed when the name is in the destination, or has failed. It is nil if the name was up to date.
	copied  chan struct{}
	version version
	failed  bool
}

// registerLink returns the file's first name, which is link if it had none.
func (p *pass) registerLink(s *unix.Stat_t, link *firstLink) *firstLink {
	p.linksMu.Lock()
	defer p.linksMu.Unlock()
	if first := p.links[fileID(s)]; first != nil {
		return first
	}
	p.links[fileID(s)] = link
	p.count(s)
	return link
}

// trySkip counts a name that is up to date. It is false for a hard link to a file that this pass copies again.
func (p *pass) trySkip(at *dirPath, name string, s *unix.Stat_t) bool {
	if !hasLinks(s) {
		p.count(s)
		return true
	}
	return p.registerLink(s, &firstLink{at: at, name: name, version: p.ledger.versionOf(s)}).copied == nil
}

func (p *pass) work() error {
	for b := range p.batches {
		for _, e := range b.entries {
			if err := p.copyEntry(b.dir, e); err != nil {
				b.dir.abandon()
				return err
			}
		}
		if err := b.dir.release(p.ledger); err != nil {
			return err
		}
	}
	return nil
}

// copyEntry looks before it opens: a pod may have swapped the name for a FIFO or a device, which must not be opened.
func (p *pass) copyEntry(dir *openDir, e entry) error {
	if err := p.ctx.Err(); err != nil {
		return err
	}
	var before unix.Stat_t
	fd, err := tree.OpenPath(dir.fd, e.name, &before)
	if err != nil {
		return p.tolerateChange(e.name, err)
	}
	defer unix.Close(fd)
	if tree.IsDir(&before) || before.Ino != e.inode {
		p.inexact.Store(true)
		return nil
	}
	in := tree.Inode{Fd: fd, PathOnly: !tree.IsFile(&before)}
	if tree.IsFile(&before) {
		if in.Fd, err = tree.Reopen(fd); err != nil {
			return p.tolerateChange(e.name, err)
		}
		defer unix.Close(in.Fd)
		p.options.OnRead(fileID(&before))
		if err := p.flushBeforeRead(in.Fd); err != nil {
			return p.tolerateChange(e.name, err)
		}
	}
	p.changed.Add(1)
	var v version
	if hasLinks(&before) {
		v, err = p.copyLinked(dir, e, in, &before)
	} else if p.count(&before); !p.postpones(e.key, &before) {
		v, err = p.copyInode(dir, e, in, &before)
	}
	if err != nil {
		return fmt.Errorf("%q: %w", e.name, err)
	}
	p.ledger.record(e.key, v)
	return nil
}

func (p *pass) copyLinked(dir *openDir, e entry, in tree.Inode, before *unix.Stat_t) (version, error) {
	link := &firstLink{at: dir.at, name: e.name, copied: make(chan struct{})}
	first := p.registerLink(before, link)
	if first == link {
		defer close(link.copied)
		v, err := p.copyInode(dir, e, in, before)
		link.version, link.failed = v, err != nil
		return v, err
	}
	if first.copied != nil {
		<-first.copied
	}
	if first.failed { // its worker ends the pass
		return noVersion, nil
	}
	v := p.ledger.versionOf(before)
	if v != first.version {
		p.checkUnchanged(before, before)
		v = noVersion
	}
	return v, dir.to.Link(e.name, first.at.join(first.name))
}

func (p *pass) copyInode(dir *openDir, e entry, in tree.Inode, before *unix.Stat_t) (version, error) {
	a, err := ReadAttrs(before, in)
	switch {
	case err != nil:
	case tree.IsFile(before):
		err = dir.to.File(e.name, a, p.content(e.key, in.Fd, before))
	default:
		err = dir.to.Special(e.name, a)
	}
	if err != nil {
		return noVersion, err
	}
	var after unix.Stat_t
	if err := tree.Fstat(in.Fd, &after); err != nil {
		return noVersion, err
	}
	return p.checkUnchanged(before, &after), nil
}
