package mirror

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const batchEntries = 256

// survey is the visitor of a pass. It finds what is not in place, and hands that to the workers.
// It moves the sink only to directories that need work.
type survey struct {
	*pass
	path     []*place
	followed int // how much of path the sink has gone down
	// unentered has the inodes of the listed directories that the walk has yet to go into, which it does from the last.
	unentered []uint64

	// These are of the directory that is being listed.
	before  unix.Stat_t
	had     version
	dir     *heldDir
	pending []entry
}

// place is where a directory lies.
type place struct {
	parent *place
	name   string
	key    pathKey
}

func (at *place) pathOf(name string) string {
	names := []string{name}
	for ; at.parent != nil; at = at.parent {
		names = append(names, at.name)
	}
	slices.Reverse(names)
	return strings.Join(names, "/")
}

// entry is a name as it was listed. Its inode is checked when it is opened, since XFS exchanges two names without
// moving their times.
type entry struct {
	name  string
	key   pathKey
	inode uint64
}

type batch struct {
	dir     *heldDir
	entries []entry
}

// heldDir is a directory that is open on both sides. Its last user gives it its attributes, since making an entry moves
// its times.
type heldDir struct {
	at        *place
	fd        int
	to        sinkDir
	users     atomic.Int32
	abandoned atomic.Bool
	attrs     *attrs
	version   version
}

func (d *heldDir) leave(l *ledger) error {
	if d.users.Add(-1) > 0 {
		return nil
	}
	_ = unix.Close(d.fd)
	if d.abandoned.Load() {
		return d.to.release(nil)
	}
	if err := d.to.release(d.attrs); err != nil {
		return fmt.Errorf("%q: %w", d.at.name, err)
	}
	l.settle(d.at.key, d.version)
	return nil
}

func (d *heldDir) abandon() {
	d.abandoned.Store(true)
	_ = d.leave(nil)
}

func (s *survey) abandon() {
	if s.dir != nil {
		s.dir.abandon()
	}
}

func (s *survey) here() *place { return s.path[len(s.path)-1] }

func (s *survey) nextDirectory() (inode uint64) {
	if last := len(s.unentered) - 1; last >= 0 {
		inode, s.unentered = s.unentered[last], s.unentered[:last]
	}
	return inode
}

// A directory's own version has a key beside that of its name, which its parent's listing takes.
func (s *survey) entered(fd int, name string) error {
	at := &place{name: name}
	if len(s.path) > 0 {
		at.parent, at.key = s.here(), s.ledger.key(s.here().key, name+"/")
	}
	s.path = append(s.path, at)
	if err := unix.Fstat(fd, &s.before); err != nil {
		return err
	}
	if at.parent != nil && s.nextDirectory() != s.before.Ino {
		s.torn.Store(true)
	}
	s.count(&s.before)
	if s.had, _ = s.ledger.take(at.key); s.inPlace(s.had, &s.before) {
		return nil
	}
	s.had = unsettled
	s.changed.Add(1)
	if err := s.hold(fd); err != nil {
		return err
	}
	return s.to.list()
}

func (s *survey) entry(dirfd int, name string) (bool, error) {
	if err := s.ctx.Err(); err != nil || len(s.path) == 0 {
		return true, err
	}
	var stat unix.Stat_t
	if err := unix.Fstatat(dirfd, name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return false, s.unlessGone(name, err)
	}
	key := s.ledger.key(s.here().key, name)
	had, again := s.ledger.take(key)
	if again {
		s.torn.Store(true)
		return false, nil
	}
	if s.had == unsettled {
		if err := s.to.keep(name, isDir(&stat)); err != nil {
			return false, fmt.Errorf("%q: %w", name, err)
		}
	}
	if isDir(&stat) {
		s.unentered = append(s.unentered, stat.Ino)
		return true, nil
	}
	if s.inPlace(had, &stat) && s.leaveAlone(s.here(), name, &stat) {
		s.ledger.settle(key, had)
		return false, nil
	}
	if s.pending = append(s.pending, entry{name, key, stat.Ino}); len(s.pending) < batchEntries &&
		stat.Size < largeFile {
		return false, nil
	}
	return false, s.dispatch(dirfd)
}

func (s *survey) listed(fd int) error {
	if s.had == unsettled {
		if err := s.to.prune(); err != nil {
			return err
		}
	}
	if err := s.dispatch(fd); err != nil {
		return err
	}
	var (
		a     *attrs
		after unix.Stat_t
		err   error
	)
	if s.dir != nil {
		a, err = attrsOf(&s.before, inode{fd: fd})
	}
	if err == nil {
		err = unix.Fstat(fd, &after)
	}
	if err != nil {
		return err
	}
	v := s.had
	if v != s.ledger.version(&after) {
		v = s.judge(&s.before, &after)
	}
	dir := s.dir
	if dir == nil {
		s.ledger.settle(s.here().key, v)
		return nil
	}
	s.dir, dir.attrs, dir.version = nil, a, v
	return dir.leave(s.ledger)
}

func (s *survey) left(_ int, name string, cause error) error {
	if cause != nil {
		s.nextDirectory()
		return s.unlessGone(name, cause)
	}
	s.path = s.path[:len(s.path)-1]
	if s.followed == 0 || s.followed < len(s.path) {
		return nil
	}
	s.followed--
	return s.to.up()
}

func (s *survey) hold(fd int) error {
	if s.dir != nil {
		return nil
	}
	for ; s.followed < len(s.path)-1; s.followed++ {
		if err := s.to.down(s.path[s.followed+1].name); err != nil {
			return err
		}
	}
	to, err := s.to.hold()
	if err != nil {
		return err
	}
	if fd, err = duplicate(fd); err != nil {
		_ = to.release(nil)
		return err
	}
	s.dir = &heldDir{at: s.here(), fd: fd, to: to}
	s.dir.users.Store(1)
	return nil
}

func (s *survey) dispatch(fd int) error {
	if len(s.pending) == 0 {
		return nil
	}
	if err := s.hold(fd); err != nil {
		return err
	}
	s.dir.users.Add(1)
	select {
	case s.batches <- batch{s.dir, s.pending}:
		s.pending = nil
		return nil
	case <-s.ctx.Done():
		s.dir.abandon()
		return s.ctx.Err()
	}
}

func duplicate(fd int) (int, error) { return unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0) }
