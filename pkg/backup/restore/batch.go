package restore

import (
	"cmp"
	"slices"
	"sort"
	"sync/atomic"

	"github.com/localpath-csi/localpath-csi/pkg/restic"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
)

// The larger a batch, the fewer requests it takes to read blobs that later backups have scattered.
const (
	batchBlobs = 1 << 15
	batchFiles = 1 << 10
)

// file is being filled.
type file struct {
	to     *mirror.TargetFile
	attrs  *mirror.Attrs // nil for an image
	holes  [][2]int64
	closed atomic.Bool
}

func (f *file) close() {
	if !f.closed.Swap(true) {
		f.to.Close()
	}
}

// eachExtent calls data with the parts of [start, end) that lie in no hole.
func (f *file) eachExtent(start, end int64, data func(start, end int64) error) error {
	first := sort.Search(len(f.holes), func(i int) bool { return f.holes[i][1] > start })
	for _, hole := range f.holes[first:] {
		if hole[0] >= end {
			break
		}
		if hole[0] > start {
			if err := data(start, hole[0]); err != nil {
				return err
			}
		}
		start = max(start, hole[1])
	}
	if start < end {
		return data(start, end)
	}
	return nil
}

// batch is blobs to write, and the files that are whole after that.
type batch struct {
	ids    []restic.ID
	places []place
	whole  []*file
}

type place struct {
	file   *file
	offset int64
}

func (r *restorer) queue(f *file, node *restic.Node) error {
	r.open = append(r.open, f)
	var offset int64
	for _, id := range node.Content {
		length, err := r.from.Length(id)
		if err != nil {
			return err
		}
		needed := false
		_ = f.eachExtent(offset, offset+int64(length), func(int64, int64) error { needed = true; return nil })
		if needed {
			r.batch.ids, r.batch.places = append(r.batch.ids, id), append(r.batch.places, place{f, offset})
		}
		if offset += int64(length); offset > node.Size {
			break
		}
		if len(r.batch.ids) >= batchBlobs {
			if err := r.send(); err != nil {
				return err
			}
		}
	}
	if offset != node.Size {
		return malformed(node)
	}
	if r.batch.whole = append(r.batch.whole, f); len(r.batch.whole) < batchFiles {
		return nil
	}
	return r.send()
}

func (r *restorer) send() error {
	select {
	case r.batches <- r.batch:
		r.batch, r.open = &batch{}, slices.DeleteFunc(r.open, func(f *file) bool { return f.closed.Load() })
		return nil
	case <-r.ctx.Done():
		return r.ctx.Err()
	}
}

func (r *restorer) writeBatches() error {
	for b := range r.batches {
		if err := r.from.Load(r.ctx, b.ids, func(position int, plain []byte) error {
			return r.write(b.places[position], plain)
		}); err != nil {
			return err
		}
		for _, f := range b.whole {
			if f.attrs != nil {
				if err := cmp.Or(r.ctx.Err(), f.to.Finish(f.attrs)); err != nil {
					return err
				}
			}
			f.close()
		}
	}
	return nil
}

func (r *restorer) write(at place, plain []byte) error {
	return at.file.eachExtent(at.offset, at.offset+int64(len(plain)), func(start, end int64) error {
		for chunk := range slices.Chunk(plain[start-at.offset:end-at.offset], mirror.ChunkBytes) {
			if err := at.file.to.Patch(chunk, start); err != nil {
				return err
			}
			start += int64(len(chunk))
			r.progress(int64(len(chunk)))
		}
		return nil
	})
}
