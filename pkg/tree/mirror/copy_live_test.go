package mirror

import (
	"errors"
	"os"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func mapFile(t *testing.T, path string) []byte {
	testenv.Write(t, path, strings.Repeat("0", 4096))
	fd, err := unix.Open(path, unix.O_RDWR, 0)
	testenv.Must(t, err)
	defer unix.Close(fd)
	mapped, err := unix.Mmap(fd, 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	testenv.Must(t, err)
	t.Cleanup(func() { _ = unix.Munmap(mapped) })
	return mapped
}

func TestWritesThroughAMappingAreNeverMissed(t *testing.T) {
	for _, fstype := range []string{"ext4", "xfs", "tmpfs"} {
		parent := testenv.TempDir(t)
		if testenv.NeedRoot(t); fstype == "tmpfs" {
			testenv.Must(t, unix.Mount("tmpfs", parent, "tmpfs", 0, ""))
		} else {
			parent = ownFilesystem(t, fstype)
		}
		p := newPair(t, parent)
		mapped := mapFile(t, p.source+"/f")
		c := NewCopy(p.from, p.to, Options{})
		for i, mode := range []Mode{Live, Live, Held, Held, Live, Held} {
			mapped[0] = byte(i)
			settle()
			// On tmpfs such a write moves no time, so a pass cannot know that none is happening.
			if exact := mustPass(t, c, mode).Exact; exact != (mode == Held || fstype != "tmpfs") {
				t.Errorf("pass %d on %s: exact is %v", i, fstype, exact)
			}
			p.wantEqual(t)
		}
	}
}

func TestAChangeDuringAPassMakesItInexact(t *testing.T) {
	parent := ownFilesystem(t, "ext4")
	for _, mode := range []Mode{Live, Held} {
		p := newPair(t, parent)
		mapped := mapFile(t, p.source+"/f")
		testenv.Must(t, p.from.Dir.SyncFilesystem())
		settle()
		c := NewCopy(p.from, p.to, Options{Progress: func(int64) { mapped[0] = 'x' }})
		if mustPass(t, c, mode).Exact {
			t.Errorf("mode %d: a file was written after it was read, and the pass is exact", mode)
		}
		mustPass(t, c, Held)
		p.wantEqual(t)
	}
}

func TestAnIdlePassSeesWritesToAPageThatWasDirty(t *testing.T) {
	p := newPair(t, ownFilesystem(t, "ext4"))
	mapped := mapFile(t, p.source+"/f")
	mapped[0] = 'w'
	if mustPass(t, NewCopy(p.from, p.to, Options{Progress: func(int64) { mapped[0] = 'x' }}), Idle).Exact {
		t.Error("a file was written after it was read, and the pass is exact")
	}
}

func TestSwappingNamesCannotLeadACopyOutside(t *testing.T) {
	eachWay(t, func(t *testing.T, p *pair, start func(Options) passer) {
		s := p.source
		testenv.Write(t, s+"/dir/secret", "its own")
		testenv.Write(t, s+"/file", "its own")
		testenv.Must(t, errors.Join(os.Symlink(p.base+"/decoy", s+"/dir-link"),
			os.Symlink(p.base+"/decoy/secret", s+"/file-link"), unix.Mkfifo(s+"/fifo", 0o600)))
		decoy := strings.Join(inventory(t, p.base+"/decoy"), "")
		ended := make(chan struct{})
		var pod sync.WaitGroup
		pod.Go(func() {
			for {
				for _, names := range [][2]string{
					{"dir", "dir-link"}, {"file", "file-link"}, {"file", "fifo"}, {"fifo", "dir"},
				} {
					_ = unix.Renameat2(p.from.Dir.Fd(), names[0], p.from.Dir.Fd(), names[1], unix.RENAME_EXCHANGE)
				}
				select {
				case <-ended:
					return
				default:
				}
			}
		})
		stop := sync.OnceFunc(func() { close(ended); pod.Wait() })
		defer stop()
		c := start(Options{})
		for range 100 {
			mustPass(t, c, Held)
			if copied := strings.Join(inventory(t, p.destination), "\n"); strings.Contains(copied, " 8 bytes") {
				t.Fatalf("the decoy's file was copied:\n%s", copied)
			}
		}
		stop()
		mustPass(t, c, Held)
		if p.wantEqual(t); strings.Join(inventory(t, p.base+"/decoy"), "") != decoy {
			t.Error("the decoy changed")
		}
	})
}

func TestAMountInsideIsRefusedByName(t *testing.T) {
	p := newPair(t, ownFilesystem(t, "ext4"))
	testenv.Must(t, errors.Join(os.Mkdir(p.source+"/point", 0o755),
		unix.Mount(p.base+"/decoy", p.source+"/point", "", unix.MS_BIND, "")))
	if _, err := NewCopy(p.from, p.to, Options{}).Pass(t.Context(), Held); err == nil ||
		!strings.Contains(err.Error(), `mounted on "point"`) {
		t.Errorf("the error is %v", err)
	}
}

// exchanging calls exchange when a pass goes into a directory.
type exchanging struct {
	*target
	exchange func()
}

func (e exchanging) down(name string) error {
	e.exchange()
	return e.target.down(name)
}

// XFS moves the times of neither inode when it exchanges two names of one directory.
func TestNamesThatAreExchangedAfterTheirListingMakeAPassInexact(t *testing.T) {
	parent := ownFilesystem(t, "xfs")
	for _, below := range []string{"", "/f"} {
		p := newPair(t, parent)
		for _, name := range []string{"a", "b"} {
			testenv.Write(t, p.source+"/"+name+below, name)
		}
		testenv.Must(t, os.Mkdir(p.source+"/directory", 0o755))
		settle()
		var failed error
		exchanged := make(chan struct{})
		exchange := sync.OnceFunc(func() {
			failed = unix.Renameat2(p.from.Dir.Fd(), "a", p.from.Dir.Fd(), "b", unix.RENAME_EXCHANGE)
			close(exchanged)
		})
		c := newCopy(p.from, exchanging{newTarget(p.to, Options{}), exchange}, 1,
			Options{Progress: func(int64) { <-exchanged }})
		exact := mustPass(t, c, Live).Exact
		if testenv.Must(t, failed); exact {
			t.Errorf("the pass is exact, and made %q", inventory(t, p.destination))
		}
		mustPass(t, c, Held)
		p.wantEqual(t)
	}
}
