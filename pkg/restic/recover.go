package restic

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"sync"
)

const (
	headerLengthBytes = 4
	maxHeaderBytes    = 16 << 20 // as in restic
)

// RecoverIndex is LoadIndex for a reader, and for Prune. It adds the packs that no index file names, from their own
// headers, so that the loss of an index file loses no data. A backup must not count on those: restic would prune them.
func (r *Repository) RecoverIndex(ctx context.Context) error {
	if err := r.LoadIndex(ctx); err != nil {
		return err
	}
	x := r.index
	var mu sync.Mutex
	var unreadable []pack
	err := inParallel(ctx, x.unindexed, func(ctx context.Context, p pack) error {
		blobs, err := r.readHeader(ctx, p)
		if err == nil {
			_, err = x.add(p, blobs)
		}
		if !errors.Is(err, ErrDamaged) {
			return err
		}
		mu.Lock()
		defer mu.Unlock()
		unreadable = append(unreadable, p)
		return nil
	})
	x.unindexed = unreadable
	return err
}

// isRecovered reports whether no index file has an entry.
func (x *index) isRecovered(number int) bool { return number >= x.indexed }

func (r *Repository) readHeader(ctx context.Context, p pack) ([]blob, error) {
	var length [headerLengthBytes]byte
	end := p.size - headerLengthBytes
	if end < 0 {
		return nil, ErrDamaged
	}
	if err := r.readPack(ctx, p.id, length[:], end); err != nil {
		return nil, err
	}
	size := int64(binary.LittleEndian.Uint32(length[:]))
	if size < sealOverhead || size > min(end, maxHeaderBytes) {
		return nil, ErrDamaged
	}
	sealed := make([]byte, size)
	if err := r.readPack(ctx, p.id, sealed, end-size); err != nil {
		return nil, err
	}
	header, err := r.key.open(sealed)
	if err != nil {
		return nil, err
	}
	if blobs := parseHeader(header); slices.Equal(packHeader(blobs), header) && packSize(blobs) == p.size {
		return blobs, nil
	}
	return nil, ErrDamaged
}

// parseHeader undoes packHeader, up to the first entry that is cut short.
func parseHeader(header []byte) (blobs []blob) {
	for offset := uint32(0); len(header) > 0; {
		b, idAt := blob{Kind: Kind(header[0] % compressedKind), Offset: offset}, 1+4
		compressed := header[0] >= compressedKind
		if compressed {
			idAt += 4
		}
		if len(header) < idAt+len(b.ID) {
			break
		}
		if b.Length, b.ID = binary.LittleEndian.Uint32(header[1:]), ID(header[idAt:]); compressed {
			b.Plain = binary.LittleEndian.Uint32(header[1+4:])
		}
		blobs, header, offset = append(blobs, b), header[idAt+len(b.ID):], offset+b.Length
	}
	return blobs
}
