package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
)

// maxHandles is far more directories and files than a sender holds open.
const maxHandles = 128

// Receive fills a place from a Sender, and returns nil once that is finished and durable. The place may hold an
// earlier try. It trusts nothing in the stream: it stays inside the place, and takes no space that Reserve has not
// allowed. A place that is one file must be as large as the source. Progress is called for the data that arrives.
func Receive(ctx context.Context, conn io.ReadWriteCloser, to tree.Place, options mirror.Options) error {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	r := newReceiver(conn, to, options)
	defer r.closeAll()
	if err := r.run(ctx); err != nil {
		r.wire.fail(err)
		return cmp.Or(ctx.Err(), err)
	}
	return nil
}

func newReceiver(conn io.ReadWriter, to tree.Place, options mirror.Options) *receiver {
	r := &receiver{
		wire: newWire(conn), to: to, options: options,
		dirs: map[uint32]*mirror.TargetDir{}, files: map[uint32]openFile{},
	}
	r.target = mirror.NewTarget(to, mirror.Options{Reserve: r.reserve})
	return r
}

type receiver struct {
	wire    *wire
	to      tree.Place
	target  *mirror.Target
	options mirror.Options
	freed   int64 // not yet given back, as a negative count

	inPass bool
	mode   mirror.Mode // of that pass
	passes int         // that have ended
	dirs   map[uint32]*mirror.TargetDir
	files  map[uint32]openFile
}

type openFile struct {
	*mirror.TargetFile
	name  string
	attrs *mirror.Attrs // nil for an image
}

// reserve gives nothing back while a file is open, since a removed file keeps its blocks until it is closed.
func (r *receiver) reserve(bytes int64, _ bool) error {
	if r.options.Reserve == nil {
		return nil
	}
	if bytes < 0 {
		r.freed, bytes = r.freed+bytes, 0
	}
	if len(r.files) == 0 {
		r.freed, bytes = 0, bytes+r.freed
	}
	return r.options.Reserve(bytes, false)
}

func (r *receiver) closeAll() {
	for _, f := range r.files {
		f.Close()
	}
	for _, d := range r.dirs {
		_ = d.Close(nil)
	}
	clear(r.files)
	clear(r.dirs)
	_ = r.target.End()
	r.inPass = false
}

func (r *receiver) run(ctx context.Context) error {
	if err := r.wire.fill(len(greeting)); err != nil {
		return err
	}
	if string(r.wire.buffer) != greeting {
		return errors.New("the other node speaks another version of the stream: run the same release on both")
	}
	for {
		m, err := r.wire.read()
		switch {
		case err != nil:
		case m.Op == opBegin && !r.inPass:
			r.inPass, r.mode = true, mirror.Mode(m.Length)
			r.target.ReadBack = r.mode != mirror.Live
			err = r.target.Begin(ctx, r.mode)
		case m.Op == opFinish && !r.inPass && r.passes > 0:
			if err := r.to.Dir.SyncFilesystem(); err != nil {
				return err
			}
			return r.answer(m, 0, nil)
		case !r.inPass || len(r.dirs)+len(r.files) > maxHandles:
			err = errGarbled
		default:
			err = r.handle(m)
		}
		if err != nil {
			return err
		}
	}
}

func (r *receiver) answer(question message, length int64, data []byte) error {
	h := header{Op: opAnswer, File: question.File, Length: length}
	return cmp.Or(r.wire.write(message{header: h, data: data}), r.wire.out.Flush())
}

func (r *receiver) handle(m message) error {
	switch m.Op {
	case opEnd:
		r.closeAll()
		r.passes++
		if r.mode.ExpectsWriters() { // so that little is left to sync while a pod is down
			if err := r.to.Dir.SyncFilesystem(); err != nil {
				return err
			}
		}
		return r.answer(m, 0, nil)
	case opImage:
		return r.handleImage(m)
	case opAskOldSize, opAskSums, opWrite, opZero, opClose:
		f, open := r.files[m.File]
		if !open {
			return errGarbled
		}
		return withName(f.name, r.handleFile(m, f))
	default:
		if r.to.Name != "" {
			return errors.New("the source is a filesystem, and the destination a raw device")
		}
		return withName(m.name, r.handleTree(m))
	}
}

