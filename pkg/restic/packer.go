package restic

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"sync"
	"time"
)

const (
	packBytes    = 8 << 20
	packSlack    = 512 << 10 // for the last blob and the header
	blobsPerPack = 5000
	uploads      = 3
	// A pack of trees is read whole and cached, so it is smaller.
	treePackBytes = 2 << 20
	// A backup that is cut short uploads at most this much of its work again.
	indexEvery = 2 * time.Minute
)

type handle struct {
	kind Kind
	id   ID
}

type openPack struct {
	data  []byte
	blobs []blob
}

// packer gathers blobs in packs, and uploads those in the background.
type packer struct {
	uploading sync.WaitGroup

	mu        sync.Mutex
	open      [2]openPack // by Kind
	pending   map[handle]bool
	slots     chan struct{} // one for each upload
	unindexed []pack
	indexedAt time.Time
	added     int64
	failure   error
}

// Scratch is the memory with which one goroutine saves blobs.
type Scratch struct{ compressed, sealed []byte }

// Has reports whether a blob is stored whole, or will be after Flush.
func (r *Repository) Has(kind Kind, id ID) bool {
	r.packer.mu.Lock()
	pending := r.packer.pending[handle{kind, id}] // first, since a blob enters the index before it leaves this
	r.packer.mu.Unlock()
	if pending {
		return true
	}
	number, _, in := r.index.find(kind, id)
	return number >= 0 && !in.damaged
}

// Save stores a blob whose SHA-256 is id, unless the repository has it. ctx must last until Flush.
func (r *Repository) Save(ctx context.Context, kind Kind, id ID, plain []byte, scratch *Scratch) error {
	if r.Has(kind, id) {
		return nil
	}
	b := blob{ID: id, Kind: kind}
	if scratch.compressed = encoder().EncodeAll(plain, scratch.compressed[:0]); len(scratch.compressed) < len(plain) {
		b.Plain, plain = uint32(len(plain)), scratch.compressed
	}
	scratch.sealed = r.key.seal(scratch.sealed[:0], plain)
	return r.addToPack(ctx, b, scratch.sealed)
}

func (r *Repository) addToPack(ctx context.Context, b blob, sealed []byte) error {
	p := &r.packer
	p.mu.Lock()
	if p.pending == nil {
		p.pending, p.slots, p.indexedAt = map[handle]bool{}, make(chan struct{}, uploads), time.Now()
	}
	if p.failure != nil || p.pending[handle{b.Kind, b.ID}] {
		defer p.mu.Unlock()
		return p.failure
	}
	p.pending[handle{b.Kind, b.ID}] = true
	open := &p.open[b.Kind]
	if b.Kind == DataBlob && cap(open.data) < packBytes && len(open.data)+len(sealed) >= minBuffer {
		open.data = append(packBuffers.take(packBytes)[:0], open.data...)
	}
	b.Offset, b.Length = uint32(len(open.data)), uint32(len(sealed))
	open.data, open.blobs = append(open.data, sealed...), append(open.blobs, b)
	var full openPack
	if len(open.data) >= packBytes || len(open.blobs) >= blobsPerPack ||
		b.Kind == TreeBlob && len(open.data) >= treePackBytes {
		full, *open = *open, openPack{}
	}
	p.mu.Unlock()
	return r.startUpload(ctx, full)
}

func (r *Repository) startUpload(ctx context.Context, full openPack) error {
	if len(full.blobs) == 0 {
		return nil
	}
	p := &r.packer
	p.slots <- struct{}{}
	p.uploading.Go(func() {
		defer func() { <-p.slots }()
		if err := r.upload(ctx, full); err != nil {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.failure = cmp.Or(p.failure, err)
		}
	})
	return context.Cause(ctx)
}

func (r *Repository) upload(ctx context.Context, full openPack) error {
	header := packHeader(full.blobs)
	data := binary.LittleEndian.AppendUint32(r.key.seal(full.data, header), uint32(len(header)+sealOverhead))
	defer packBuffers.give(data)
	stored := pack{id: sha256.Sum256(data), size: int64(len(data))}
	if err := r.Storage.Put(ctx, fileName(packsDir, stored.id), data); err != nil {
		return err
	}
	stored, err := r.index.add(stored, full.blobs)
	if err != nil {
		return err
	}
	p := &r.packer
	p.mu.Lock()
	for _, b := range full.blobs {
		delete(p.pending, handle{b.Kind, b.ID})
	}
	p.added, p.unindexed = p.added+stored.size, append(p.unindexed, stored)
	var due []pack
	if time.Since(p.indexedAt) > indexEvery {
		due, p.unindexed, p.indexedAt = p.unindexed, nil, time.Now()
	}
	p.mu.Unlock()
	return r.saveIndex(ctx, due)
}

// Flush durably stores and indexes all that has been saved. No Save may be running.
func (r *Repository) Flush(ctx context.Context) error {
	p := &r.packer
	for kind, open := range p.open {
		p.open[kind] = openPack{}
		if err := r.startUpload(ctx, open); err != nil {
			return err
		}
	}
	p.uploading.Wait()
	due := p.unindexed
	p.unindexed = nil
	// The packs from before a failure are indexed too, so that the next try need not upload them.
	return cmp.Or(p.failure, r.saveIndex(ctx, due))
}

// Added is the size of the packs that have been uploaded.
func (r *Repository) Added() int64 {
	r.packer.mu.Lock()
	defer r.packer.mu.Unlock()
	return r.packer.added
}

const compressedKind = 2 // is added to a Kind in a pack's header

func packHeader(blobs []blob) (header []byte) {
	for _, b := range blobs {
		if b.Plain == 0 {
			header = binary.LittleEndian.AppendUint32(append(header, byte(b.Kind)), b.Length)
		} else {
			header = binary.LittleEndian.AppendUint32(append(header, byte(b.Kind)+compressedKind), b.Length)
			header = binary.LittleEndian.AppendUint32(header, b.Plain)
		}
		header = append(header, b.ID[:]...)
	}
	return header
}

// packSize is the length of the pack that holds these blobs.
func packSize(blobs []blob) int64 {
	size := int64(len(packHeader(blobs))) + sealOverhead + headerLengthBytes
	for _, b := range blobs {
		size += int64(b.Length)
	}
	return size
}
