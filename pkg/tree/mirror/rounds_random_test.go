package mirror_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/tree/rounds"
	"github.com/localpath-csi/localpath-csi/pkg/tree/stream"
	"github.com/localpath-csi/localpath-csi/tests/soak"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

const scribbledBytes = 256 << 10

// scribbler changes a source at random. It has few names, so that they meet, and ignores the changes that fail.
type scribbler struct {
	*rand.Rand
	root   string
	image  bool
	mapped []byte // of the file fd, from round to round, so that its pages stay dirty
	fd     int
}

func (s *scribbler) path() string {
	if s.image {
		return s.root + "/image"
	}
	return s.root + []string{"", "", "", "/d", "/d", "/e", "/d/e"}[s.IntN(7)] + "/" + string("aaabbbccde"[s.IntN(10)])
}

func (s *scribbler) withFile(use func(fd int)) {
	if fd, err := unix.Open(s.path(), unix.O_RDWR|unix.O_CREAT|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o644); err == nil {
		use(fd)
		_ = unix.Close(fd)
	}
}

func (s *scribbler) span() (offset int64, length int) {
	offset = s.Int64N(scribbledBytes) &^ []int64{0, 4095, mirror.BlockBytes - 1}[s.IntN(3)]
	return offset, min(1+s.IntN([]int{100, 9000, scribbledBytes}[s.IntN(3)]), scribbledBytes-int(offset))
}

func (s *scribbler) write(fd int) {
	offset, length := s.span()
	data := noise(s.Rand, length)
	if s.IntN(6) == 0 {
		clear(data)
	}
	_, _ = unix.Pwrite(fd, data, offset)
}

func (s *scribbler) unmap() {
	if s.mapped != nil {
		_, _, s.mapped = unix.Munmap(s.mapped), unix.Close(s.fd), nil
	}
}

