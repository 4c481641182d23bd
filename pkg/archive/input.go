package archive

import (
	"bufio"
	"bytes"
	"compress/flate"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"strings"
)

const gzipMagic = "\x1f\x8b"

var (
	errEmpty     = errors.New("the archive is empty: check the command or the file that it came from")
	errTruncated = errors.New("the archive is truncated: copy or make it again")
	errTrailing  = errors.New("more data follows the end of the archive, and would be lost: " +
		"if several archives were joined, use `tar --concatenate`")
)

var otherCompressions = []struct{ magic, program string }{
	{"\x28\xb5\x2f\xfd", "zstd"}, {"\xfd7zXZ\x00", "xz"}, {"BZh", "bzip2"},
	{"\x04\x22\x4d\x18", "lz4"}, {"LZIP", "lzip"}, {"\x1f\x9d", "compress"},
}

// uncompressed gives the tar stream in r.
func uncompressed(r io.Reader) (*bufio.Reader, error) {
	in := bufio.NewReaderSize(r, bufferBytes)
	start, err := in.Peek(blockBytes)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return nil, explain(err)
	case len(start) == 0:
		return nil, errEmpty
	case len(start) == blockBytes && bytes.HasPrefix(start[magicAt:], []byte("ustar")):
		return in, nil // even if its first name looks like a compressor's magic
	case bytes.HasPrefix(start, []byte(gzipMagic)):
		return bufio.NewReaderSize(&gzipMembers{in: in}, bufferBytes), nil
	case bytes.HasPrefix(start, []byte("PK\x03\x04")):
		return nil, errors.New("this is a zip file: unpack it, and pack its files with tar")
	}
	for _, c := range otherCompressions {
		if strings.HasPrefix(string(start), c.magic) {
			return nil, fmt.Errorf("the archive is compressed with %s, and only gzip is read: "+
				"pipe it through `%[1]s -dc`", c.program)
		}
	}
	return in, nil
}

// gzipMembers is a gzip.Reader that also takes the zeros with which bsdtar pads what it writes to a pipe.
type gzipMembers struct {
	in     *bufio.Reader
	member gzip.Reader
	inside bool
}

func (g *gzipMembers) Read(p []byte) (int, error) {
	if !g.inside {
		if next, err := g.in.Peek(1); err != nil {
			return 0, err
		} else if next[0] != gzipMagic[0] {
			if err := onlyZeros(g.in); err != nil {
				return 0, err
			}
			return 0, io.EOF
		}
		if err := g.member.Reset(g.in); err != nil {
			return 0, err
		}
		g.member.Multistream(false)
		g.inside = true
	}
	n, err := g.member.Read(p)
	if errors.Is(err, io.EOF) {
		g.inside, err = false, nil
	}
	return n, err
}

// onlyZeros reads to the end, where gzip has its checksum.
func onlyZeros(r io.Reader) error {
	for buffer := make([]byte, 32<<10); ; {
		n, err := r.Read(buffer)
		switch {
		case len(bytes.TrimLeft(buffer[:n], "\x00")) > 0:
			return errTrailing
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
	}
}

// explain turns an error of reading into one that says what to do.
func explain(err error) error {
	_, corrupt := errors.AsType[flate.CorruptInputError](err)
	switch {
	case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
		return errTruncated
	case corrupt || errors.Is(err, gzip.ErrChecksum) || errors.Is(err, gzip.ErrHeader):
		return fmt.Errorf("the archive is damaged (%w): copy or make it again", err)
	}
	return err
}
