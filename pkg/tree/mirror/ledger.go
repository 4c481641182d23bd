package mirror

import (
	"encoding/binary"
	"maps"
	"sync"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sys/unix"
)

// A pathKey is a hash of a path from the root. The root's is 0.
type pathKey uint64

// A version is a hash of an inode's identity, size, mode and times.
type version uint64

const (
	noVersion version = 0      // the destination may hold anything, so the path must be compared
	parityBit version = 1 << 0 // clear in a version; the ledger notes in it which pass wrote an entry
	validBit  version = 1 << 1 // set in every version, so that none equals noVersion
)

// ledger remembers which version of each path the destination is sure to hold. It takes 16 bytes a path, which is why
// it has hashes and not names, and one bit to tell the current pass from the previous one.
type ledger struct {
	seed    uint64 // secret, so that no pod can choose names that collide
	mu      sync.Mutex
	entries map[pathKey]version // each with the parity of the pass that wrote it
	parity  version             // of the current pass: 0 or parityBit

	// These are set only for a pass of Contents.
	summer          *summer
	files, oldFiles map[pathKey]*fileBlocks // of this pass, and of the one before
}

// startPass forgets the paths that the last pass did not visit, since it may have removed them from the destination.
func (l *ledger) startPass() {
	maps.DeleteFunc(l.entries, func(_ pathKey, entry version) bool { return entry&parityBit != l.parity })
	l.parity ^= parityBit
}

func (l *ledger) keyOf(parent pathKey, name string) pathKey {
	var digest xxhash.Digest
	digest.ResetWithSeed(l.seed ^ uint64(parent))
	_, _ = digest.WriteString(name)
	return pathKey(digest.Sum64())
}

func (l *ledger) versionOf(s *unix.Stat_t) version {
	// Without the device, since an image may get another between two passes.
	fields := [...]int64{
		int64(l.seed), int64(s.Ino), s.Size, int64(s.Mode), s.Ctim.Sec, s.Ctim.Nsec, s.Mtim.Sec, s.Mtim.Nsec,
	}
	var encoded [8 * len(fields)]byte
	for i, field := range fields {
		binary.LittleEndian.PutUint64(encoded[8*i:], uint64(field))
	}
	return version(xxhash.Sum64(encoded[:]))&^parityBit | validBit
}

// visit returns the version that the last pass recorded for a path, and resets it to noVersion until record is called.
// repeated says that this pass has been here before, as happens when a directory changes while it is listed.
func (l *ledger) visit(key pathKey) (recorded version, repeated bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	entry, known := l.entries[key]
	if known && entry&parityBit == l.parity {
		return noVersion, true
	}
	l.entries[key] = noVersion | l.parity
	return entry &^ parityBit, false
}

// record notes that the destination now holds this version of a path.
func (l *ledger) record(key pathKey, v version) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.entries[key] = v | l.parity
}

// keep is record for a file that was up to date, and so keeps its blocks.
func (l *ledger) keep(key pathKey, v version) {
	l.record(key, v)
	if blocks := l.oldFiles[key]; blocks != nil {
		l.setBlocks(key, blocks)
	}
}

func (l *ledger) setBlocks(key pathKey, blocks *fileBlocks) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.files[key] = blocks
}
