package archive

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io"
)

// Peek reads an archive up to its first entry, and gives its Label and a reader of all of it.
func Peek(r io.Reader) (Label, io.Reader, error) {
	var head bytes.Buffer
	in, err := NewReader(io.TeeReader(io.LimitReader(r, 2*maxHeaderBytes), &head))
	if err != nil {
		return Label{}, nil, err
	}
	if _, err := in.Next(); err != nil && !errors.Is(err, io.EOF) {
		return Label{}, nil, err
	}
	return in.Label, io.MultiReader(&head, r), nil
}

// Measure reads a whole archive, and gives about the disk space that it needs, and the size of its largest file.
func Measure(r io.Reader) (room, longest int64, err error) {
	const diskBlock = 4096
	in, err := NewReader(r)
	for err == nil {
		var e *Entry
		if e, err = in.Next(); err == nil {
			if e.Type != tar.TypeLink {
				room += e.dataBytes() + diskBlock
			}
			longest = max(longest, e.Size)
		}
	}
	if !errors.Is(err, io.EOF) {
		return 0, 0, err
	}
	return room, longest, nil
}

// Interruptible gives r in a form whose Read returns when ctx ends, as that of a pipe or a terminal does not.
// It reads ahead, until then.
func Interruptible(ctx context.Context, r io.Reader) io.Reader {
	out, in := io.Pipe()
	context.AfterFunc(ctx, func() { in.CloseWithError(context.Cause(ctx)) })
	go func() {
		_, err := io.CopyBuffer(in, struct{ io.Reader }{r}, make([]byte, bufferBytes))
		in.CloseWithError(err)
	}()
	return out
}
