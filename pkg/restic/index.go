package restic

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"iter"
	"sync"
)

const (
	entriesPerChunk = 1 << 13
	// maxBlobs bounds the index, which takes 56 bytes a blob.
	maxBlobs = 1 << 23
	// An index file of this many blobs takes under 2 MiB as JSON, and several are in memory at a time.
	blobsPerIndexFile = 10_000
)

// Kind tells the two kinds of blob apart. One id can be of both.
type Kind uint8

// These are also the numbers in a pack's header.
const (
	DataBlob Kind = iota
	TreeBlob
)

var kindNames = [...]string{DataBlob: "data", TreeBlob: "tree"}

func (k Kind) MarshalText() ([]byte, error) { return []byte(kindNames[k]), nil }

func (k *Kind) UnmarshalText(text []byte) error {
	for kind, name := range kindNames {
		if name == string(text) {
			*k = Kind(kind)
			return nil
		}
	}
	return fmt.Errorf("%q is no kind of blob", text)
}

// blob is a blob's place in its pack, as an index file has it.
type blob struct {
	ID     ID     `json:"id"`
	Kind   Kind   `json:"type"`
	Offset uint32 `json:"offset"`
	Length uint32 `json:"length"`
	Plain  uint32 `json:"uncompressed_length,omitempty"` // 0 if it is not compressed
}

func (b blob) plainLength() int {
	if b.Plain > 0 {
		return int(b.Plain)
	}
	return int(b.Length) - sealOverhead
}

type indexFile struct {
	Packs []indexedPack `json:"packs"`
}

type indexedPack struct {
	ID    ID     `json:"id"`
	Blobs []blob `json:"blobs"`
}

// entry is a blob in 48 bytes.
type entry struct {
	id                    ID
	offset, length, plain uint32
	packAndKind           uint32
}

func (e *entry) pack() int  { return int(e.packAndKind >> 1) }
func (e *entry) kind() Kind { return Kind(e.packAndKind & 1) }

func (e *entry) blob() blob {
	return blob{ID: e.id, Kind: e.kind(), Offset: e.offset, Length: e.length, Plain: e.plain}
}

// pack owns a run of the index's entries.
type pack struct {
	id           ID
	size         int64
	first, count int
	damaged      bool
}

// index finds blobs. A Go map would take three times the memory.
type index struct {
	mu     sync.RWMutex
	packs  []pack
	chunks [][]entry
	count  int
	seed   maphash.Seed
	// table holds an entry's number plus one, by open addressing. Of a blob's copies it has one.
	table []uint32

	// These are as LoadIndex found them.
	files     []ID
	indexed   int // how many entries those files have
	unindexed []pack
	faults    []string
}

func (x *index) entry(number int) *entry {
	return &x.chunks[number/entriesPerChunk][number%entriesPerChunk]
}

func (x *index) slot(kind Kind, id ID) *uint32 {
	for at := maphash.Comparable(x.seed, id); ; at++ {
		slot := &x.table[at&uint64(len(x.table)-1)]
		if *slot == 0 {
			return slot
		}
		if e := x.entry(int(*slot - 1)); e.id == id && e.kind() == kind {
			return slot
		}
	}
}

// find gives the number of a blob's entry, or -1.
func (x *index) find(kind Kind, id ID) (number int, e entry, in pack) {
	x.mu.RLock()
	defer x.mu.RUnlock()
	if number = int(*x.slot(kind, id)) - 1; number >= 0 {
		e = *x.entry(number)
		in = x.packs[e.pack()]
	}
	return number, e, in
}

// enter prefers a copy in a pack that is not damaged.
func (x *index) enter(number int) {
	e := x.entry(number)
	if slot := x.slot(e.kind(), e.id); *slot == 0 || x.packs[x.entry(int(*slot-1)).pack()].damaged {
		*slot = uint32(number + 1)
	}
}

