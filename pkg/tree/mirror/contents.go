package mirror

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"io"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

const (
	// A database's page.
	minBlockBytes = 8 << 10
	// So many blocks take 24 MiB. A larger source gets larger blocks, and only a small one gets less than BlockBytes.
	wantedBlocks, wantedSmallBlocks = 1 << 20, 1 << 18
)

// Recipe says how paths and blocks are summed. Its JSON is sent between nodes.
type Recipe struct {
	Key        [16]byte `json:"key"`
	Seed       uint64   `json:"seed"`
	BlockBytes int64    `json:"blockBytes"`
}

// NewRecipe suits a source that holds about so many bytes.
func NewRecipe(bytes int64) Recipe {
	var random [24]byte
	_, _ = rand.Read(random[:]) // documented never to fail
	return Recipe{Key: [16]byte(random[:]), Seed: binary.LittleEndian.Uint64(random[16:]), BlockBytes: blockFor(bytes)}
}

func blockFor(bytes int64) int64 {
	size := int64(minBlockBytes)
	for size < BlockBytes && bytes/size > wantedSmallBlocks || size < ChunkBytes && bytes/size > wantedBlocks {
		size *= 2
	}
	return size
}

// Outgrown reports whether the blocks of a source of this size would take far more memory than is wanted.
func (r Recipe) Outgrown(bytes int64) bool {
	return r.BlockBytes < ChunkBytes && bytes/r.BlockBytes > 2*wantedBlocks
}

// Valid reports whether NewRecipe could have made r.
func (r Recipe) Valid() bool { return r.BlockBytes >= minBlockBytes && ChunkBytes%r.BlockBytes == 0 }

// Contents is what a destination is known to hold, down to the blocks of its large files. With it a pass asks the
// destination nothing, so the pass can be recorded, and be applied later or never. It is a value that never changes.
type Contents struct {
	Recipe     Recipe
	versions   map[pathKey]version
	parity     version
	files      map[pathKey]*fileBlocks
	lastChange int64
}

// Pass is Copy.Pass to a sink that uses Content.EachChange. It also gives what the destination holds after that.
func (c Contents) Pass(
	ctx context.Context, from tree.Place, to Sink, mode Mode, options Options,
) (Contents, Result, error) {
	const workers = 3
	copying := NewCopyTo(from, to, workers, options)
	l := &ledger{
		seed: c.Recipe.Seed, entries: maps.Clone(c.versions), parity: c.parity,
		summer: newSummer(c.Recipe, from), oldFiles: c.files, files: map[pathKey]*fileBlocks{},
	}
	if l.entries == nil {
		l.entries = map[pathKey]version{}
	}
	copying.ledger = l
	copying.lastChange.Store(c.lastChange)
	result, err := copying.Pass(ctx, mode)
	return Contents{c.Recipe, l.entries, l.parity, l.files, copying.lastChange.Load()}, result, err
}

// QuietAt is when a pass could next be exact with writers running, if they write no more.
func (c Contents) QuietAt() time.Time {
	return time.Now().Add(min(time.Until(time.Unix(0, c.lastChange)), 0) + writeDelay)
}

// pathRecord is followed by its blocks. These are the format of a survey, and of stored Contents.
type pathRecord struct {
	Key     pathKey
	Version version
	Linked  uint64
	Blocks  int64 // -1 if they are not known
}

func writeRecord(to *bufio.Writer, key pathKey, v version, file *fileBlocks) error {
	record := pathRecord{Key: key, Version: v, Blocks: -1}
	if file == nil {
		return binary.Write(to, binary.LittleEndian, &record)
	}
	record.Linked, record.Blocks = file.linked, int64(len(file.blocks))
	err := binary.Write(to, binary.LittleEndian, &record)
	for some := range slices.Chunk(file.blocks, 4096) {
		err = binary.Write(to, binary.LittleEndian, some) // a bufio.Writer keeps its error
	}
	return err
}

// Write encodes all but the Recipe, for ReadContents.
func (c Contents) Write(to io.Writer) error {
	buffered := bufio.NewWriter(to)
	for key, entry := range c.versions {
		if entry&parityBit == c.parity { // the last pass has been there
			_ = writeRecord(buffered, key, entry&^parityBit, c.files[key])
		}
	}
	return buffered.Flush()
}

// ReadContents reads what Write or Survey has written.
func ReadContents(from io.Reader, r Recipe) (Contents, error) {
	c := Contents{Recipe: r, versions: map[pathKey]version{}, files: map[pathKey]*fileBlocks{}}
	for buffered := bufio.NewReader(from); ; {
		var record pathRecord
		if _, err := buffered.Peek(1); err == io.EOF { // not errors.Is: a stream that broke off may wrap one
			return c, nil
		}
		if err := binary.Read(buffered, binary.LittleEndian, &record); err != nil {
			return c, err
		}
		if c.versions[record.Key] = record.Version &^ parityBit; record.Blocks < 0 {
			continue
		}
		file := &fileBlocks{linked: record.Linked}
		for left := record.Blocks; left > 0; left -= 4096 {
			some := make([]block, min(left, 4096))
			if err := binary.Read(buffered, binary.LittleEndian, some); err != nil {
				return c, err
			}
			file.blocks = append(file.blocks, some...)
		}
		c.files[record.Key] = file
	}
}

// Survey reads all of a destination that nothing writes to, for ReadContents. It leaves out files with several names.
func Survey(ctx context.Context, place tree.Place, r Recipe, to io.Writer) error {
	s := surveyor{ctx: ctx, ledger: &ledger{seed: r.Seed, summer: newSummer(r, place)}, to: bufio.NewWriter(to)}
	err := tree.Walk(place.Dir.Fd(), cmp.Or(place.Name, "."), tree.Visitor{
		Entered: func(_ int, name string) error {
			s.dirs = append(s.dirs, s.keyOf(name+"/"))
			return nil
		},
		Entry: s.entry,
		Left: func(_ int, _ string, cause error) error {
			if cause == nil {
				s.dirs = s.dirs[:len(s.dirs)-1]
			}
			return cause
		},
	})
	return errors.Join(err, s.to.Flush())
}

type surveyor struct {
	ctx    context.Context
	ledger *ledger
	to     *bufio.Writer
	dirs   []pathKey
}

func (s *surveyor) keyOf(name string) pathKey {
	if len(s.dirs) == 0 {
		return 0
	}
	return s.ledger.keyOf(s.dirs[len(s.dirs)-1], name)
}

func (s *surveyor) entry(dirfd int, name string) (descend bool, _ error) {
	var stat unix.Stat_t
	path, err := tree.OpenPath(dirfd, name, &stat)
	if err != nil {
		return false, err
	}
	defer unix.Close(path)
	if !tree.IsFile(&stat) || hasLinks(&stat) {
		return tree.IsDir(&stat), s.ctx.Err()
	}
	fd, err := tree.Reopen(path)
	if err != nil {
		return false, err
	}
	defer unix.Close(fd)
	var file fileBlocks
	content := &Content{Size: stat.Size, ctx: s.ctx, fd: fd, progress: func(int64) {}}
	if err := s.ledger.summer.eachBlock(content, func(b block, _ []byte) error {
		file.blocks = append(file.blocks, b)
		return nil
	}, func(int64, int64) error { return nil }); err != nil {
		return false, err
	}
	return false, writeRecord(s.to, s.keyOf(name), noVersion, &file)
}
