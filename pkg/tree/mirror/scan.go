package mirror

import (
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

const batchEntries = 256

// scanner walks the source for a pass, and hands the entries that are not up to date to the workers. In a directory
// that has changed, it also has the sink make subdirectories and remove surplus names. It moves the sink only to
// directories that need work, so an unchanged tree costs the destination nothing.
type scanner struct {
	*pass
	path      []*dirPath // from the root to where the walk is
	sinkDepth int        // the sink is at path[sinkDepth]
	subdirs   []uint64   // inodes of the directories that were listed and not yet entered; the last is entered next

	// These are of the directory that is being listed.
	dirStat    unix.Stat_t // from before the listing
	dirChanged bool        // the ledger does not have that version
	dir        *openDir    // nil until something in it needs work
	pending    []entry     // for the next batch
}

// dirPath is where a directory lies. The root has no parent.
type dirPath struct {
	parent *dirPath
	name   string
	key    pathKey
}

// join gives the path of an entry from the root.
func (at *dirPath) join(name string) string {
	names := []string{name}
	for ; at.parent != nil; at = at.parent {
		names = append(names, at.name)
	}
	slices.Reverse(names)
	return strings.Join(names, "/")
}

func (s *scanner) run() error {
	err := tree.Walk(s.from.Dir.Fd(), ".",
		tree.Visitor{Entered: s.entered, Entry: s.entry, Listed: s.listed, Left: s.left})
	if s.dir != nil {
		s.dir.abandon()
	}
	return err
}

func (s *scanner) current() *dirPath { return s.path[len(s.path)-1] }

func (s *scanner) popSubdir() (inode uint64) {
	if last := len(s.subdirs) - 1; last >= 0 {
		inode, s.subdirs = s.subdirs[last], s.subdirs[:last]
	}
	return inode
}

// entered begins a directory, and finds out whether it has changed.
func (s *scanner) entered(fd int, name string) error {
	at := &dirPath{name: name}
	if len(s.path) > 0 {
		// The slash gives it a key of its own: the parent's listing has already visited that of the bare name.
		at.parent, at.key = s.current(), s.ledger.keyOf(s.current().key, name+"/")
	}
	s.path = append(s.path, at)
	if err := tree.Fstat(fd, &s.dirStat); err != nil {
		return err
	}
	if at.parent != nil && s.popSubdir() != s.dirStat.Ino { // another directory has taken the name
		s.inexact.Store(true)
	}
	s.count(&s.dirStat)
	recorded, _ := s.ledger.visit(at.key)
	s.dirChanged = !s.isUpToDate(recorded, &s.dirStat)
	if !s.dirChanged {
		return nil
	}
	s.changed.Add(1)
	if err := s.ensureOpen(fd); err != nil {
		return err
	}
	return s.to.List()
}

// entry queues a name for the workers, unless it is a directory or is up to date.
func (s *scanner) entry(dirfd int, name string) (descend bool, err error) {
	if err := s.ctx.Err(); err != nil || len(s.path) == 0 { // the root is in no directory
		return true, err
	}
	var stat unix.Stat_t
	if err := tree.Lstat(dirfd, name, &stat); err != nil {
		return false, s.tolerateChange(name, err)
	}
	key := s.ledger.keyOf(s.current().key, name)
	recorded, repeated := s.ledger.visit(key)
	if repeated {
		s.inexact.Store(true)
		return false, nil
	}
	if s.dirChanged {
		if err := s.keep(name, &stat); err != nil {
			return false, fmt.Errorf("%q: %w", name, err)
		}
	}
	if tree.IsDir(&stat) {
		s.subdirs = append(s.subdirs, stat.Ino)
		return true, nil
	}
	if s.isUpToDate(recorded, &stat) && s.trySkip(s.current(), name, &stat) {
		s.ledger.keep(key, recorded)
		return false, nil
	}
	s.pending = append(s.pending, entry{name, key, stat.Ino})
	if len(s.pending) < batchEntries && stat.Size < largeFile {
		return false, nil
	}
	return false, s.sendBatch(dirfd)
}

// DirKeeper is a Sink that makes a directory as its owner, which NFS that squashes root needs.
type DirKeeper interface {
	KeepDir(name string, uid, gid uint32) error
}

func (s *scanner) keep(name string, stat *unix.Stat_t) error {
	if target, local := s.to.(DirKeeper); local && tree.IsDir(stat) {
		return target.KeepDir(name, stat.Uid, stat.Gid)
	}
	return s.to.Keep(name, tree.IsDir(stat))
}

// listed ends a directory's own work: it removes surplus names, sends the last batch, and settles on its version.
func (s *scanner) listed(fd int) (err error) {
	if s.dirChanged {
		if err := s.to.Prune(); err != nil {
			return err
		}
	}
	if err := s.sendBatch(fd); err != nil {
		return err
	}
	dir := s.dir
	if dir != nil {
		if dir.attrs, err = ReadAttrs(&s.dirStat, tree.Inode{Fd: fd}); err != nil {
			return err
		}
	}
	var after unix.Stat_t
	if err := tree.Fstat(fd, &after); err != nil {
		return err
	}
	v := s.ledger.versionOf(&s.dirStat)
	if s.dirChanged || v != s.ledger.versionOf(&after) {
		v = s.checkUnchanged(&s.dirStat, &after)
	}
	if dir == nil {
		s.ledger.record(s.current().key, v)
		return nil
	}
	s.dir, dir.version = nil, v
	return dir.release(s.ledger)
}

// left takes the sink out of a directory, if it had gone in.
func (s *scanner) left(_ int, name string, cause error) error {
	if cause != nil {
		s.popSubdir()
		return s.tolerateChange(name, cause)
	}
	s.path = s.path[:len(s.path)-1]
	if s.sinkDepth == 0 || s.sinkDepth < len(s.path) {
		return nil
	}
	s.sinkDepth--
	return s.to.Up()
}

// ensureOpen brings the sink down to the directory that is being listed, and sets s.dir.
func (s *scanner) ensureOpen(fd int) error {
	if s.dir != nil {
		return nil
	}
	for ; s.sinkDepth < len(s.path)-1; s.sinkDepth++ {
		if err := s.to.Down(s.path[s.sinkDepth+1].name); err != nil {
			return err
		}
	}
	to, err := s.to.OpenDir()
	if err != nil {
		return err
	}
	if fd, err = duplicate(fd); err != nil {
		_ = to.Close(nil)
		return err
	}
	s.dir = &openDir{at: s.current(), fd: fd, to: to}
	s.dir.references.Store(1)
	return nil
}

func (s *scanner) sendBatch(fd int) error {
	if len(s.pending) == 0 {
		return nil
	}
	if err := s.ensureOpen(fd); err != nil {
		return err
	}
	s.dir.references.Add(1)
	select {
	case s.batches <- batch{s.dir, s.pending}:
		s.pending = nil
		return nil
	case <-s.ctx.Done():
		s.dir.abandon()
		return s.ctx.Err()
	}
}
