// Package restic reads and writes repositories in restic's format, version 2, as its doc/design.rst specifies it.
// It knows nothing of volumes.
//
// A blob is a piece of a file, or a tree: the listing of one directory. Blobs lie in packs, index files say in which,
// and a snapshot names a tree. Files are written in that order and removed in the other, so a repository is whole
// wherever its writer stops.
//
// The locks of the index, of the packer and of the cache of trees are never held together.
package restic

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"runtime"
	"sync"

	"github.com/klauspost/compress/zstd"

	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
)

const (
	configFile   = "config"
	keysDir      = "keys"
	packsDir     = "data"
	indexDir     = "index"
	snapshotsDir = "snapshots"
	locksDir     = "locks"
	// damagedDir has an empty file for each pack that Verify has found damaged. restic ignores it.
	damagedDir = "damaged"

	formatVersion = 2
	// compressedFile is the first byte of a compressed file that is no pack.
	compressedFile = 2
	maxFileBytes   = 256 << 20
	// Only restic cuts files by content. It demands a polynomial that is irreducible, as this one is.
	chunkerPolynomial = "25b468838dcb75"
)

var (
	// ErrNoRepository says that the storage has answered, and has no repository.
	ErrNoRepository = errors.New("there is no repository")
	// ErrDamaged says that stored data is missing, or is not what was written.
	ErrDamaged = errors.New("damaged")
)

// Workers is how many goroutines work on blobs at a time.
var Workers = min(runtime.GOMAXPROCS(0), 4)

// ID is the SHA-256 of a blob or of a file.
type ID [sha256.Size]byte

func (id ID) String() string { return hex.EncodeToString(id[:]) }

// Short is the start of the id, as restic prints it.
func (id ID) Short() string { return hex.EncodeToString(id[:4]) }

func (id ID) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, id[:]), nil }

func (id *ID) UnmarshalText(text []byte) error {
	if len(text) != hex.EncodedLen(len(id)) {
		return fmt.Errorf("%.70q is no id", text)
	}
	_, err := hex.Decode(id[:], text)
	return err
}

type config struct {
	Version    int    `json:"version"`
	ID         ID     `json:"id"`
	Polynomial string `json:"chunker_polynomial"`
}

// Repository is an open repository. Calls on blobs may run in parallel, and need LoadIndex first.
type Repository struct {
	Storage storage.Storage

	key    *key
	index  *index
	packer packer
	trees  packCache
	lock   *Lock
}

var (
	encoder = sync.OnceValue(func() *zstd.Encoder {
		e, _ := zstd.NewWriter(nil, encoderOptions(Workers)...) // the options are valid
		return e
	})
	decoder = sync.OnceValue(func() *zstd.Decoder {
		d, _ := zstd.NewReader(nil, zstd.WithDecoderConcurrency(Workers), zstd.WithDecoderMaxMemory(maxFileBytes))
		return d
	})
)

func encoderOptions(concurrency int) []zstd.EOption {
	return []zstd.EOption{
		zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false), zstd.WithWindowSize(512 << 10),
		zstd.WithEncoderConcurrency(concurrency),
	}
}

// Open opens a repository. It writes nothing.
func Open(ctx context.Context, s storage.Storage, password string) (*Repository, error) {
	r := &Repository{Storage: s}
	sealed, err := s.Get(ctx, configFile, maxKeyBytes)
	if errors.Is(err, fs.ErrNotExist) {
		if snapshots, err := r.list(ctx, snapshotsDir); err != nil {
			return nil, err
		} else if len(snapshots) > 0 {
			return nil, fmt.Errorf("%s is %w: it has backups and no file %q. Put that file back", s, ErrDamaged,
				configFile)
		}
		return nil, fmt.Errorf("%w at %s", ErrNoRepository, s)
	}
	if err != nil {
		return nil, err
	}
	if r.key, err = r.findKey(ctx, password); err != nil {
		return nil, err
	}
	var c config
	plain, err := r.key.open(sealed)
	if err != nil || json.Unmarshal(plain, &c) != nil {
		return nil, fmt.Errorf("the file %q of %s is %w: put it back", configFile, s, ErrDamaged)
	}
	if c.Version != formatVersion {
		return nil, fmt.Errorf("%s has restic's format %d, and only format %d is known: see `restic migrate`",
			s, c.Version, formatVersion)
	}
	return r, nil
}

// Create makes a repository where Open has given ErrNoRepository.
func Create(ctx context.Context, s storage.Storage, password string, cost KeyCost) (*Repository, error) {
	r := &Repository{Storage: s, key: newKey()}
	// What an earlier attempt has left is under another key.
	for _, dir := range []string{keysDir, indexDir, locksDir} {
		left, err := r.list(ctx, dir)
		if err == nil {
			err = r.remove(ctx, dir, left)
		}
		if err != nil {
			return nil, err
		}
	}
	if err := r.saveKey(ctx, password, cost); err != nil {
		return nil, err
	}
	c := config{Version: formatVersion, Polynomial: chunkerPolynomial}
	_, _ = rand.Read(c.ID[:]) // documented never to fail
	plain, err := json.Marshal(c)
	if err != nil {
		return nil, err
	}
	return r, s.Put(ctx, configFile, r.key.seal(nil, plain))
}

func fileName(dir string, id ID) string {
	name := id.String()
	if dir == packsDir {
		return path.Join(dir, name[:2], name)
	}
	return path.Join(dir, name)
}

// eachFile passes over names that are no id, as restic does.
func (r *Repository) eachFile(ctx context.Context, dir string, each func(id ID, size int64)) error {
	return r.Storage.List(ctx, dir, func(name string, size int64) error {
		if id := (ID{}); id.UnmarshalText([]byte(path.Base(name))) == nil && name == fileName(dir, id) {
			each(id, size)
		}
		return nil
	})
}

func (r *Repository) list(ctx context.Context, dir string) (ids []ID, err error) {
	err = r.eachFile(ctx, dir, func(id ID, _ int64) { ids = append(ids, id) })
	return ids, err
}

func (r *Repository) remove(ctx context.Context, dir string, ids []ID) error {
	return inParallel(ctx, ids, func(ctx context.Context, id ID) error {
		return r.Storage.Remove(ctx, fileName(dir, id))
	})
}

func (r *Repository) saveJSON(ctx context.Context, dir string, value any) (ID, error) {
	plain, err := json.Marshal(value)
	if err != nil {
		return ID{}, err
	}
	sealed := r.key.seal(nil, encoder().EncodeAll(plain, []byte{compressedFile}))
	id := ID(sha256.Sum256(sealed))
	return id, r.Storage.Put(ctx, fileName(dir, id), sealed)
}

func (r *Repository) loadJSON(ctx context.Context, dir string, id ID, value any) error {
	sealed, err := r.Storage.Get(ctx, fileName(dir, id), maxFileBytes)
	if err != nil {
		return err
	}
	plain, err := r.key.open(sealed)
	if err == nil && len(plain) > 0 && plain[0] == compressedFile {
		plain, err = decoder().DecodeAll(plain[1:], nil)
	}
	if err != nil || json.Unmarshal(plain, value) != nil {
		return fmt.Errorf("the file %s is %w", fileName(dir, id), ErrDamaged)
	}
	return nil
}
