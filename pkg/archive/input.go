package archive

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
)

const (
	gzipMagic       = "\x1f\x8b"
	maxPaddingBytes = 64 << 20
)

// Refusals that the plugin's decompression gives as well.
var (
	ErrNotTar    = errors.New("this is not a tar archive")
	ErrTruncated = errors.New("the archive is truncated: copy or make it again")
)

var (
	errEmpty    = errors.New("the archive is empty: check the command or the file that it came from")
	errTrailing = errors.New("more data follows the end of the archive, and would be lost: " +
		"if several archives were joined, use `tar --concatenate`")
	errPadding = fmt.Errorf("over %d MiB of zeros follow the end of the archive, so it may be damaged: "+
		"copy or make it again", maxPaddingBytes>>20)
)

// uncompressed gives the tar stream in r. It takes the gzip of our exports, so that a node needs no plugin for those.
func uncompressed(r io.Reader) (*bufio.Reader, error) {
	in := bufio.NewReaderSize(r, bufferBytes)
	start, err := in.Peek(len(gzipMagic))
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return nil, explain(err)
	case len(start) == 0:
		return nil, errEmpty
	case string(start) != gzipMagic:
		return in, nil
	}
	plain, err := Decode(in, func(r io.Reader) (io.ReadCloser, error) { return gzip.NewReader(r) },
		func(err error) bool { return errors.Is(err, gzip.ErrHeader) })
	return bufio.NewReaderSize(plain, bufferBytes), err
}

// onlyZeros reads to the end, where a compression has its checksum.
func onlyZeros(r io.Reader) error {
	buffer := make([]byte, 32<<10)
	for total := 0; total <= maxPaddingBytes; {
		n, err := r.Read(buffer)
		switch total += n; {
		case bytes.Count(buffer[:n], zeros[:1]) < n:
			return errTrailing
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
	}
	return errPadding
}

// explain turns an early end into an error that says what to do.
func explain(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return ErrTruncated
	}
	return err
}
