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
)

// Enough to keep a network busy while some wait for answers.
const sendWorkers = 8

// Send is a Copy whose destination is a Receive at the other end of a connection. After an error it is of no more use.
type Send struct {
	copy  *Copy
	to    *remote
	exact bool
}

// NewSend takes over the connection. Of the options it heeds Progress and Stamping.
func NewSend(from Place, conn io.ReadWriteCloser, options Options) *Send {
	to := &remote{conn: conn, wire: newWire(conn), waiting: map[uint32]chan message{}, broken: make(chan struct{})}
	_, _ = to.wire.out.WriteString(greeting)
	go to.listen()
	return &Send{copy: newCopy(from, to, sendWorkers, options), to: to}
}

// Pass is Copy.Pass. A Live one ends with the destination synced. The others check all that they write by reading it
// back.
func (s *Send) Pass(ctx context.Context, mode Mode) (Result, error) {
	defer context.AfterFunc(ctx, func() { _ = s.to.conn.Close() })()
	result, err := s.copy.Pass(ctx, mode)
	if s.exact = result.Exact; ctx.Err() != nil && err != nil {
		return result, ctx.Err()
	}
	if err != nil {
		s.Fail(ctx, err)
	}
	return result, err
}

// Finish tells the receiver that it has one instant of the source, and waits until that is durable.
func (s *Send) Finish(ctx context.Context) error {
	if !s.exact {
		return errors.New("the last pass was not exact")
	}
	defer context.AfterFunc(ctx, func() { _ = s.to.conn.Close() })()
	_, err := s.to.ask(header{Op: opFinish})()
	return err
}

// Fail tells the receiver why it will get no more.
func (s *Send) Fail(ctx context.Context, cause error) {
	defer context.AfterFunc(ctx, func() { _ = s.to.conn.Close() })()
	s.to.writing.Lock()
	defer s.to.writing.Unlock()
	s.to.wire.fail(cause)
}

// Refuse is Fail for a stream that never began. It closes the connection.
func Refuse(ctx context.Context, conn io.ReadWriteCloser, cause error) {
	s := NewSend(Place{}, conn, Options{})
	defer s.Close()
	s.Fail(ctx, cause)
}

// Wait sleeps between passes, and fails at once if the stream breaks.
func (s *Send) Wait(ctx context.Context, duration time.Duration) error {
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
func (s *Send) Close() {
	_ = s.to.conn.Close()
	<-s.to.broken
}

// remote is the sink at the far end of a stream.
type remote struct {
	conn    io.Closer
	wire    *wire
	writing sync.Mutex
	handles atomic.Uint32

	mu      sync.Mutex
	waiting map[uint32]chan message // by file
	broken  chan struct{}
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
		if r.cause = err; err != nil {
			return
		}
		m.data = slices.Clone(m.data)
		answer <- m
	}
}

func (r *remote) send(h header, name string, data []byte) error {
	r.writing.Lock()
	defer r.writing.Unlock()
	err := r.wire.write(message{h, name, data})
	select {
	case <-r.broken:
		return r.cause
	default:
		return err
	}
}

// ask sends a question, and gives the function that waits for its answer.
func (r *remote) ask(h header) func() (message, error) {
	answer := make(chan message, 1)
	r.mu.Lock()
	r.waiting[h.File] = answer
	r.mu.Unlock()
	r.writing.Lock()
	if errors.Join(r.wire.write(message{header: h}), r.wire.out.Flush()) != nil {
		_ = r.conn.Close()
	}
	r.writing.Unlock()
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

func (r *remote) begin(_ context.Context, mode Mode) error {
	return r.send(header{Op: opBegin, Length: int64(mode)}, "", nil)
}

func (r *remote) down(name string) error { return r.send(header{Op: opDown}, name, nil) }
func (r *remote) up() error              { return r.send(header{Op: opUp}, "", nil) }
func (r *remote) list() error            { return r.send(header{Op: opList}, "", nil) }
func (r *remote) prune() error           { return r.send(header{Op: opPrune}, "", nil) }

func (r *remote) keep(name string, isDir bool) error {
	if isDir {
		return r.send(header{Op: opKeepDir}, name, nil)
	}
	return r.send(header{Op: opKeep}, name, nil)
}

func (r *remote) hold() (sinkDir, error) {
	d := remoteDir{r, r.handles.Add(1)}
	return d, r.send(header{Op: opHold, Dir: d.handle}, "", nil)
}

func (r *remote) end() error {
	_, err := r.ask(header{Op: opEnd})()
	return err
}

func (r *remote) image(from *content) error {
	file := r.handles.Add(1)
	if err := r.send(header{Op: opImage, File: file, Length: from.size}, "", nil); err != nil {
		return err
	}
	return r.content(file, from)
}

// content sends a small file whole, and of a large one the blocks whose sums differ.
func (r *remote) content(file uint32, from *content) error {
	var old message
	var err error
	if from.size > smallFile {
		if old, err = r.ask(header{Op: opAskOld, File: file})(); err != nil {
			return err
		}
	}
	err = from.each(0, from.size, func(chunk []byte, offset int64) error {
		write := func(at int, run []byte) error {
			return r.send(header{Op: opWrite, File: file, Offset: offset + int64(at)}, "", run)
		}
		if offset >= old.Length {
			return write(0, chunk)
		}
		wait := r.ask(header{Op: opAskSums, File: file, Offset: offset, Length: int64(len(chunk))})
		ours := blockSums(chunk)
		theirs, err := wait()
		if err != nil || len(theirs.data) != len(ours) {
			return cmp.Or(err, errGarbled)
		}
		return differing(chunk, func(at int, _ []byte) bool {
			at = at / block * sha256.Size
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
	for piece := range slices.Chunk(chunk, block) {
		sum := sha256.Sum256(piece)
		sums = append(sums, sum[:]...)
	}
	return sums
}

type remoteDir struct {
	*remote
	handle uint32
}

func (d remoteDir) file(name string, a *attrs, from *content) error {
	file := d.handles.Add(1)
	if err := d.send(header{Op: opOpen, Dir: d.handle, File: file}, name, a.encode()); err != nil {
		return err
	}
	return d.content(file, from)
}

func (d remoteDir) special(name string, a *attrs) error {
	return d.send(header{Op: opSpecial, Dir: d.handle}, name, a.encode())
}

func (d remoteDir) link(name, path string) error {
	return d.send(header{Op: opLink, Dir: d.handle}, name, []byte(path))
}

func (d remoteDir) release(a *attrs) error {
	return d.send(header{Op: opRelease, Dir: d.handle}, "", a.encode())
}
