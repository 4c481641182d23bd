package mirror

import (
	"context"
	"errors"
	"hash/maphash"
	"io"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

// target is the sink on this machine. Whatever it is told, it follows no link and stays below its root.
type target struct {
	to       Place
	onGrowth func(bytes int64, shared bool) error
	reflinks bool
	// readBack has each write checked against what the file then holds.
	readBack bool

	ctx    context.Context
	stack  []frame
	buffer []byte
	seed   maphash.Seed
	stale  map[uint64]struct{} // hashes of the present directory's names that were not kept

	// sources has the source's inode for each large file with several names, which may then be patched through any of
	// them.
	sources sync.Map
}

func newTarget(to Place, options Options) *target {
	t := &target{to: to, onGrowth: options.Reserve, seed: maphash.MakeSeed(), buffer: make([]byte, 32<<10)}
	if t.onGrowth == nil {
		t.onGrowth = func(int64, bool) error { return nil }
	}
	t.reflinks = options.Reflink && to.Name == "" && to.Dir.CanClone()
	return t
}

func (t *target) reserve(bytes int64) error {
	if bytes == 0 {
		return nil
	}
	return t.onGrowth(bytes, false)
}

func (t *target) begin(ctx context.Context, _ Mode) error {
	fd, err := openDir(t.to.Dir.Fd(), ".", unix.RESOLVE_BENEATH)
	if err == nil {
		t.ctx, t.stack = ctx, []frame{{fd: fd}}
	}
	return err
}

func (t *target) end() error {
	for _, dir := range t.stack {
		if dir.fd >= 0 {
			_ = unix.Close(dir.fd)
		}
	}
	t.stack, t.stale = nil, nil
	return nil
}

func (t *target) top() *frame { return &t.stack[len(t.stack)-1] }

func (t *target) down(name string) error {
	parent := t.top()
	fd, err := openDir(parent.fd, name, unix.RESOLVE_BENEATH)
	if unlessChanged(err) == nil && err != nil { // it came into being while its parent was listed
		if err = t.makeDir(parent.fd, name); err == nil {
			fd, err = openDir(parent.fd, name, unix.RESOLVE_BENEATH)
		}
	}
	if err != nil {
		return err
	}
	if len(t.stack) > maxOpenDepth {
		err = parent.suspend()
	}
	t.stack = append(t.stack, frame{fd: fd})
	return err
}

func (t *target) up() error {
	if len(t.stack) == 1 {
		return errors.New("there is nothing above the root")
	}
	child := t.top().fd
	defer unix.Close(child)
	t.stack = t.stack[:len(t.stack)-1]
	return t.top().resume(child)
}

func (t *target) eachName(each func(name string) error) error {
	if _, err := unix.Seek(t.top().fd, 0, io.SeekStart); err != nil {
		return err
	}
	return readNames(t.top().fd, t.buffer, each)
}

func (t *target) list() error {
	t.stale = map[uint64]struct{}{}
	return t.eachName(func(name string) error {
		t.stale[maphash.String(t.seed, name)] = struct{}{}
		return t.ctx.Err()
	})
}

func (t *target) keep(name string, isDir bool) error {
	delete(t.stale, maphash.String(t.seed, name))
	if isDir {
		return t.makeDir(t.top().fd, name)
	}
	return nil
}

func (t *target) prune() error {
	if len(t.stale) == 0 {
		return nil
	}
	return t.eachName(func(name string) error {
		if _, stale := t.stale[maphash.String(t.seed, name)]; stale {
			return t.remove(t.top().fd, name)
		}
		return nil
	})
}

func (t *target) makeDir(dirfd int, name string) error {
	var stat unix.Stat_t
	if unix.Fstatat(dirfd, name, &stat, unix.AT_SYMLINK_NOFOLLOW) == nil && isDir(&stat) {
		return nil
	}
	return t.replace(dirfd, name, dirBytes, func() error { return unix.Mkdirat(dirfd, name, 0o700) })
}

// replace makes an entry, in place of whatever has its name.
func (t *target) replace(dirfd int, name string, bytes int64, create func() error) error {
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

func (t *target) remove(dirfd int, name string) error { return walkTree(dirfd, name, refunder{t}) }

// refunder removes what a target made, and gives back its room.
type refunder struct{ *target }

func (r refunder) entry(dirfd int, name string) (bool, error) {
	var stat unix.Stat_t
	if err := errors.Join(r.ctx.Err(), unix.Fstatat(dirfd, name, &stat, unix.AT_SYMLINK_NOFOLLOW)); err != nil ||
		isDir(&stat) {
		return true, err
	}
	if err := unix.Unlinkat(dirfd, name, 0); err != nil {
		return false, err
	}
	if stat.Nlink == 1 && isFile(&stat) {
		if err := r.onGrowth(-dataBytes(&stat), r.reflinks); err != nil {
			return false, err
		}
	}
	return false, r.reserve(-nameBytes)
}

func (r refunder) left(dirfd int, name string, cause error) error {
	if cause != nil {
		return cause
	}
	if err := unix.Unlinkat(dirfd, name, unix.AT_REMOVEDIR); err != nil {
		return err
	}
	return r.reserve(-dirBytes)
}

func (t *target) hold() (sinkDir, error) { return t.holdDir() }

func (t *target) holdDir() (*targetDir, error) {
	fd, err := duplicate(t.top().fd)
	return &targetDir{t, fd}, err
}

// mayPatch is false for a file whose other names may stand for another file of the source.
func (t *target) mayPatch(s *unix.Stat_t, source linux.FileID) bool {
	if s.Nlink == 1 {
		return true
	}
	known, _ := t.sources.Load(s.Ino)
	return known == source
}
