package mirror

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

// Target is the Sink on this machine. Whatever it is told, it follows no link and stays below its root.
type Target struct {
	to        tree.Place
	onReserve func(bytes int64, shared bool) error
	reflinks  bool
	owners    tree.Destination
	// ReadBack has each write checked against what the file then holds.
	ReadBack bool

	ctx    context.Context
	root   int
	stack  tree.Stack // nil between passes
	buffer []byte
	seed   maphash.Seed
	stale  map[uint64]struct{} // hashes of the current directory's names that were not kept

	// sources maps the inode of each large file with several names to the source's, so that any name may patch it.
	sources sync.Map

	files       atomic.Int64
	writingBack errgroup.Group
}

// NewTarget prepares a destination. Of the options it uses Reserve and Reflink.
func NewTarget(to tree.Place, options Options) *Target {
	t := &Target{to: to, onReserve: options.Reserve, seed: maphash.MakeSeed(), buffer: make([]byte, 32<<10)}
	if t.onReserve == nil {
		t.onReserve = func(int64, bool) error { return nil }
	}
	t.reflinks = options.Reflink && to.Name == "" && to.Dir.CanClone()
	t.owners = tree.NewDestination(to)
	t.writingBack.SetLimit(1)
	return t
}

func (t *Target) reserve(bytes int64) error {
	if bytes == 0 {
		return nil
	}
	return t.onReserve(bytes, false)
}

func (t *Target) Begin(ctx context.Context, _ Mode) (err error) {
	if t.root, err = tree.OpenDir(t.to.Dir.Fd(), "."); err != nil {
		return err
	}
	t.ctx = ctx
	return t.stack.Push(t.root)
}

// writeBackNowAndThen counts a file. It gives the disk its work during a copy of many, instead of all at the end.
func (t *Target) writeBackNowAndThen() {
	const filesPerSync = 16 << 10
	if t.files.Add(1)%filesPerSync == 0 {
		t.writingBack.TryGo(t.to.Dir.SyncFilesystem)
	}
}

func (t *Target) End() error {
	if t.stack != nil {
		t.stack.Close()
		_ = unix.Close(t.root)
	}
	t.stack, t.stale = nil, nil
	return t.writingBack.Wait()
}

func (t *Target) Down(name string) error {
	fd, err := tree.OpenDir(t.stack.Fd(), name)
	if tree.IsChanged(err) { // the source's directory was made while its parent was listed
		if err = t.makeDir(name, 0, 0); err == nil {
			fd, err = tree.OpenDir(t.stack.Fd(), name)
		}
	}
	if err != nil {
		return err
	}
	return t.stack.Push(fd)
}

func (t *Target) Up() error {
	if len(t.stack) == 1 {
		return errors.New("there is nothing above the root")
	}
	return t.stack.Pop()
}

func (t *Target) eachName(each func(name string) error) error {
	if _, err := unix.Seek(t.stack.Fd(), 0, io.SeekStart); err != nil {
		return err
	}
	return tree.ReadNames(t.stack.Fd(), t.buffer, each)
}

func (t *Target) List() error {
	t.stale = map[uint64]struct{}{}
	return t.eachName(func(name string) error {
		t.stale[maphash.String(t.seed, name)] = struct{}{}
		return t.ctx.Err()
	})
}

func (t *Target) Keep(name string, isDir bool) error {
	if isDir {
		return t.KeepDir(name, 0, 0)
	}
	delete(t.stale, maphash.String(t.seed, name))
	return nil
}

// KeepDir is Keep for a directory whose owner is known. Where root is squashed it cannot get that later.
func (t *Target) KeepDir(name string, uid, gid uint32) error {
	delete(t.stale, maphash.String(t.seed, name))
	return t.makeDir(name, uid, gid)
}

func (t *Target) Prune() error {
	if len(t.stale) == 0 {
		return nil
	}
	return t.eachName(func(name string) error {
		if _, stale := t.stale[maphash.String(t.seed, name)]; stale {
			return t.remove(t.stack.Fd(), name)
		}
		return nil
	})
}

// Empty removes all that a tree holds. It is a pass by itself.
func (t *Target) Empty(ctx context.Context) error {
	err := t.Begin(ctx, Held)
	if err == nil {
		err = cmp.Or(t.List(), t.Prune())
	}
	return cmp.Or(err, t.End())
}

func (t *Target) makeDir(name string, uid, gid uint32) error {
	dirfd := t.stack.Fd()
	var stat unix.Stat_t
	if tree.Lstat(dirfd, name, &stat) == nil && tree.IsDir(&stat) {
		return nil
	}
	return t.replace(dirfd, name, dirBytes, func() error {
		return t.owners.Create(dirfd, uid, gid, func() error { return unix.Mkdirat(dirfd, name, 0o700) })
	})
}

