package stream

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
)

const (
	// Enough to keep a network busy while some wait for answers.
	sendWorkers = 8
	// A file of this size costs less to send again than to ask about.
	tinyFile = 1 << 10
)

// Sender is a mirror.Copy to a Receive at the other end of a connection. After an error it is of no more use.
type Sender struct {
	copy  *mirror.Copy
	to    *remote
	exact bool
}

// NewSender takes over the connection. It ignores the options Reflink and Reserve.
func NewSender(from tree.Place, conn io.ReadWriteCloser, options mirror.Options) *Sender {
	to := &remote{conn: conn, wire: newWire(conn), waiting: map[uint32]chan message{}, broken: make(chan struct{})}
	_, _ = to.wire.out.WriteString(greeting)
	go to.listen()
	return &Sender{copy: mirror.NewCopyTo(from, to, sendWorkers, options), to: to}
}

// Pass is mirror.Copy.Pass. A Live one ends with the destination synced. The others read back all that they write.
func (s *Sender) Pass(ctx context.Context, mode mirror.Mode) (mirror.Result, error) {
	defer context.AfterFunc(ctx, func() { _ = s.to.conn.Close() })()
	result, err := s.copy.Pass(ctx, mode)
	s.exact = result.Exact
	if ctx.Err() != nil && err != nil {
		return result, ctx.Err()
	}
	if err != nil {
		s.Fail(ctx, err)
	}
	return result, err
}

// Finish tells the receiver that it has one instant of the source, and waits until that is durable.
func (s *Sender) Finish(ctx context.Context) error {
	if !s.exact {
		return errors.New("the last pass was not exact")
	}
	defer context.AfterFunc(ctx, func() { _ = s.to.conn.Close() })()
	_, err := s.to.ask(header{Op: opFinish})()
	return err
}

// Fail tells the receiver why it will get no more.
func (s *Sender) Fail(ctx context.Context, cause error) {
	defer context.AfterFunc(ctx, func() { _ = s.to.conn.Close() })()
	s.to.writing.Lock()
	defer s.to.writing.Unlock()
	s.to.wire.fail(cause)
}

// Refuse is Fail for a stream that never began. It closes the connection.
func Refuse(ctx context.Context, conn io.ReadWriteCloser, cause error) {
	s := NewSender(tree.Place{}, conn, mirror.Options{})
	defer s.Close()
	s.Fail(ctx, cause)
}