func (s *scribbler) writeMapped() {
	if s.mapped == nil || s.IntN(4) == 0 {
		s.unmap()
		s.withFile(func(fd int) {
			s.fd, _ = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
			s.mapped, _ = unix.Mmap(fd, 0, scribbledBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		})
	}
	var stat unix.Stat_t
	if s.mapped != nil && unix.Fstat(s.fd, &stat) == nil && stat.Size > 0 {
		s.mapped[[]int64{0, s.Int64N(stat.Size)}[s.IntN(2)]]++
	}
}

func (s *scribbler) writeUnderOldTimes(fd int) {
	var stat unix.Stat_t
	_ = unix.Fstat(fd, &stat)
	_, _ = unix.Pwrite(fd, noise(s.Rand, 1), s.Int64N(stat.Size+1)/2)
	_ = unix.UtimesNanoAt(fd, "", []unix.Timespec{stat.Atim, stat.Mtim}, unix.AT_EMPTY_PATH)
}

func (s *scribbler) allocate(mode uint32) func() {
	return func() {
		offset, length := s.span()
		s.withFile(func(fd int) { _ = unix.Fallocate(fd, mode, offset, int64(length)) })
	}
}

func (s *scribbler) scribble(count int) {
	write, link := func() { s.withFile(s.write) }, func() { _ = os.Link(s.path(), s.path()) }
	changes := []func(){
		write, write, write, write, s.writeMapped, s.writeMapped, func() { s.withFile(s.writeUnderOldTimes) },
		s.allocate(0), s.allocate(unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE),
	}
	if !s.image {
		changes = append(changes, link, link, link,
			func() { s.withFile(func(fd int) { _ = unix.Ftruncate(fd, s.Int64N(scribbledBytes)) }) },
			func() { _ = unix.Rename(s.path(), s.path()) },
			func() { _ = unix.Renameat2(unix.AT_FDCWD, s.path(), unix.AT_FDCWD, s.path(), unix.RENAME_EXCHANGE) },
			func() { _ = os.RemoveAll(s.path()); write() }, // which may get the same inode
			func() { path := s.path(); _, _ = os.Remove(path), os.Mkdir(path, 0o750) },
			func() { path := s.path(); _, _ = os.Remove(path), os.Symlink("nowhere", path) },
			func() { _, _ = os.MkdirAll(s.root+"/d/e", 0o755), os.Mkdir(s.root+"/e", 0o755) },
			func() { _ = unix.Lsetxattr(s.path(), "user.note", noise(s.Rand, 8), 0) },
			func() { _ = unix.Lremovexattr(s.path(), "user.note") },
			func() { _ = os.Lchown(s.path(), s.IntN(3), s.IntN(3)) })
	}
	for range count {
		changes[s.IntN(len(changes))]()
	}
}

// passes makes some that count for nothing, and then one that is exact. It gives what the source held then.
func (s *scribbler) passes(l *link, r *rounds.Round) (instant []string) {
	modes := []mirror.Mode{mirror.Live, mirror.Held, mirror.Idle}
	for range s.IntN(3) {
		mode := modes[s.IntN(3)]
		var writing sync.WaitGroup
		if s.IntN(2) == 0 {
			writing.Go(func() { s.scribble(20) })
		}
		_, err := r.Pass(l.t.Context(), mode)
		writing.Wait()
		testenv.Must(l.t, err)
		s.scribble(s.IntN(4))
	}
	if s.IntN(2) == 0 {
		settle()
	}
	for mode, tries := modes[s.IntN(3)], 0; !l.pass(r, mode); tries++ {
		if tries == 5 {
			l.t.Fatal("no pass is exact")
		}
	}
	return l.inventory(l.Source)
}

func TestAStandbyHoldsItsLastCommittedRoundWhateverChanges(t *testing.T) {
	seed, histories, steps := soak.Seed(t), 4, 25
	if soak.Long() {
		histories, steps = 60, 200
	}
	for _, fstype := range []string{"ext4", "xfs"} {
		for i := range histories {
			t.Run(fmt.Sprint(fstype, "-", i), func(t *testing.T) {
				t.Parallel()
				s := &scribbler{Rand: rand.New(rand.NewPCG(uint64(seed), uint64(2*i+len(fstype)))), image: i%4 == 3}
				defer s.unmap()
				parent := testenv.NewFilesystemInMemory(t, fstype, 1<<30).Path
				l := newLink(t, parent, map[bool]int{true: scribbledBytes}[s.image])
				s.root, l.stutter = l.Source, rand.New(rand.NewPCG(s.Uint64(), 0))
				s.run(l, steps)
			})
		}
	}
}

func (s *scribbler) run(l *link, steps int) {
	var whole []string
	l.connect()
	s.scribble(20)
	for range steps {
		s.scribble(s.IntN(12))
		r := l.begin()
		instant := s.passes(l, r)
		s.scribble(s.IntN(3))
		switch s.IntN(8) {
		case 0:
			r.Abort()
		case 1: // the connection breaks before the commit
			testenv.Must(l.t, r.Flush())
			l.connect()
		default:
			l.commit(r)
			whole = instant
		}
		switch s.IntN(12) {
		case 0:
			l.memory.Contents = nil
			l.connect()
		case 1:
			l.storeMemory()
			l.connect()
		}
		if whole != nil {
			l.wantHeld(whole)
		}
	}
	l.round(mirror.Live)
	l.wantCaughtUp()
	testenv.Must(l.t, testenv.Holds(l.Base+"/journal"))
}

func TestAPausedPassKeepsALargeFileAsItWas(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for _, c := range []struct {
		fstype     string
		imageBytes int
	}{{"ext4", 0}, {"xfs", 0}, {"xfs", 64 << 20}} {
		l := newLink(t, testenv.NewFilesystemInMemory(t, c.fstype, 1<<30).Path, c.imageBytes)
		write := func(at int64) { testenv.Must(t, treetest.Overwrite(l.Source+"/image", noise(random, 1<<20), at)) }
		write(63 << 20)
		l.connect()
		l.round(mirror.Live)
		write(1 << 20)
		var shared int64
		r := l.sender.Begin(t.Context(), []rounds.Source{{
			From: l.From, Scratch: l.journal, Reserve: func(bytes int64, isShared bool) error {
				if isShared {
					shared += bytes
				}
				return nil
			},
		}})
		l.pass(r, mirror.Held)
		instant, early := l.inventory(l.Source), shared
		write(1 << 20)
		l.commit(r)
		if l.wantHeld(instant); (early > 0) != (c.fstype == "xfs") || shared != 0 {
			t.Errorf("%v: %d bytes were shared in the pause, and %d after the round", c, early, shared)
		}
		if sent := l.round(mirror.Live); sent > 1<<20+64<<10 {
			t.Errorf("%v: the next round takes %d bytes", c, sent)
		}
		l.wantCaughtUp()
	}
}

func TestALargeFileThatIsBeingWrittenIsLeftToItsReflink(t *testing.T) {
	l := newLink(t, treetest.OwnFilesystem(t, "xfs"), 0)
	testenv.Must(t, os.WriteFile(l.Source+"/large", bytes.Repeat([]byte("old "), stream.MinReflinkBytes/4), 0o644))
	l.connect()
	l.round(mirror.Live)

	r, before := l.begin(), len(l.tap.written)
	testenv.Must(t, treetest.Overwrite(l.Source+"/large", bytes.Repeat([]byte("new "), 1<<18), 1<<20))
	time.Sleep(2 * writeDelay)
	mirror.SetWriteDelay(time.Minute) // so the write counts as under way
	exact, err := r.Pass(t.Context(), mirror.Live)
	mirror.SetWriteDelay(writeDelay)
	if sent := len(l.tap.written) - before; exact || err != nil || sent > 1<<10 {
		t.Fatalf("a pass beside the writer gives %t, %v, and sends %d bytes", exact, err, sent)
	}
	if !l.pass(r, mirror.Held) {
		t.Fatal("the paused pass is not exact")
	}
	if sent := l.commit(r); sent > 3<<19 {
		t.Errorf("the round has sent %d bytes for a change of 1 MiB", sent)
	}
	l.wantCaughtUp()
}

func TestReflinksAreUsedOnlyWhileMuchIsBusy(t *testing.T) {
	l := newLink(t, treetest.OwnFilesystem(t, "xfs"), 0)
	testenv.Must(t, os.WriteFile(l.Source+"/large", make([]byte, stream.MinReflinkBytes), 0o644))
	l.connect()
	l.round(mirror.Live)
	// A pause goes by the one before it.
	for i, step := range []struct{ busy, reflinked bool }{{true, false}, {true, true}, {false, false}, {true, false}} {
		if step.busy {
			testenv.Must(t, treetest.Overwrite(l.Source+"/large", []byte{byte(i + 1)}, 0))
		} else {
			l.round(mirror.Live)
		}
		reflinked := false
		r := l.sender.Begin(t.Context(), []rounds.Source{{
			From: l.From, Scratch: l.journal, ReflinkFrom: stream.MinReflinkBytes,
			Reserve: func(_ int64, shared bool) error { reflinked = reflinked || shared; return nil },
		}})
		l.pass(r, mirror.Held)
		if l.commit(r); reflinked != step.reflinked {
			t.Errorf("in round %d the file is reflinked: %t", i, reflinked)
		}
	}
	l.wantCaughtUp()
}
