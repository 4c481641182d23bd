package engine

import (
	"encoding/binary"
	"os"
	"sync"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// count writes rising numbers through shared mappings, to file a and then to file b. At any instant a is b or b+1.
func count(t *testing.T, dir string) (stop func()) {
	var maps [][]byte
	for _, name := range []string{"/a", "/b"} {
		testenv.Write(t, dir+name, string(make([]byte, 4096)))
		file, err := os.OpenFile(dir+name, os.O_RDWR, 0)
		testenv.Must(t, err)
		mapped, err := unix.Mmap(int(file.Fd()), 0, 4096, unix.PROT_WRITE|unix.PROT_READ, unix.MAP_SHARED)
		testenv.Must(t, err)
		testenv.Must(t, file.Close())
		maps = append(maps, mapped)
	}
	writer := startCounter(maps)
	return sync.OnceFunc(func() {
		writer()
		for _, mapped := range maps {
			testenv.Must(t, unix.Munmap(mapped))
		}
	})
}

func startCounter(maps [][]byte) (stop func()) {
	ended := make(chan struct{})
	var writer sync.WaitGroup
	writer.Go(func() {
		for i := uint64(1); ; i++ {
			for _, mapped := range maps {
				// Through the kernel: a goroutine that faults on a frozen filesystem would stall the collector, and so the thaw.
				_, _ = unix.ProcessVMWritev(os.Getpid(), []unix.Iovec{{Base: &binary.LittleEndian.AppendUint64(nil, i)[0], Len: 8}},
					[]unix.RemoteIovec{{Base: uintptr(unsafe.Pointer(&mapped[0])), Len: 8}}, 0)
			}
			select {
			case <-ended:
				return
			case <-time.After(50 * time.Microsecond):
			}
		}
	})
	return func() { close(ended); writer.Wait() }
}

func wantOneInstant(t *testing.T, dir string) {
	t.Helper()
	number := func(name string) uint64 {
		content, err := os.ReadFile(dir + name)
		testenv.Must(t, err)
		return binary.LittleEndian.Uint64(content)
	}
	if a, b := number("/a"), number("/b"); a == 0 || a-b > 1 {
		t.Errorf("the copy is torn or empty: a is %d and b is %d", a, b)
	}
}

func TestAFrozenImageGivesOneInstantOfAMappedWriter(t *testing.T) {
	for _, fstype := range []string{"ext4", "xfs"} {
		n := startNode(t, testenv.NewFilesystem(t, fstype, 512*mebibyte).Path+"/disk")
		v, err := n.tryCreate("v", 16*mebibyte, "sizeLimit", "hard", "maxPause", "1m")
		testenv.Must(t, err)
		stop := count(t, n.mount(v, "pod"))
		defer stop()
		time.Sleep(10 * time.Millisecond)
		restored, err := n.tryCopy("restored", n.snapshotOf(v, "s"), 0)
		stop()
		testenv.Must(t, err)
		wantOneInstant(t, restored.HostPath())
	}
}

func TestAWriterThatCannotBeHeldNeverGivesATornCopy(t *testing.T) {
	n := startNode(t)
	v := n.create("v")
	stop := count(t, n.mount(v, "no-pod"))
	defer stop()
	time.Sleep(10 * time.Millisecond)
	for advice, limit := range map[string]time.Duration{"maxPause is 0": 0, "cannot be paused": time.Minute} {
		// On a busy machine the writer may stall for a whole pass, and that is an instant too.
		if made, err := n.CreateSnapshot(t.Context(), advice, v.ID, volume.SnapshotClass{MaxPause: &limit}); err == nil {
			wantOneInstant(t, made.HostPath())
			testenv.Must(t, n.DeleteSnapshot(made.ID))
		} else {
			wantError(t, err, volume.ErrRefused, "keeps changing", advice)
		}
		n.wantOnly("v")
	}
	stop()
	wantOneInstant(t, n.snapshotOf(v, "quiet").HostPath())
}
