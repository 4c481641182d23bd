package restic

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
)

// Reading across a gap of this size costs less than another request.
const maxGap = 512 << 10

// Length gives the size of a data blob.
func (r *Repository) Length(id ID) (int, error) {
	number, e, _ := r.index.find(DataBlob, id)
	if number < 0 {
		return 0, missingError(id)
	}
	return e.blob().plainLength(), nil
}

func missingError(id ID) error {
	return fmt.Errorf("the repository is %w: it lacks blob %s", ErrDamaged, id.Short())
}

func damagedError(in ID) error {
	return fmt.Errorf("the file %s is %w", fileName(packsDir, in), ErrDamaged)
}

// readPack counts a pack that is missing or short as damaged.
func (r *Repository) readPack(ctx context.Context, id ID, into []byte, offset int64) error {
	err := r.Storage.ReadAt(ctx, fileName(packsDir, id), into, offset)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, io.ErrUnexpectedEOF) {
		return damagedError(id)
	}
	return err
}

// decode checks a blob and gives its content, which lies in sealed or in *buffer.
func (r *Repository) decode(b blob, sealed []byte, buffer *[]byte) (plain []byte, err error) {
	if plain, err = r.key.open(sealed); err == nil && b.Plain > 0 {
		*buffer, err = decoder().DecodeAll(plain, (*buffer)[:0])
		plain = *buffer
	}
	if err != nil || len(plain) != b.plainLength() || sha256.Sum256(plain) != b.ID {
		return nil, ErrDamaged
	}
	return plain, nil
}

// withAnyCopy is for a blob whose first copy has failed. It calls use with each copy, until that succeeds.
// The first is among them: read by itself, it may lie before the end of a pack that is cut short.
func (r *Repository) withAnyCopy(ctx context.Context, failed entry, use func(blob, []byte) error) error {
	x := r.index
	x.mu.RLock()
	var copies []entry
	for number := range x.count {
		if e := *x.entry(number); e.id == failed.id && e.kind() == failed.kind() {
			copies = append(copies, e)
		}
	}
	packs := x.packs
	x.mu.RUnlock()
	for _, e := range copies {
		sealed := make([]byte, e.length)
		err := r.readPack(ctx, packs[e.pack()].id, sealed, int64(e.offset))
		if err == nil {
			err = use(e.blob(), sealed)
		}
		if !errors.Is(err, ErrDamaged) {
			return err
		}
	}
	return damagedError(packs[failed.pack()].id)
}

// wanted is a blob, and its position in the list that a caller has asked for.
type wanted struct {
	entry
	position int
}

// span is blobs that one request reads.
type span struct {
	pack       ID
	start, end uint32
	blobs      []wanted
}

// Load calls use with the position and the checked content of each data blob, in any order and from several
// goroutines. It reads neighbours together, so a long list costs fewer requests.
func (r *Repository) Load(ctx context.Context, ids []ID, use func(position int, plain []byte) error) error {
	spans, err := r.spansOf(ids)
	if err != nil {
		return err
	}
	return inParallel(ctx, spans, func(ctx context.Context, s span) error { return r.loadSpan(ctx, s, use) })
}

func (r *Repository) spansOf(ids []ID) (spans []span, _ error) {
	all, packs := make([]wanted, len(ids)), map[int]ID{}
	for position, id := range ids {
		number, e, in := r.index.find(DataBlob, id)
		if number < 0 {
			return nil, missingError(id)
		}
		all[position], packs[e.pack()] = wanted{e, position}, in.id
	}
	slices.SortFunc(all, func(a, b wanted) int { return cmp.Or(a.pack()-b.pack(), cmp.Compare(a.offset, b.offset)) })
	for len(all) > 0 {
		s, count := span{pack: packs[all[0].pack()], start: all[0].offset, end: all[0].offset + all[0].length}, 1
		for _, w := range all[1:] {
			if w.pack() != all[0].pack() || w.offset > s.end+maxGap || w.offset >= s.start+packBytes {
				break
			}
			s.end, count = w.offset+w.length, count+1
		}
		s.blobs, all = all[:count], all[count:]
		spans = append(spans, s)
	}
	return spans, nil
}

func (r *Repository) loadSpan(ctx context.Context, s span, use func(int, []byte) error) error {
	data := packBuffers.take(int(s.end - s.start))
	defer packBuffers.give(data)
	readErr := r.readPack(ctx, s.pack, data, int64(s.start))
	if readErr != nil && !errors.Is(readErr, ErrDamaged) {
		return readErr
	}
	var plain, buffer []byte
	decode := func(b blob, sealed []byte) (err error) {
		plain, err = r.decode(b, sealed, &buffer)
		return err
	}
	for i, w := range s.blobs {
		repeated := i > 0 && w.id == s.blobs[i-1].id
		if !repeated && (readErr != nil || decode(w.blob(), data[w.offset-s.start:][:w.length]) != nil) {
			if err := r.withAnyCopy(ctx, w.entry, decode); err != nil {
				return err
			}
		}
		if err := cmp.Or(ctx.Err(), use(w.position, plain)); err != nil {
			return err
		}
	}
	return nil
}
