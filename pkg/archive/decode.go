package archive

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
)

// No compression needs more bytes to see that no further member begins.
const longestMemberHeader = 16

// Decode reads r through the decoder that open gives, with errors that say what to do. It passes over the zeros with
// which bsdtar pads its standard output. noMember knows the decoder's error for what does not begin a member.
func Decode(r io.Reader, open func(io.Reader) (io.ReadCloser, error), noMember func(error) bool) (io.Reader, error) {
	d := &decoded{packed: bufio.NewReaderSize(&packedInput{from: r}, bufferBytes), noMember: noMember}
	var err error
	if d.decoder, err = open(d.packed); err != nil {
		return nil, blame(err)
	}
	return d, nil
}

type decoded struct {
	packed   *bufio.Reader
	decoder  io.ReadCloser
	noMember func(error) bool
	end      error
}

func (d *decoded) Read(p []byte) (int, error) {
	if d.end != nil {
		return 0, d.end
	}
	n, err := d.decoder.Read(p)
	if err == nil {
		return n, nil
	}
	_ = d.decoder.Close() // which only repeats err
	switch {
	case errors.Is(err, io.EOF):
		d.end = io.EOF
	case d.noMember(err):
		d.end = cmp.Or(onlyZeros(d.packed), io.EOF)
		if errors.Is(d.end, errTrailing) { // which may as well be a member with a damaged start
			d.end = blame(err)
		}
	default:
		d.end = blame(err)
	}
	return n, d.end
}

// DamagedError is a decoder's refusal of its input.
type DamagedError struct{ Cause error }

func (e DamagedError) Error() string {
	return fmt.Sprintf("the archive is damaged (%v): copy or make it again", e.Cause)
}

func (e DamagedError) Unwrap() error { return e.Cause }

// inputError is a failure to read, which is no fault of the archive.
type inputError struct{ error }

func (e inputError) Unwrap() error { return e.error }

func blame(err error) error {
	if input, failed := errors.AsType[inputError](err); failed {
		return input.error
	}
	if errors.Is(explain(err), ErrTruncated) {
		return ErrTruncated
	}
	return DamagedError{err}
}

// packedInput lengthens what may be padding. A decoder would take only a few zeros for a member that was cut off.
type packedInput struct {
	from  io.Reader
	bytes int64
	last  byte
	added int
}

func (in *packedInput) Read(p []byte) (int, error) {
	n, err := in.from.Read(p)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return n, inputError{err}
	case n > 0:
		in.bytes, in.last = in.bytes+int64(n), p[n-1]
		return n, nil
	case err != nil && in.bytes%blockBytes == 0 && in.last == 0 && in.added < longestMemberHeader:
		n = copy(p, zeros[in.added:longestMemberHeader])
		in.added += n
		return n, nil
	}
	return 0, err
}
