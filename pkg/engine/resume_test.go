package engine

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// cutWire counts the bytes of both ways, and breaks at a limit.
type cutWire struct {
	io.ReadWriteCloser
	bytes atomic.Int64
	limit int64
}

func (w *cutWire) Read(p []byte) (int, error) {
	n, err := w.ReadWriteCloser.Read(p)
	w.bytes.Add(int64(n))
	return n, err
}

func (w *cutWire) Write(p []byte) (int, error) {
	if w.bytes.Add(int64(len(p))) > w.limit {
		_ = w.Close()
	}
	return w.ReadWriteCloser.Write(p)
}

// streamUpTo runs a move's stream to its end or its limit. It gives the bytes of its first pass, and of all.
func streamUpTo(from, to *node, v, arriving Volume, limit int64) (first, all int64, err error) {
	near, far := net.Pipe()
	wire := &cutWire{ReadWriteCloser: near, limit: limit}
	var sender sync.WaitGroup
	sender.Go(func() {
		_ = from.SendMove(from.t.Context(), v.ID, wire, MoveWatcher{Stage: func(stage MoveStage) {
			if stage == MoveVerifying {
				first = wire.bytes.Load()
			}
			if stage == MoveCaughtUp {
				_ = from.Fence(v.ID)
			}
		}})
	})
	err = to.Receive(to.t.Context(), arriving.ID, far)
	sender.Wait()
	return first, wire.bytes.Load(), err
}

func TestAStreamThatIsCutAtNinetyPercentGoesOnFromThere(t *testing.T) {
	const size = 16 * mebibyte
	content := make([]byte, size)
	_, _ = rand.Read(content)
	for name, c := range map[string]struct {
		files int
		limit string
	}{
		"one large file": {1, "soft"}, "many small files": {1024, "soft"}, "small files in an image": {1024, "hard"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			from, to := startApart(t), startApart(t)
			v, err := from.tryCreate("v", 3*size, "sizeLimit", c.limit)
			testenv.Must(t, err)
			each := func(n *node, v Volume, do func(t testing.TB, path, content string)) {
				dir := n.mount(v, "pod")
				for i, length := 0, size/c.files; i < c.files; i++ {
					testenv.Must(t, os.MkdirAll(fmt.Sprint(dir, "/", i%8), 0o755))
					do(t, fmt.Sprint(dir, "/", i%8, "/", i), string(content[i*length:][:length]))
				}
				testenv.Must(t, n.Unpublish(v.ID, dir))
			}
			each(from, v, testenv.Write)
			mishaps := []func(){func() {}, from.restart, to.restart}
			for i, after := range []string{"a broken connection", "the source's restart", "the destination's restart"} {
				arriving, err := to.expect(v)
				testenv.Must(t, err)
				if _, _, err := streamUpTo(from, to, v, arriving, size*9/10); err == nil {
					t.Fatal("the stream was not cut")
				}
				mishaps[i]()
				first, all, err := streamUpTo(from, to, v, arriving, 10*size)
				testenv.Must(t, err)
				t.Logf("after %s the first pass takes %d%% of the content, and all passes %d%%", after, 100*first/size,
					100*all/size)
				if all > size/4 {
					t.Errorf("after %s the rest has taken %d bytes for %d", after, all, size)
				}
				testenv.Must(t, errors.Join(to.Activate(arriving.ID), from.Unfence(v.ID)))
				each(to, arriving, testenv.WantFile)
				testenv.Must(t, to.Delete(arriving.ID))
				to.wantOnly()
			}
		})
	}
}
