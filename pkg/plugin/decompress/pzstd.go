package decompress

import (
	"context"
	"io"

	"github.com/klauspost/compress/zstd"
	"github.com/mholt/archives"
)

func init() { archives.RegisterFormat(pzstd{}) }

// pzstd teaches the library the zstd that begins with a skippable frame, as pzstd's does.
type pzstd struct{ archives.Zstd }

func (pzstd) Extension() string { return ".pzst" }

func (pzstd) Match(_ context.Context, _ string, stream io.Reader) (archives.MatchResult, error) {
	start, err := io.ReadAll(io.LimitReader(stream, zstd.HeaderMaxSize))
	var frame zstd.Header
	return archives.MatchResult{ByStream: frame.Decode(start) == nil && frame.Skippable}, err
}
