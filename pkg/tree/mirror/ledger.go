package mirror

import (
	"hash/maphash"
	"maps"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A write moves a file's times when it starts, and its data may land this much later. Tests shorten them.
var (
	landing      = time.Second
	largeLanding = 10 * time.Second // large files take direct writes, which no lock or sync waits for
)

const (
	largeFile  = 1 << 20
	clockSlack = 100 * time.Millisecond
)

// A version stands for one state of an inode. It is even, and never unsettled.
type version uint64

const unsettled version = 0

// ledger remembers, in 16 bytes a path, which version of it the destination is sure to hold.
// Only the pass before counts: a path that it did not reach may have been removed from the destination.
type ledger struct {
	seed maphash.Seed

	mu       sync.Mutex
	versions map[pathKey]version // the lowest bit is that of the pass which wrote it
	pass     version
}

type pathKey uint64

func newLedger() *ledger {
	return &ledger{seed: maphash.MakeSeed(), versions: map[pathKey]version{}}
}

func (l *ledger) nextPass() {
	maps.DeleteFunc(l.versions, func(_ pathKey, v version) bool { return v&1 != l.pass })
	l.pass ^= 1
}

func (l *ledger) key(parent pathKey, name string) pathKey {
	return pathKey(maphash.Comparable(l.seed, [2]uint64{uint64(parent), maphash.String(l.seed, name)}))
}

func (l *ledger) version(s *unix.Stat_t) version {
	fields := [...]int64{
		int64(s.Dev), int64(s.Ino), s.Size, int64(s.Mode), s.Ctim.Sec, s.Ctim.Nsec, s.Mtim.Sec, s.Mtim.Nsec,
	}
	return version(maphash.Comparable(l.seed, fields))&^1 | 2
}

// take gives the version that a path had, and leaves it unsettled. A changing directory may list a name twice.
func (l *ledger) take(key pathKey) (had version, again bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	had, known := l.versions[key]
	if known && had&1 == l.pass {
		return unsettled, true
	}
	l.versions[key] = l.pass
	return had &^ 1, false
}

func (l *ledger) settle(key pathKey, v version) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.versions[key] = v | l.pass
}

// watch tells from an inode's change time, read after its content, whether it has held still since a pass began.
type watch struct {
	start    time.Time
	held     bool
	stamping Stamping
}

func startWatch(fd int, mode Mode, stamping Stamping) (watch, error) {
	filesystem, err := filesystemType(fd)
	if err != nil {
		return watch{}, err
	}
	if wellKnown(filesystem) {
		stamping = StampsOnWrite
	}
	w := watch{start: time.Now(), held: !mode.expectsWriters(), stamping: stamping}
	if w.held {
		if err := w.awaitTick(); err != nil || mode == Held {
			return w, err
		}
	}
	// This makes every mapped page clean. It follows the start, so that a page which is dirtied again shows as a
	// change.
	return w, unix.Syncfs(fd)
}

// awaitTick waits until the coarse clock that files are stamped from has passed the start. From then on any change
// shows.
func (w watch) awaitTick() error {
	for {
		var coarse unix.Timespec
		if err := unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &coarse); err != nil ||
			coarse.Nano() > w.start.UnixNano() || w.clockWentBack() {
			return err
		}
		time.Sleep(time.Millisecond)
	}
}

// still says that the inode has not changed since the pass began,
// but for writes that wait for a flush to be stamped.
func (w watch) still(s *unix.Stat_t) bool {
	if w.held {
		return w.changedBefore(s, 0)
	}
	return w.changedBefore(s, landing) && (w.stamping != StampsUnknown || !isFile(s) || s.Size == 0)
}

// settled says that any later change will give the inode another version.
func (w watch) settled(s *unix.Stat_t) bool {
	return !w.held && w.still(s) && (s.Size < largeFile || w.changedBefore(s, largeLanding))
}

func (w watch) changedBefore(s *unix.Stat_t, margin time.Duration) bool {
	changed := time.Unix(s.Ctim.Unix())
	if s.Ctim.Nsec == 0 && !w.held { // the filesystem may keep whole seconds
		margin += time.Second
	}
	// A time to come was stamped before the clock was set back, or on another machine.
	return !changed.After(w.start.Add(-margin)) || time.Until(changed) > landing
}

func (w watch) clockWentBack() bool {
	now := time.Now()
	return now.Round(0).Sub(w.start.Round(0)) < now.Sub(w.start)-clockSlack
}

func isFile(s *unix.Stat_t) bool { return s.Mode&unix.S_IFMT == unix.S_IFREG }
func isDir(s *unix.Stat_t) bool  { return s.Mode&unix.S_IFMT == unix.S_IFDIR }
