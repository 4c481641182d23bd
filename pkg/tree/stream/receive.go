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
)

// maxHandles is far more directories and files than a sender holds open.
const maxHandles = 128

// Receive makes a place what a Send says, and returns nil once that is finished and durable. The place may hold an
// earlier try. It trusts nothing in the stream: it stays inside the place, and takes no room that Reserve has not
// allowed. A place that is one file must be as large as the source. Progress hears of the data that arrives.
func Receive(ctx context.Context, conn io.ReadWriteCloser, to Place, options Options) error {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	r := &receiver{
		wire: newWire(conn), progress: options.Progress, dirs: map[uint32]*targetDir{}, files: map[uint32]openFile{},
	}
	r.target = newTarget(to, Options{Reserve: options.Reserve})
	r.grant, r.onGrowth = r.onGrowth, r.grow
	defer r.closeAll()
	err := r.run(ctx)
	if err != nil {
		r.wire.fail(err)
		return cmp.Or(ctx.Err(), err)
	}
	return nil
}

type receiver struct {
	*target
	wire     *wire
	progress func(int64)
	grant    func(bytes int64, shared bool) error
	freed    int64 // not yet given back, as a negative count

	mode   Mode
	passes int
	dirs   map[uint32]*targetDir
	files  map[uint32]openFile
}

type openFile struct {
	*targetFile
	name  string
	attrs *attrs // nil for an image
}

// grow gives nothing back while a file is open, since a removed file keeps its blocks until it is closed.
func (r *receiver) grow(bytes int64, _ bool) error {
	if bytes < 0 {
		r.freed, bytes = r.freed+bytes, 0
	}
	if len(r.files) == 0 {
		r.freed, bytes = 0, bytes+r.freed
	}
	return r.grant(bytes, false)
}

func (r *receiver) closeAll() {
	for _, f := range r.files {
		f.close()
	}
	for _, d := range r.dirs {
		_ = d.release(nil)
	}
	clear(r.files)
	clear(r.dirs)
	_ = r.end()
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
		switch inPass := r.stack != nil; {
		case err != nil:
		case m.Op == opBegin && !inPass:
			r.mode, r.readBack = Mode(m.Length), Mode(m.Length) != Live
			err = r.begin(ctx, r.mode)
		case m.Op == opFinish && !inPass && r.passes > 0:
			if err := r.to.Dir.SyncFilesystem(); err != nil {
				return err
			}
			return r.answer(m, 0, nil)
		case !inPass || len(r.dirs)+len(r.files) > maxHandles:
			err = errGarbled
		default:
			err = r.take(m)
		}
		if err != nil {
			return err
		}
	}
}

func (r *receiver) answer(question message, length int64, data []byte) error {
	return cmp.Or(r.wire.write(message{header: header{Op: opAnswer, File: question.File, Length: length}, data: data}),
		r.wire.out.Flush())
}

func (r *receiver) take(m message) error {
	switch m.Op {
	case opEnd:
		r.closeAll()
		if r.passes++; r.mode.expectsWriters() { // so that little is left to sync while a pod is down
			if err := r.to.Dir.SyncFilesystem(); err != nil {
				return err
			}
		}
		return r.answer(m, 0, nil)
	case opImage:
		return r.takeImage(m)
	case opAskOld, opAskSums, opWrite, opZero, opClose:
		f, open := r.files[m.File]
		if !open {
			return errGarbled
		}
		return named(f.name, r.takeForFile(m, f))
	default:
		if r.to.Name != "" {
			return errors.New("the source is a filesystem, and the destination a raw device")
		}
		return named(m.name, r.takeForTree(m))
	}
}

func named(name string, err error) error {
	if err == nil || name == "" {
		return err
	}
	return fmt.Errorf("%.255q: %w", name, err)
}

func isName(name string) bool {
	return name != "" && name != "." && name != ".." && !strings.Contains(name, "/")
}

func (r *receiver) takeForTree(m message) (err error) {
	dir := r.dirs[m.Dir]
	switch {
	case m.Op == opUp:
		return r.up()
	case m.Op == opList:
		return r.list()
	case m.Op == opPrune:
		return r.prune()
	case m.Op == opHold && dir == nil:
		if dir, err = r.holdDir(); err == nil {
			r.dirs[m.Dir] = dir
		}
		return err
	case m.Op == opRelease && dir != nil:
		var a *attrs
		if len(m.data) > 0 {
			if a, err = decodeAttrs(m.data); err != nil {
				return err
			}
		}
		delete(r.dirs, m.Dir)
		return dir.release(a)
	case !isName(m.name):
	case m.Op == opDown:
		return r.down(m.name)
	case m.Op == opKeep, m.Op == opKeepDir:
		return r.keep(m.name, m.Op == opKeepDir)
	case dir != nil:
		return r.takeEntry(m, dir)
	}
	return errGarbled
}

func (r *receiver) takeEntry(m message, dir *targetDir) error {
	if m.Op == opLink && isName(path.Base(string(m.data))) {
		return dir.link(m.name, string(m.data))
	}
	a, err := decodeAttrs(m.data)
	if err != nil {
		return err
	}
	_, taken := r.files[m.File]
	switch kind := a.Mode & unix.S_IFMT; {
	case m.Op == opOpen && kind == unix.S_IFREG && !taken:
		f, err := dir.open(m.name, a)
		if err == nil {
			r.files[m.File] = openFile{f, m.name, a}
		}
		return err
	case m.Op == opSpecial && kind != unix.S_IFREG && kind != unix.S_IFDIR && kind != 0:
		return dir.special(m.name, a)
	}
	return errGarbled
}

func (r *receiver) takeImage(m message) error {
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
	f, err := r.openImage(m.Length)
	if err == nil {
		r.files[m.File] = openFile{targetFile: f}
	}
	return err
}

func (r *receiver) takeForFile(m message, f openFile) error {
	if m.Op == opWrite {
		m.Length = int64(len(m.data))
	}
	switch {
	case m.Op == opAskOld:
		return r.answer(m, f.old, nil)
	case m.Op == opClose:
		defer f.close()
		if delete(r.files, m.File); f.isImage {
			return nil
		}
		return f.finish(f.attrs)
	case m.Offset < 0 || m.Length <= 0 || m.Length > f.size-m.Offset:
		return errGarbled
	case m.Op == opZero:
		return f.zero(m.Offset, m.Length)
	case m.Length > window:
		return errGarbled
	case m.Op == opWrite:
		if r.progress != nil {
			r.progress(m.Length)
		}
		return f.patch(m.data, m.Offset)
	}
	held := getWindow()
	defer windows.Put(held)
	if err := readAt(f.fd, held[:m.Length], m.Offset); err != nil {
		return err
	}
	return r.answer(m, 0, blockSums(held[:m.Length]))
}
