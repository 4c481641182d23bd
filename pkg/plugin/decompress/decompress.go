// Package decompress gives the tar stream in a user's archive. It belongs to the plugin, so that no node pays for the
// library's code or for an archive's dictionary.
package decompress

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/mholt/archives"
	"github.com/mikelolasagasti/xz"

	"github.com/localpath-csi/localpath-csi/pkg/archive"
)

// The library keeps all that it reads to recognise a format, so it gets no more than this.
const startBytes = 256 << 10

// noMember has, for each compression that we take, its decoder's error for the zeros after the last member.
var noMember = map[string]func(error) bool{
	"application/gzip":    func(err error) bool { return errors.Is(err, gzip.ErrHeader) },
	"application/zstd":    func(err error) bool { return errors.Is(err, zstd.ErrMagicMismatch) },
	"application/x-bzip2": func(err error) bool { return strings.HasSuffix(err.Error(), "invalid stream magic") },
	"application/x-xz":    func(error) bool { return false }, // whose format allows them
}

// Open gives what r holds, decompressed if it is compressed. Whether that is a whole tar archive is left to its reader.
func Open(ctx context.Context, r io.Reader) (io.Reader, error) {
	in := bufio.NewReaderSize(r, startBytes)
	start, err := in.Peek(startBytes)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	format, err := identify(ctx, start)
	if errors.Is(err, archives.NoMatch) || format == (archives.Tar{}) {
		return in, nil
	}
	if err != nil {
		return nil, explain(archive.DamagedError{Cause: errors.Unwrap(err)})
	}
	compression, compressed := format.(archives.Compression)
	if !compressed || noMember[format.MediaType()] == nil {
		return nil, fmt.Errorf("%w, plain or with gzip, zstd, xz or bzip2, but looks like a %s file: "+
			"unpack it, and pack its files with tar", archive.ErrNotTar, format.Extension())
	}
	plain, err := archive.Decode(in, compression.OpenReader, noMember[format.MediaType()])
	return explained{plain}, explain(err)
}

// WasCompressed reports whether Open found a compression in what gave this reader.
func WasCompressed(opened io.Reader) bool {
	_, was := opened.(explained)
	return was
}

func identify(ctx context.Context, start []byte) (archives.Format, error) {
	// Identify tries compressions first, and would take a tar archive whose first name is "XGBoost" for zlib.
	if plain, _ := (archives.Tar{}).Match(ctx, "", bytes.NewReader(start)); plain.ByStream {
		return archives.Tar{}, nil
	}
	format, _, err := archives.Identify(ctx, "", bytes.NewReader(start))
	return format, err
}

type explained struct{ io.Reader }

func (e explained) Read(p []byte) (int, error) {
	n, err := e.Reader.Read(p)
	return n, explain(err)
}

// explain puts right the decoders' errors that do not mean damage.
func explain(err error) error {
	switch {
	case errors.Is(err, xz.ErrMemlimit):
		return fmt.Errorf("the archive needs an xz dictionary of over %d MiB: "+
			"if you trust it, pipe it through `xz -dc`", xz.DefaultDictMax>>20)
	case errors.Is(err, zstd.ErrWindowSizeExceeded) || errors.Is(err, zstd.ErrDecoderSizeExceeded):
		return fmt.Errorf("the archive needs a zstd window of over %d MiB: "+
			"if you trust it, pipe it through `zstd -dc --long=31`", zstd.MaxWindowSize>>20)
	case errors.Is(err, xz.ErrBuf):
		return archive.ErrTruncated
	}
	return err
}
