package archive

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/klauspost/compress/gzip"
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

// Limit is how much content an archive may have. Holes do not count, and an entry counts as a header's bytes more.
type Limit struct {
	Bytes   int64
	Refusal error // nil if there is no limit
}

// Measure reads a whole archive, and gives about the disk space that it needs, and the size of its largest file.
// It refuses the entry that passes the limit at its header, before any of its data is read.
func Measure(r io.Reader, limit Limit) (room, longest int64, err error) {
	const diskBlock = 4096
	in, err := NewReader(r)
	for err == nil {
		var e *Entry
		if e, err = in.Next(); err != nil {
			break
		}
		if limit.Refusal != nil && e.dataBytes() > limit.Bytes-blockBytes {
			return 0, 0, fmt.Errorf("entry %s: %w", Quote(e.Path), limit.Refusal)
		}
		limit.Bytes -= e.dataBytes() + blockBytes
		if e.Type != tar.TypeLink {
			room += e.dataBytes() + diskBlock
		}
		longest = max(longest, e.Size)
	}
	if !errors.Is(err, io.EOF) {
		return 0, 0, err
	}
	return room, longest, nil
}

// Checked passes r on, and fails where Measure would. It reads ahead until ctx ends.
func Checked(ctx context.Context, r io.Reader, limit Limit) io.Reader {
	return readAhead(ctx, func(to io.Writer) error {
		_, _, err := Measure(io.TeeReader(r, to), limit)
		return err
	})
}

// Gzipped gives r in the one compression that a node reads. It reads ahead until ctx ends.
func Gzipped(ctx context.Context, r io.Reader) io.Reader {
	return readAhead(ctx, func(to io.Writer) error {
		buffered := bufio.NewWriterSize(to, bufferBytes)
		packed, _ := gzip.NewWriterLevel(buffered, gzip.BestSpeed) // the level is valid
		if _, err := io.Copy(packed, r); err != nil {
			return err
		}
		return cmp.Or(packed.Close(), buffered.Flush())
	})
}

// Interruptible gives r in a form whose Read returns when ctx ends, as that of a pipe or a terminal does not.
// It reads ahead, until then.
func Interruptible(ctx context.Context, r io.Reader) io.Reader {
	return readAhead(ctx, func(to io.Writer) error {
		_, err := io.CopyBuffer(to, struct{ io.Reader }{r}, make([]byte, bufferBytes))
		return err
	})
}

func readAhead(ctx context.Context, write func(io.Writer) error) io.Reader {
	out, in := io.Pipe()
	context.AfterFunc(ctx, func() { in.CloseWithError(context.Cause(ctx)) })
	go func() { in.CloseWithError(write(in)) }()
	return out
}
