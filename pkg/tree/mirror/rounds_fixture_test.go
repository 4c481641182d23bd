package mirror_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/klauspost/compress/s2"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/tree/rounds"
	"github.com/localpath-csi/localpath-csi/pkg/tree/stream"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

// The tests of package rounds are here, where they can shorten how long a change counts as recent.

// standby is a rounds.Standby whose record is in memory.
type standby struct {
	*treetest.Pair
	state   volume.StandbyCopy
	journal *linux.Dir
	stutter *rand.Rand // if set, each pass of the journal is cut at some byte, and then applied twice
	delay   time.Duration
}

func anyRoom(int64, bool) error { return nil }

func (s *standby) ID() volume.ID                                    { return "standby" }
func (s *standby) Hard() bool                                       { return false }
func (s *standby) State() volume.StandbyCopy                        { return s.state }
func (s *standby) Save(state volume.StandbyCopy) error              { s.state = state; return nil }
func (s *standby) PeerState(volume.ID) (*volume.StandbyCopy, error) { return &s.state, nil }
func (s *standby) Journal() *linux.Dir                              { return s.journal }
func (s *standby) Grant() (func(int64, bool) error, func(), error)  { return anyRoom, func() {}, nil }
func (s *standby) Read(use func(tree.Place) error) error            { return use(s.To) }

func (s *standby) Write(ctx context.Context, _ bool, write func(tree.Place, mirror.Options) error) error {
	defer time.Sleep(s.delay)
	if passes, _ := filepath.Glob(s.journal.Path("pass-*")); s.stutter != nil && len(passes) > 0 {
		compressed, err := os.ReadFile(passes[0])
		if err != nil {
			return err
		}
		pass, err := io.ReadAll(s2.NewReader(bytes.NewReader(compressed)))
		if err != nil {
			return err
		}
		cut := func() io.Reader { return bytes.NewReader(pass[:s.stutter.IntN(len(pass))]) }
		if s.stutter.IntN(4) == 0 {
			_ = stream.ReplayRemovals(ctx, cut(), s.To)
		} else if stream.ReplayRemovals(ctx, bytes.NewReader(pass), s.To) == nil {
			_ = stream.Replay(ctx, cut(), s.To, mirror.Options{})
		}
		if err := write(s.To, mirror.Options{}); err != nil {
			return err
		}
	}
	return write(s.To, mirror.Options{})
}

// link is a source, its standby, and the connection between them.
type link struct {
	*standby
	t      *testing.T
	memory rounds.Memory
	sender *rounds.Sender
	tap    *tap
	hangUp func()
}

// tap keeps what the primary has written, and breaks once that would pass a limit.
type tap struct {
	net.Conn
	written []byte
	limit   int
}

func (t *tap) Write(p []byte) (int, error) {
	if t.limit > 0 && len(t.written)+len(p) > t.limit {
		_ = t.Close()
		return 0, io.ErrClosedPipe
	}
	t.written = append(t.written, p...)
	return t.Conn.Write(p)
}

// newLink makes a tree or, with a size, a raw image that is allocated as a volume's is.
func newLink(t *testing.T, parent string, imageBytes int) *link {
	l := &link{t: t, standby: &standby{Pair: treetest.NewPair(t, parent)}, hangUp: func() {}}
	testenv.Must(t, os.Mkdir(l.Base+"/journal", 0o700))
	var err error
	l.journal, err = linux.OpenDir(l.Base+"/journal", nil)
	testenv.Must(t, err)
	t.Cleanup(func() { l.hangUp(); l.journal.Close() })
	if imageBytes > 0 {
		l.From.Name, l.To.Name = "image", "image"
		for _, dir := range []string{l.Source, l.Destination} {
			testenv.Run(t, "fallocate", "-l", fmt.Sprint(imageBytes), dir+"/image")
		}
	}
	return l
}

func (l *link) receive(conn io.ReadWriteCloser) error {
	r := rounds.Receiver{Standbys: []rounds.Standby{l.standby}, Sources: []volume.ID{"source"}, Committed: func() {}}
	return r.Run(context.Background(), conn)
}

func (l *link) connect() {
	l.t.Helper()
	l.hangUp()
	near, far := net.Pipe()
	var receiving sync.WaitGroup
	receiving.Go(func() { _ = l.receive(far); _ = far.Close() })
	l.tap, l.hangUp = &tap{Conn: near}, func() { _ = near.Close(); receiving.Wait() }
	var err error
	l.sender, err = rounds.Connect(l.tap, []*rounds.Memory{&l.memory})
	testenv.Must(l.t, err)
}

// storeMemory takes it through the form in which it outlasts a restart.
func (l *link) storeMemory() {
	for id, contents := range l.memory.Contents {
		var stored bytes.Buffer
		testenv.Must(l.t, contents.Write(&stored))
		read, err := mirror.ReadContents(&stored, contents.Recipe)
		testenv.Must(l.t, err)
		l.memory.Contents[id] = read
	}
}

func (l *link) begin() *rounds.Round {
	return l.sender.Begin(l.t.Context(), []rounds.Source{
		{From: l.From, MmapTimes: mirror.MmapTimesOnWrite, Scratch: l.journal, Reserve: anyRoom},
	})
}

func (l *link) pass(r *rounds.Round, mode mirror.Mode) bool {
	l.t.Helper()
	exact, err := r.Pass(l.t.Context(), mode)
	testenv.Must(l.t, err)
	return exact
}

func (l *link) commit(r *rounds.Round) (sent int64) {
	l.t.Helper()
	testenv.Must(l.t, r.Flush())
	_, sent, err := r.Commit("")
	testenv.Must(l.t, err)
	return sent
}

// round is of a source that nothing writes to.
func (l *link) round(mode mirror.Mode) (sent int64) {
	l.t.Helper()
	settle()
	r := l.begin()
	if !l.pass(r, mode) {
		l.t.Fatal("the pass is not exact")
	}
	return l.commit(r)
}

func (l *link) inventory(dir string) []string {
	if l.From.Name == "" {
		return treetest.Inventory(l.t, dir)
	}
	content, err := os.ReadFile(dir + "/image")
	testenv.Must(l.t, err)
	return []string{fmt.Sprintf("%x", sha256.Sum256(content))}
}

func (l *link) wantHeld(want []string) {
	l.t.Helper()
	if got := l.inventory(l.Destination); !slices.Equal(got, want) {
		without := func(a, b []string) []string {
			return slices.DeleteFunc(slices.Clone(a), func(line string) bool { return slices.Contains(b, line) })
		}
		l.t.Fatalf("the standby has\n%q\nand lacks\n%q", without(got, want), without(want, got))
	}
}

func (l *link) wantCaughtUp() {
	l.t.Helper()
	l.wantHeld(l.inventory(l.Source))
}

func noise(random *rand.Rand, length int) []byte {
	data := make([]byte, length)
	_, _ = rand.NewChaCha8([32]byte{byte(random.Uint32()), byte(random.Uint32()), byte(random.Uint32())}).Read(data)
	return data
}
