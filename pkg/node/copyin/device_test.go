package copyin

import (
	"bytes"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// loopDevice is a folder whose entry "data" leads to a device, and whose "image" is that device's file.
type loopDevice string

func newDevice(t *testing.T, sector int, content []byte, size int64) loopDevice {
	testenv.NeedRoot(t)
	dir := testenv.TempDir(t)
	testenv.Write(t, dir+"/image", string(content))
	testenv.Must(t, os.Truncate(dir+"/image", size))
	node := strings.TrimSpace(testenv.Run(t, "losetup", "--find", "--show", "--sector-size", strconv.Itoa(sector),
		dir+"/image"))
	t.Cleanup(func() { testenv.Run(t, "losetup", "--detach", node) })
	testenv.Must(t, os.Symlink(node, dir+"/data"))
	return loopDevice(dir)
}

func (d loopDevice) content(t *testing.T) []byte {
	content, err := os.ReadFile(string(d) + "/image")
	testenv.Must(t, err)
	return content
}

func (d loopDevice) copyTo(t *testing.T, to loopDevice, order nodeapi.CopyOrder) error {
	c, err := Open(string(d), string(to), []string{"data"})
	testenv.Must(t, err)
	defer c.Close()
	err = c.Pass(t.Context(), order)
	if report := c.report(); err == nil && order.Pass == nodeapi.LastPass && report.Read != report.Total {
		t.Errorf("the progress ends at %+v", report)
	}
	return err
}

func noise(size int) []byte {
	content := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size >> 9)}).Read(content)
	return content
}

func TestADeviceIsCopiedAndGoesBack(t *testing.T) {
	for _, sector := range []int{512, 4096} {
		size := 20<<20 + 3*sector
		want := noise(size)
		clear(want[2<<20 : 19<<20])
		old, ours := newDevice(t, sector, want, int64(size)), newDevice(t, 512, nil, 21<<20)
		testenv.Must(t, old.copyTo(t, ours, last))
		var stat unix.Stat_t
		testenv.Must(t, unix.Stat(string(ours)+"/image", &stat))
		if !bytes.Equal(ours.content(t), append(want, make([]byte, 21<<20-size)...)) || stat.Blocks*512 > 8<<20 {
			t.Fatalf("the copy differs, or takes too much: %d bytes", stat.Blocks*512)
		}

		// The app's writes may be only in the page cache, for as long as anything has the device open.
		app, err := os.OpenFile(string(ours)+"/data", os.O_WRONLY, 0)
		testenv.Must(t, err)
		copy(want[size-5:], "later")
		clear(want[:1<<20])
		_, err = app.Write(want[:size])
		testenv.Must(t, err)
		testenv.Must(t, ours.copyTo(t, old, nodeapi.CopyOrder{Pass: nodeapi.LastPass, Undo: true}))
		if !bytes.Equal(old.content(t), want[:size]) {
			t.Error("the old device lacks the app's writes")
		}
		testenv.Must(t, app.Close())
	}
}

func TestADeviceIsRefusedBeforeAnyWrite(t *testing.T) {
	refused := func(from, to loopDevice, undo bool, phrase string) {
		t.Helper()
		before := to.content(t)
		err := from.copyTo(t, to, nodeapi.CopyOrder{Pass: nodeapi.LastPass, Undo: undo})
		if err == nil || !strings.Contains(err.Error(), phrase) || !bytes.Equal(to.content(t), before) {
			t.Errorf("got %v, want %q and no write", err, phrase)
		}
	}
	large := newDevice(t, 512, append(make([]byte, 12<<20), 1), 12<<20+512)
	small := newDevice(t, 512, noise(1<<20), 1<<20)
	refused(large, small, false, "--size 13Mi")
	refused(large, small, true, "data past the 1Mi")

	held, err := os.OpenFile(string(small)+"/data", os.O_RDONLY|unix.O_EXCL, 0) // as a mount does
	testenv.Must(t, err)
	defer held.Close()
	refused(small, large, false, "mounted")
	refused(large, small, true, "mounted")
}

type noteWrites struct {
	content []byte
	written int
}

func (n *noteWrites) WriteAt(data []byte, offset int64) (int, error) {
	n.written += len(data)
	return copy(n.content[offset:], data), nil
}

func TestExactlyThePiecesThatDifferAreWritten(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const offset = 4096
		size := 512 * rapid.IntRange(1, chunkBytes/512).Draw(t, "sectors")
		want, changed, wantWritten := make([]byte, size), map[int]bool{}, 0
		for _, at := range rapid.SliceOfN(rapid.IntRange(0, size-1), 0, 30).Draw(t, "changes") {
			want[at], changed[at/mirror.BlockBytes] = 1, true
		}
		for piece := range changed {
			wantWritten += min(mirror.BlockBytes, size-piece*mirror.BlockBytes)
		}
		to := &noteWrites{content: make([]byte, offset+size)}
		err := writeDifferences(to, offset, want, make([]byte, size))
		if err != nil || !bytes.Equal(to.content[offset:], want) || to.written != wantWritten {
			t.Fatalf("it wrote %d bytes, want %d: %v", to.written, wantWritten, err)
		}
	})
}