// Wait sleeps between passes, and fails at once if the stream breaks.
func (s *Sender) Wait(ctx context.Context, duration time.Duration) error {
	select {
	case <-time.After(duration):
		return nil
	case <-s.to.broken:
		return s.to.cause
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Close closes the connection.
func (s *Sender) Close() {
	_ = s.to.conn.Close()
	<-s.to.broken
}

// remote is the mirror.Sink at the far end of a stream. Its two locks are never held together.
type remote struct {
	conn    io.Closer
	wire    *wire
	writing sync.Mutex
	handles atomic.Uint32

	passes     int
	mode       mirror.Mode
	smallFiles atomic.Int64
	resumed    atomic.Bool // the first pass has found files of an earlier stream

	mu      sync.Mutex
	waiting map[uint32]chan message // by file
	broken  chan struct{}           // closed once cause is set
	cause   error
}

func (r *remote) listen() {
	defer close(r.broken)
	defer r.conn.Close()
	for {
		m, err := r.wire.read()
		r.mu.Lock()
		answer := r.waiting[m.File]
		delete(r.waiting, m.File)
		r.mu.Unlock()
		if err == nil && (m.Op != opAnswer || answer == nil) {
			err = errGarbled
		}
		if err != nil {
			r.cause = err
			return
		}
		m.data = slices.Clone(m.data)
		answer <- m
	}
}

func (r *remote) send(h header, name string, data []byte) error {
	r.writing.Lock()
	err := r.wire.write(message{h, name, data})
	r.writing.Unlock()
	if err != nil && r.broken != nil { // a Recording has no listener
		r.awaitCause()
	}
	select {
	case <-r.broken:
		return r.cause
	default:
		return err
	}
}

// awaitCause follows a failed write, which can come before the receiver's reason has been read.
func (r *remote) awaitCause() {
	select {
	case <-r.broken:
	case <-time.After(time.Second):
	}
}

// ask sends a question, and gives the function that waits for its answer.
func (r *remote) ask(h header) func() (message, error) {
	answer := make(chan message, 1)
	r.mu.Lock()
	r.waiting[h.File] = answer
	r.mu.Unlock()
	r.writing.Lock()
	err := errors.Join(r.wire.write(message{header: h}), r.wire.out.Flush())
	r.writing.Unlock()
	if err != nil {
		r.awaitCause()
		_ = r.conn.Close()
	}
	return func() (message, error) {
		select {
		case m := <-answer:
			return m, nil
		case <-r.broken:
		}
		if len(answer) > 0 {
			return <-answer, nil
		}
		return message{}, r.cause
	}
}

func (r *remote) Begin(_ context.Context, mode mirror.Mode) error {
	r.passes, r.mode = r.passes+1, mode
	return r.send(header{Op: opBegin, Length: int64(mode)}, "", nil)
}

func (r *remote) Down(name string) error { return r.send(header{Op: opDown}, name, nil) }
func (r *remote) Up() error              { return r.send(header{Op: opUp}, "", nil) }
func (r *remote) List() error            { return r.send(header{Op: opList}, "", nil) }
func (r *remote) Prune() error           { return r.send(header{Op: opPrune}, "", nil) }

func (r *remote) Keep(name string, isDir bool) error {
	if isDir {
		return r.send(header{Op: opKeepDir}, name, nil)
	}
	return r.send(header{Op: opKeep}, name, nil)
}

func (r *remote) OpenDir() (mirror.SinkDir, error) {
	d := remoteDir{r, r.handles.Add(1)}
	return d, r.send(header{Op: opOpenDir, Dir: d.handle}, "", nil)
}

func (r *remote) End() error {
	_, err := r.ask(header{Op: opEnd})()
	return err
}

func (r *remote) Image(from *mirror.Content) error {
	file := r.handles.Add(1)
	if err := r.send(header{Op: opImage, File: file, Length: from.Size}, "", nil); err != nil {
		return err
	}
	return r.sendContent(file, from)
}

// oldLength gives the length up to which the destination's file is worth comparing. A small file is sent whole, unless
// an earlier stream may have brought it. To find that out, the first pass asks about the 1st, 2nd, 4th, 8th and so on.
func (r *remote) oldLength(file uint32, size int64) (int64, error) {
	if size <= mirror.SmallFile {
		switch {
		case size <= tinyFile || r.passes > 1 && r.mode != mirror.Thorough:
			return 0, nil
		case r.resumed.Load():
			return size, nil
		}
		if n := r.smallFiles.Add(1); r.passes > 1 || n&(n-1) != 0 {
			return 0, nil
		}
	}
	old, err := r.ask(header{Op: opAskOldSize, File: file})()
	if old.Length > 0 && r.passes == 1 {
		r.resumed.Store(true)
	}
	return old.Length, err
}

// sendContent sends the blocks that the destination is not found to have.
func (r *remote) sendContent(file uint32, from *mirror.Content) error {
	old, err := r.oldLength(file, from.Size)
	if err != nil {
		return err
	}
	err = from.Each(0, from.Size, func(chunk []byte, offset int64) error {
		write := func(at int, run []byte) error {
			return r.send(header{Op: opWrite, File: file, Offset: offset + int64(at)}, "", run)
		}
		if offset >= old {
			return write(0, chunk)
		}
		wait := r.ask(header{Op: opAskSums, File: file, Offset: offset, Length: int64(len(chunk))})
		ours := blockSums(chunk)
		theirs, err := wait()
		if err != nil || len(theirs.data) != len(ours) {
			return cmp.Or(err, errGarbled)
		}
		return mirror.EachDifference(chunk, func(at int, _ []byte) bool {
			at = at / mirror.BlockBytes * sha256.Size
			return bytes.Equal(ours[at:][:sha256.Size], theirs.data[at:][:sha256.Size])
		}, write)
	}, func(offset, length int64) error {
		return r.send(header{Op: opZero, File: file, Offset: offset, Length: length}, "", nil)
	})
	if err != nil {
		return err
	}
	return r.send(header{Op: opClose, File: file}, "", nil)
}

func blockSums(chunk []byte) (sums []byte) {
	for piece := range slices.Chunk(chunk, mirror.BlockBytes) {
		sum := sha256.Sum256(piece)
		sums = append(sums, sum[:]...)
	}
	return sums
}

type remoteDir struct {
	*remote
	handle uint32
}

func (d remoteDir) File(name string, a *mirror.Attrs, from *mirror.Content) error {
	file := d.handles.Add(1)
	if err := d.send(header{Op: opOpen, Dir: d.handle, File: file}, name, encodeAttrs(a)); err != nil {
		return err
	}
	return d.sendContent(file, from)
}

func (d remoteDir) Special(name string, a *mirror.Attrs) error {
	return d.send(header{Op: opSpecial, Dir: d.handle}, name, encodeAttrs(a))
}

func (d remoteDir) Link(name, path string) error {
	return d.send(header{Op: opLink, Dir: d.handle}, name, []byte(path))
}

func (d remoteDir) Close(a *mirror.Attrs) error {
	return d.send(header{Op: opCloseDir, Dir: d.handle}, "", encodeAttrs(a))
}
