package mirror

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// linkedFile is the first name that a pass met of a file with several. The others are linked to it.
type linkedFile struct {
	at   *place
	name string
	// copied is closed when the name is in the destination, or has failed. It is nil if the name was in place.
	copied  chan struct{}
	version version
	failed  bool
}

// firstName registers mine, unless the file has a first name already.
func (p *pass) firstName(s *unix.Stat_t, mine *linkedFile) *linkedFile {
	p.linksMu.Lock()
	defer p.linksMu.Unlock()
	if first := p.links[fileID(s)]; first != nil {
		return first
	}
	p.links[fileID(s)] = mine
	p.count(s)
	return mine
}

// leaveAlone is asked about a name that is in place. It needs linking all the same if another name of its file was not.
func (p *pass) leaveAlone(at *place, name string, s *unix.Stat_t) bool {
	if !hasLinks(s) {
		p.count(s)
		return true
	}
	return p.firstName(s, &linkedFile{at: at, name: name, version: p.ledger.version(s)}).copied == nil
}

func (p *pass) work() error {
	for b := range p.batches {
		for _, e := range b.entries {
			err := p.ctx.Err()
			if err == nil {
				err = p.copyEntry(b.dir, e)
			}
			if err != nil {
				b.dir.abandon()
				return err
			}
		}
		if err := b.dir.leave(p.ledger); err != nil {
			return err
		}
	}
	return nil
}

// copyEntry looks before it opens: a pod may have swapped the name for a FIFO or a device, which must not be opened.
func (p *pass) copyEntry(dir *heldDir, e entry) error {
	fd, err := openPath(dir.fd, e.name)
	if err != nil {
		return p.unlessGone(e.name, err)
	}
	defer unix.Close(fd)
	var before unix.Stat_t
	if err := unix.Fstat(fd, &before); err != nil {
		return err
	}
	if isDir(&before) || before.Ino != e.inode {
		p.torn.Store(true)
		return nil
	}
	in := inode{fd: fd, pathOnly: true}
	if isFile(&before) {
		if in.fd, err = reopen(fd); err != nil {
			return p.unlessGone(e.name, err)
		}
		defer unix.Close(in.fd)
		in.pathOnly = false
		p.read(fileID(&before))
		if err := p.flushBeforeRead(in.fd); err != nil {
			return p.unlessGone(e.name, err)
		}
	}
	p.changed.Add(1)
	var v version
	if hasLinks(&before) {
		v, err = p.copyLinked(dir, e.name, in, &before)
	} else {
		p.count(&before)
		v, err = p.copyInode(dir, e.name, in, &before)
	}
	if err != nil {
		return fmt.Errorf("%q: %w", e.name, err)
	}
	p.ledger.settle(e.key, v)
	return nil
}

func (p *pass) copyLinked(dir *heldDir, name string, in inode, before *unix.Stat_t) (v version, err error) {
	mine := &linkedFile{at: dir.at, name: name, copied: make(chan struct{})}
	first := p.firstName(before, mine)
	if first == mine {
		defer close(mine.copied)
		v, err = p.copyInode(dir, name, in, before)
		mine.version, mine.failed = v, err != nil
		return v, err
	}
	if first.copied != nil {
		<-first.copied
	}
	if first.failed { // which ends the pass
		return unsettled, nil
	}
	if v = p.ledger.version(before); v != first.version {
		p.judge(before, before)
		v = unsettled
	}
	return v, dir.to.link(name, first.at.pathOf(first.name))
}

func (p *pass) copyInode(dir *heldDir, name string, in inode, before *unix.Stat_t) (version, error) {
	a, err := attrsOf(before, in)
	if err == nil && before.Mode&unix.S_IFMT == unix.S_IFLNK {
		buffer := make([]byte, unix.PathMax)
		var n int
		n, err = unix.Readlinkat(in.fd, "", buffer)
		a.target = string(buffer[:max(n, 0)])
	}
	switch {
	case err != nil:
	case isFile(before):
		err = dir.to.file(name, a, &content{ctx: p.ctx, fd: in.fd, size: before.Size, progress: p.progress})
	default:
		err = dir.to.special(name, a)
	}
	var after unix.Stat_t
	if err == nil {
		err = unix.Fstat(in.fd, &after)
	}
	if err != nil {
		return unsettled, err
	}
	return p.judge(before, &after), nil
}