// replace makes an entry, in place of whatever has its name.
func (t *Target) replace(dirfd int, name string, bytes int64, create func() error) error {
	if err := t.reserve(bytes); err != nil {
		return err
	}
	err := create()
	if errors.Is(err, unix.EEXIST) {
		if err = t.remove(dirfd, name); err == nil {
			err = create()
		}
	}
	return err
}

// remove removes an entry and all below it, and gives back their space.
func (t *Target) remove(dirfd int, name string) error {
	return tree.Walk(dirfd, name, tree.Visitor{Entry: t.removeEntry, Left: t.removeDir})
}

func (t *Target) removeEntry(dirfd int, name string) (descend bool, err error) {
	var stat unix.Stat_t
	err = errors.Join(t.ctx.Err(), tree.Lstat(dirfd, name, &stat))
	if err != nil || tree.IsDir(&stat) {
		return true, err
	}
	if err := tree.Unlink(dirfd, name, 0); err != nil {
		return false, err
	}
	if stat.Nlink == 1 && tree.IsFile(&stat) {
		if err := t.onReserve(-dataBytes(&stat), t.reflinks); err != nil {
			return false, err
		}
	}
	return false, t.reserve(-nameBytes)
}

func (t *Target) removeDir(dirfd int, name string, cause error) error {
	if cause != nil {
		return cause
	}
	if err := tree.Unlink(dirfd, name, unix.AT_REMOVEDIR); err != nil {
		return err
	}
	return t.reserve(-dirBytes)
}

func (t *Target) OpenDir() (SinkDir, error) { return t.OpenTargetDir() }

// OpenTargetDir is OpenDir for a caller that fills files itself.
func (t *Target) OpenTargetDir() (*TargetDir, error) {
	fd, err := duplicate(t.stack.Fd())
	return &TargetDir{t, fd}, err
}

// setAttrs gives an inode all its attributes, and takes away the xattrs that it inherited or had.
func (t *Target) setAttrs(in tree.Inode, a *Attrs) error {
	if t.owners.Squashed {
		return t.owners.SetAsOwner(in, tree.Attrs{
			UID: a.UID, GID: a.GID, Mode: a.Mode, Xattrs: a.Xattrs, Atime: a.Atime, Mtime: a.Mtime,
		})
	}
	old, err := in.Xattrs()
	if err != nil {
		return err
	}
	if err := t.reserve(xattrBytes(a.Xattrs) - xattrBytes(old)); err != nil {
		return err
	}
	if err := in.RemoveXattrs(old); err != nil {
		return err
	}
	var found unix.Stat_t // looking costs less than a change that is not needed
	if err := unix.Fstat(in.Fd, &found); err != nil {
		return err
	}
	// The owner goes first, since changing it clears setuid bits and capabilities.
	if found.Uid != a.UID || found.Gid != a.GID {
		if err := unix.Fchownat(in.Fd, "", int(a.UID), int(a.GID), unix.AT_EMPTY_PATH); err != nil {
			return fmt.Errorf("set its owner: %w", err)
		}
	}
	for _, x := range a.Xattrs {
		if err := unix.Setxattr(linux.ProcPath(in.Fd), x.Name, []byte(x.Value), 0); err != nil {
			return fmt.Errorf("the destination's filesystem does not take its attribute %q, of %d bytes: %w",
				x.Name, len(x.Value), err)
		}
	}
	mayHaveChanged := a.Mode&(unix.S_ISUID|unix.S_ISGID) != 0 || len(a.Xattrs) > 0 // by the owner, or by an ACL
	switch {
	case found.Mode == a.Mode && !mayHaveChanged:
	case !in.PathOnly:
		err = unix.Fchmod(in.Fd, a.Mode&^unix.S_IFMT)
	case a.Mode&unix.S_IFMT != unix.S_IFLNK:
		err = unix.Chmod(linux.ProcPath(in.Fd), a.Mode&^unix.S_IFMT)
	}
	if err != nil {
		return fmt.Errorf("set its mode: %w", err)
	}
	return unix.UtimesNanoAt(in.Fd, "", []unix.Timespec{a.Atime, a.Mtime}, unix.AT_EMPTY_PATH)
}

func xattrBytes(all []tree.Xattr) (bytes int64) {
	for _, x := range all {
		bytes += int64(len(x.Name) + len(x.Value))
	}
	return bytes
}