func withName(name string, err error) error {
	if err == nil || name == "" {
		return err
	}
	return fmt.Errorf("%.255q: %w", name, err)
}

func isName(name string) bool {
	return name != "" && name != "." && name != ".." && !strings.Contains(name, "/")
}

func (r *receiver) handleTree(m message) (err error) {
	dir := r.dirs[m.Dir]
	switch {
	case m.Op == opUp:
		return r.target.Up()
	case m.Op == opList:
		return r.target.List()
	case m.Op == opPrune:
		return r.target.Prune()
	case m.Op == opOpenDir && dir == nil:
		if dir, err = r.target.OpenTargetDir(); err == nil {
			r.dirs[m.Dir] = dir
		}
		return err
	case m.Op == opCloseDir && dir != nil:
		var a *mirror.Attrs
		if len(m.data) > 0 {
			if a, err = decodeAttrs(m.data); err != nil {
				return err
			}
		}
		delete(r.dirs, m.Dir)
		return dir.Close(a)
	case !isName(m.name):
	case m.Op == opDown:
		return r.target.Down(m.name)
	case m.Op == opKeep, m.Op == opKeepDir:
		return r.target.Keep(m.name, m.Op == opKeepDir)
	case dir != nil:
		return r.handleEntry(m, dir)
	}
	return errGarbled
}

func (r *receiver) handleEntry(m message, dir *mirror.TargetDir) error {
	if m.Op == opLink && isName(path.Base(string(m.data))) {
		return dir.Link(m.name, string(m.data))
	}
	a, err := decodeAttrs(m.data)
	if err != nil {
		return err
	}
	_, taken := r.files[m.File]
	switch kind := a.Mode & unix.S_IFMT; {
	case (m.Op == opOpen || m.Op == opPatch) && kind == unix.S_IFREG && !taken:
		open := dir.Open
		if m.Op == opPatch {
			open = dir.OpenExisting
		}
		f, err := open(m.name, a)
		if err == nil {
			r.files[m.File] = openFile{f, m.name, a}
		}
		return err
	case m.Op == opSpecial && kind != unix.S_IFREG && kind != unix.S_IFDIR && kind != 0:
		return dir.Special(m.name, a)
	}
	return errGarbled
}

func (r *receiver) handleImage(m message) error {
	if r.to.Name == "" {
		return errors.New("the source is a raw device, and the destination a filesystem")
	}
	stat, err := r.to.Dir.Stat(r.to.Name)
	switch {
	case err != nil:
		return err
	case len(r.files) > 0 || m.Length < 0:
		return errGarbled
	case m.Length > stat.Size:
		return fmt.Errorf("the source has %d bytes, and the destination %d: %w", m.Length, stat.Size, unix.ENOSPC)
	}
	f, err := r.target.OpenImage(m.Length)
	if err == nil {
		r.files[m.File] = openFile{TargetFile: f}
	}
	return err
}

func (r *receiver) handleFile(m message, f openFile) error {
	if m.Op == opWrite {
		m.Length = int64(len(m.data))
	}
	switch {
	case m.Op == opAskOldSize:
		return r.answer(m, f.OldSize, nil)
	case m.Op == opClose:
		defer f.Close()
		delete(r.files, m.File)
		if f.attrs == nil {
			return nil
		}
		return f.Finish(f.attrs)
	case m.Offset < 0 || m.Length <= 0 || m.Length > f.Size-m.Offset:
		return errGarbled
	case m.Op == opZero:
		return f.Zero(m.Offset, m.Length)
	case m.Length > mirror.ChunkBytes:
		return errGarbled
	case m.Op == opWrite:
		if r.options.Progress != nil {
			r.options.Progress(m.Length)
		}
		return f.Patch(m.data, m.Offset)
	}
	return f.Read(m.Offset, m.Length, func(data []byte) error { return r.answer(m, 0, blockSums(data)) })
}