// add gives the pack with the place of its entries.
func (x *index) add(p pack, blobs []blob) (pack, error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.count+len(blobs) > maxBlobs {
		return p, fmt.Errorf("the repository has over %d files and blocks, which is the limit: keep fewer backups, "+
			"or split the data among several claims", maxBlobs)
	}
	p.first, p.count = x.count, len(blobs)
	x.packs = append(x.packs, p)
	for _, b := range blobs {
		if x.count == len(x.chunks)*entriesPerChunk {
			x.chunks = append(x.chunks, make([]entry, entriesPerChunk))
		}
		if x.count >= len(x.table)/4*3 {
			x.table = make([]uint32, 2*len(x.table))
			for number := range x.count {
				x.enter(number)
			}
		}
		*x.entry(x.count) = entry{b.ID, b.Offset, b.Length, b.Plain, uint32(len(x.packs)-1)<<1 | uint32(b.Kind)}
		x.enter(x.count)
		x.count++
	}
	return p, nil
}

// blobsOf yields the number and the place of each blob of a pack.
func (x *index) blobsOf(p pack) iter.Seq2[int, blob] {
	return func(yield func(int, blob) bool) {
		for number := p.first; number < p.first+p.count; number++ {
			x.mu.RLock()
			b := x.entry(number).blob()
			x.mu.RUnlock()
			if !yield(number, b) {
				return
			}
		}
	}
}

// LoadIndex reads where the blobs are. It leaves out what is missing, so that a backup stores that again.
// A snapshot is sure to be covered only if it was read before.
func (r *Repository) LoadIndex(ctx context.Context) (err error) {
	r.index = nil // so that two are never in memory
	x := &index{seed: maphash.MakeSeed(), table: make([]uint32, entriesPerChunk)}
	if x.files, err = r.list(ctx, indexDir); err != nil {
		return err
	}
	stored, damaged := map[ID]int64{}, map[ID]bool{}
	if err := errors.Join(
		r.eachFile(ctx, packsDir, func(id ID, size int64) { stored[id] = size }),
		r.eachFile(ctx, damagedDir, func(id ID, _ int64) { damaged[id] = true }),
	); err != nil {
		return err
	}
	var adding sync.Mutex
	seen := map[ID]bool{} // a prune that was cut short leaves a pack in two files
	err = inParallel(ctx, x.files, func(ctx context.Context, id ID) error {
		var file indexFile
		err := r.loadJSON(ctx, indexDir, id, &file)
		adding.Lock()
		defer adding.Unlock()
		if errors.Is(err, ErrDamaged) {
			x.faults = append(x.faults, err.Error())
			return nil
		}
		for _, p := range file.Packs {
			size, exists := stored[p.ID]
			switch {
			case seen[p.ID] || err != nil:
			case exists:
				_, err = x.add(pack{id: p.ID, size: size, damaged: damaged[p.ID] || size != packSize(p.Blobs)}, p.Blobs)
			default:
				x.faults = append(x.faults, "the file "+fileName(packsDir, p.ID)+" is missing")
			}
			seen[p.ID] = true
		}
		return err
	})
	for id, size := range stored {
		if !seen[id] {
			x.unindexed = append(x.unindexed, pack{id: id, size: size, damaged: damaged[id]})
		}
	}
	r.index, x.indexed = x, x.count
	return err
}

// saveIndex writes packs to as many index files as they need.
func (r *Repository) saveIndex(ctx context.Context, packs []pack) error {
	var file indexFile
	blobs := 0
	for i, p := range packs {
		listed := indexedPack{ID: p.id, Blobs: make([]blob, 0, p.count)}
		for _, b := range r.index.blobsOf(p) {
			listed.Blobs = append(listed.Blobs, b)
		}
		file.Packs, blobs = append(file.Packs, listed), blobs+p.count
		if blobs < blobsPerIndexFile && i < len(packs)-1 {
			continue
		}
		if _, err := r.saveJSON(ctx, indexDir, file); err != nil {
			return err
		}
		file, blobs = indexFile{}, 0
	}
	return nil
}
