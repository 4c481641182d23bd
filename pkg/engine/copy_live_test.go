package engine

import (
	"encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const counterVariable = "LOCALPATH_TEST_COUNT_IN"

// count starts a process that writes rising numbers through shared mappings, to file a and then to file b. At any
// instant a is b or b+1. A fault on a frozen filesystem stalls the whole process, so the engine that thaws it must be
// in another.
func count(t *testing.T, dir string) (stop func()) { return countWith(t, dir, nil) }

func countWith(t *testing.T, dir string, attributes *unix.SysProcAttr) (stop func()) {
	for _, name := range []string{"/a", "/b"} {
		testenv.Write(t, dir+name, string(make([]byte, 4096)))
	}
	writer := exec.Command("/proc/self/exe")
	writer.Env, writer.Stderr = append(os.Environ(), counterVariable+"="+dir), os.Stderr
	writer.SysProcAttr = attributes
	started, err := writer.StdoutPipe()
	testenv.Must(t, err)
	testenv.Must(t, writer.Start())
	stop = sync.OnceFunc(func() { _, _ = writer.Process.Kill(), writer.Wait() })
	t.Cleanup(stop)
	_, err = started.Read([]byte{0})
	testenv.Must(t, err)
	return stop
}

func countForever(dir string) {
	var numbers []*uint64
	for _, name := range []string{"/a", "/b"} {
		fd, _ := unix.Open(dir+name, unix.O_RDWR, 0)
		mapped, err := unix.Mmap(fd, 0, 4096, unix.PROT_WRITE|unix.PROT_READ, unix.MAP_SHARED)
		if err != nil {
			panic(err)
		}
		numbers = append(numbers, (*uint64)(unsafe.Pointer(&mapped[0])))
	}
	for i, parent := uint64(1), os.Getppid(); os.Getppid() == parent; i++ {
		for _, number := range numbers {
			atomic.StoreUint64(number, i)
			time.Sleep(50 * time.Microsecond)
		}
		if i == 1 {
			_, _ = os.Stdout.WriteString("counting")
		}
	}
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
	for advice, limit := range map[string]time.Duration{"maxPause is 0": 0, "cannot be paused": time.Minute} {
		// On a busy machine the writer may stall for a whole pass, and that is an instant too.
		if made, err := n.CreateSnapshot(t.Context(), advice,
			v.ID, volume.SnapshotClass{MaxPause: &limit}); err == nil {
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

func TestAMappedWriterOfAVolumeWithNoMountNeverGivesATornCopy(t *testing.T) {
	from, to, _ := startNeighbours(t)
	v := from.create("v")
	for i := range 300 { // so that time passes between the reading of a and of b
		testenv.Write(t, fmt.Sprint(v.HostPath(), "/", i), "filler")
	}
	defer count(t, v.HostPath())()
	for _, n := range []*node{from, to} {
		if made, err := n.tryCopy("clone", v, 0); err == nil {
			wantOneInstant(t, made.HostPath())
		} else if !strings.Contains(err.Error(), "not one of its pods") {
			t.Error(err)
		}
	}
}
