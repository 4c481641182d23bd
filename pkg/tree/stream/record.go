package stream

import (
	"bufio"
	"cmp"
	"context"
	"io"
	"sync"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
)

const (
	// MinReflinkBytes is the size below which a file is read about as quickly. A reflink also slows its next writes.
	MinReflinkBytes = 64 << 20
	maxReflinks     = 1024
)

// A Recording is the mirror.Sink of one pass of mirror.Contents. It writes the messages of a stream that asks nothing,
// for Replay. A small one stays in memory until Finish.
type Recording struct {
	*remote
	// ReflinkIn, if set, keeps large files as reflinks, which only Finish reads. Reserve is asked first.
	ReflinkIn *linux.Dir
	Reserve   func(bytes int64, shared bool) error

	ctx  context.Context
	mu   sync.Mutex
	kept []keptFile
}

type keptFile struct {
	handle  uint32
	content *mirror.Content
	release func()
}

// NewRecording makes one that lasts as long as ctx, and must be closed.
func NewRecording(ctx context.Context, to io.Writer) *Recording {
	return &Recording{remote: &remote{wire: &wire{out: bufio.NewWriterSize(to, 128<<10)}}, ctx: ctx}
}

func (r *Recording) End() error { return nil }

func (r *Recording) Image(from *mirror.Content) error {
	file := r.handles.Add(1)
	if err := r.send(header{Op: opImage, File: file, Length: from.Size}, "", nil); err != nil {
		return err
	}
	return r.content(file, from)
}

func (r *Recording) OpenDir() (mirror.SinkDir, error) {
	d := remoteDir{r.remote, r.handles.Add(1)}
	return recordedDir{d, r}, r.send(header{Op: opOpenDir, Dir: d.handle}, "", nil)
}

type recordedDir struct {
	remoteDir
	recording *Recording
}

func (d recordedDir) File(name string, a *mirror.Attrs, from *mirror.Content) error {
	h := header{Op: opOpen, Dir: d.handle, File: d.handles.Add(1)}
	if from.HasBase() {
		h.Op = opPatch
	}
	if err := d.send(h, name, encodeAttrs(a)); err != nil {
		return err
	}
	return d.recording.content(h.File, from)
}

func (r *Recording) content(file uint32, from *mirror.Content) error {
	if r.ReflinkIn != nil && from.Size >= MinReflinkBytes && r.keep(file, from) {
		return nil
	}
	return r.sendChanges(file, from)
}

func (r *Recording) keep(file uint32, from *mirror.Content) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.kept) >= maxReflinks || r.Reserve(from.Size, true) != nil {
		return false
	}
	kept, release := from.Reflink(r.ctx, r.ReflinkIn)
	giveBack := func() { _ = r.Reserve(-from.Size, true) }
	if kept == nil {
		giveBack()
		return false
	}
	r.kept = append(r.kept, keptFile{file, kept, sync.OnceFunc(func() { release(); giveBack() })})
	return true
}

func (r *Recording) sendChanges(file uint32, from *mirror.Content) error {
	err := from.EachChange(func(data []byte, offset int64) error {
		return r.send(header{Op: opWrite, File: file, Offset: offset}, "", data)
	}, func(offset, length int64) error {
		return r.send(header{Op: opZero, File: file, Offset: offset, Length: length}, "", nil)
	})
	if err != nil {
		return err
	}
	return r.send(header{Op: opClose, File: file}, "", nil)
}

// Finish follows a pass that has succeeded, and writes the rest.
func (r *Recording) Finish() error {
	for _, file := range r.kept {
		if err := r.sendChanges(file.handle, file.content); err != nil {
			return err
		}
		file.release()
	}
	return cmp.Or(r.send(header{Op: opEnd}, "", nil), r.wire.out.Flush())
}

// Close frees the reflinks.
func (r *Recording) Close() {
	for _, file := range r.kept {
		file.release()
	}
}

// Replay applies a Recording, as carefully as Receive does a stream, and syncs nothing. One that was cut short, even by
// a power cut, gives the same result when it is replayed again.
func Replay(ctx context.Context, from io.Reader, to tree.Place, options mirror.Options) error {
	return replayOps(ctx, from, to, options, (*receiver).handle)
}

// ImageBytes gives the size of the one file that a Recording is of, or 0 if it is of a tree.
func ImageBytes(from io.Reader) (int64, error) {
	w := &wire{in: bufio.NewReader(from)}
	m, err := w.read()
	if err == nil && m.Op == opBegin {
		m, err = w.read()
	}
	if err != nil || m.Op != opImage {
		return 0, err
	}
	return m.Length, nil
}

// ReplayRemovals applies only what frees room in a Recording. Before Replay, it keeps data that has gone to another
// file or directory from taking its room twice.
func ReplayRemovals(ctx context.Context, from io.Reader, to tree.Place) error {
	if to.Name != "" { // an image keeps its blocks
		return nil
	}
	return replayOps(ctx, from, to, mirror.Options{}, (*receiver).handleRemoval)
}

func (r *receiver) handleRemoval(m message) error {
	file, patching := r.files[m.File]
	switch dir := r.dirs[m.Dir]; {
	case m.Op == opOpen || m.Op == opSpecial || m.Op == opLink:
		if dir == nil || !isName(m.name) {
			return errGarbled
		}
		return withName(m.name, dir.Vacate(m.name))
	case m.Op == opClose && patching:
		file.Close()
		delete(r.files, m.File)
		return nil
	case m.Op == opWrite || m.Op == opClose || m.Op == opZero && !patching:
		return nil
	case m.Op == opCloseDir:
		m.data = nil
	}
	return r.handle(m)
}

func replayOps(
	ctx context.Context, from io.Reader, to tree.Place, options mirror.Options, handle func(*receiver, message) error,
) error {
	r := newReceiver(struct {
		io.Reader
		io.Writer
	}{from, io.Discard}, to, options)
	defer r.closeAll()
	for {
		m, err := r.wire.read()
		switch {
		case cmp.Or(err, ctx.Err()) != nil:
			return cmp.Or(err, ctx.Err())
		case m.Op == opBegin && !r.inPass:
			r.inPass, err = true, r.target.Begin(ctx, mirror.Live)
		case !r.inPass || len(r.dirs)+len(r.files) > maxHandles+maxReflinks:
			return errGarbled
		case m.Op == opEnd:
			return nil
		default:
			err = handle(r, m)
		}
		if err != nil {
			return err
		}
	}
}
