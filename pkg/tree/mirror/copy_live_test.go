package mirror_test

import (
	"errors"
	"os"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

func mapFile(t *testing.T, path string) []byte {
	testenv.Write(t, path, strings.Repeat("0", 4096))
	return mapWhole(t, path, 4096)
}

func mapWhole(t *testing.T, path string, size int) []byte {
	fd, err := unix.Open(path, unix.O_RDWR, 0)
	testenv.Must(t, err)
	defer unix.Close(fd)
	mapped, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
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
			parent = treetest.OwnFilesystem(t, fstype)
		}
		p := treetest.NewPair(t, parent)
		mapped := mapFile(t, p.Source+"/f")
		c := mirror.NewCopy(p.From, p.To, mirror.Options{})
		for i, mode := range []mirror.Mode{
			mirror.Live, mirror.Live, mirror.Held, mirror.Held, mirror.Live, mirror.Held,
		} {
			mapped[0] = byte(i)
			settle()
			// On tmpfs such a write moves no time, so a pass cannot know that none is happening.
			if exact := treetest.MustPass(t, c, mode).Exact; exact != (mode == mirror.Held || fstype != "tmpfs") {
				t.Errorf("pass %d on %s: exact is %v", i, fstype, exact)
			}
			p.WantEqual(t)
		}
	}
}

func TestAChangeDuringAPassMakesItInexact(t *testing.T) {
	parent := treetest.OwnFilesystem(t, "ext4")
	for _, mode := range []mirror.Mode{mirror.Live, mirror.Held} {
		p := treetest.NewPair(t, parent)
		mapped := mapFile(t, p.Source+"/f")
		testenv.Must(t, p.From.Dir.SyncFilesystem())
		settle()
		c := mirror.NewCopy(p.From, p.To, mirror.Options{Progress: func(int64) { mapped[0] = 'x' }})
		if treetest.MustPass(t, c, mode).Exact {
			t.Errorf("mode %d: a file was written after it was read, and the pass is exact", mode)
		}
		treetest.MustPass(t, c, mirror.Held)
		p.WantEqual(t)
	}
}

func TestAnIdlePassSeesWritesToAPageThatWasDirty(t *testing.T) {
	p := treetest.NewPair(t, treetest.OwnFilesystem(t, "ext4"))
	mapped := mapFile(t, p.Source+"/f")
	mapped[0] = 'w'
	if treetest.MustPass(t, mirror.NewCopy(p.From, p.To, mirror.Options{Progress: func(int64) { mapped[0] = 'x' }}),
		mirror.Idle).Exact {
		t.Error("a file was written after it was read, and the pass is exact")
	}
}

func TestSwappingNamesCannotLeadACopyOutside(t *testing.T) {
	eachWay(t, func(t *testing.T, p *treetest.Pair, start func(mirror.Options) treetest.Passer) {
		s := p.Source
		testenv.Write(t, s+"/dir/secret", "its own")
		testenv.Write(t, s+"/file", "its own")
		testenv.Must(t, errors.Join(os.Symlink(p.Base+"/decoy", s+"/dir-link"),
			os.Symlink(p.Base+"/decoy/secret", s+"/file-link"), unix.Mkfifo(s+"/fifo", 0o600)))
		decoy := strings.Join(treetest.Inventory(t, p.Base+"/decoy"), "")
		ended := make(chan struct{})
		var pod sync.WaitGroup
		pod.Go(func() {
			for {
				for _, names := range [][2]string{
					{"dir", "dir-link"}, {"file", "file-link"}, {"file", "fifo"}, {"fifo", "dir"},
				} {
					_ = unix.Renameat2(p.From.Dir.Fd(), names[0], p.From.Dir.Fd(), names[1], unix.RENAME_EXCHANGE)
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
		c := start(mirror.Options{})
		for range 100 {
			treetest.MustPass(t, c, mirror.Held)
			if copied := strings.Join(treetest.Inventory(t, p.Destination), "\n"); strings.Contains(copied,
				" 8 bytes") {
				t.Fatalf("the decoy's file was copied:\n%s", copied)
			}
		}
		stop()
		treetest.MustPass(t, c, mirror.Held)
		if p.WantEqual(t); strings.Join(treetest.Inventory(t, p.Base+"/decoy"), "") != decoy {
			t.Error("the decoy changed")
		}
	})
}

func TestAMountInsideIsRefusedByName(t *testing.T) {
	p := treetest.NewPair(t, treetest.OwnFilesystem(t, "ext4"))
	testenv.Must(t, errors.Join(os.Mkdir(p.Source+"/point", 0o755),
		unix.Mount(p.Base+"/decoy", p.Source+"/point", "", unix.MS_BIND, "")))
	if _, err := mirror.NewCopy(p.From, p.To, mirror.Options{}).Pass(t.Context(), mirror.Held); err == nil ||
		!strings.Contains(err.Error(), `mounted on "point"`) {
		t.Errorf("the error is %v", err)
	}
}

// exchanging calls exchange when a pass goes into a directory.
type exchanging struct {
	*mirror.Target
	exchange func()
}

func (e exchanging) Down(name string) error {
	e.exchange()
	return e.Target.Down(name)
}

// XFS moves the times of neither inode when it exchanges two names of one directory.
func TestNamesThatAreExchangedAfterTheirListingMakeAPassInexact(t *testing.T) {
	parent := treetest.OwnFilesystem(t, "xfs")
	for _, below := range []string{"", "/f"} {
		p := treetest.NewPair(t, parent)
		for _, name := range []string{"a", "b"} {
			testenv.Write(t, p.Source+"/"+name+below, name)
		}
		testenv.Must(t, os.Mkdir(p.Source+"/directory", 0o755))
		settle()
		var failed error
		exchanged := make(chan struct{})
		exchange := sync.OnceFunc(func() {
			failed = unix.Renameat2(p.From.Dir.Fd(), "a", p.From.Dir.Fd(), "b", unix.RENAME_EXCHANGE)
			close(exchanged)
		})
		c := mirror.NewCopyTo(p.From, exchanging{mirror.NewTarget(p.To, mirror.Options{}), exchange}, 1,
			mirror.Options{Progress: func(int64) { <-exchanged }})
		exact := treetest.MustPass(t, c, mirror.Live).Exact
		if testenv.Must(t, failed); exact {
			t.Errorf("the pass is exact, and made %q", treetest.Inventory(t, p.Destination))
		}
		treetest.MustPass(t, c, mirror.Held)
		p.WantEqual(t)
	}
}

func TestARelabelDuringACopyCostsOnePassAndDoesNotTravel(t *testing.T) {
	p := treetest.LabelledPair(t)
	settle()
	var failed error
	relabel := sync.OnceFunc(func() { _, failed = tree.Relabel(t.Context(), p.From.Dir, treetest.SomeLabel) })
	c := mirror.NewCopy(p.From, p.To, mirror.Options{Progress: func(int64) { relabel() }})
	during := treetest.MustPass(t, c, mirror.Live).Exact
	settle()
	if after := treetest.MustPass(t, c, mirror.Live).Exact; during || !after || failed != nil {
		t.Errorf("exact is %v during the relabel and %v after it: %v", during, after, failed)
	}
	testenv.WantFile(t, p.Destination+"/directory/file", "data")
	if treetest.HasSomeLabel(p.Destination) || treetest.HasSomeLabel(p.Destination+"/directory/file") {
		t.Error("the copy has the source's label")
	}
}
