package restic

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"slices"
	"sync"
)

// Findings are what Verify has found.
type Findings struct {
	Faults  []string // one for each file that is missing or damaged
	Damaged []ID     // the snapshots that cannot be restored whole
	packs   []ID
}

// Verify reads every pack, checks every blob, and finds the snapshots that lack one. It loads the index itself, and
// writes nothing. progress is called from several goroutines.
func (r *Repository) Verify(
	ctx context.Context, snapshots []Snapshot, progress func(bytes, total int64),
) (found Findings, _ error) {
	if err := r.RecoverIndex(ctx); err != nil {
		return found, err
	}
	var total int64
	for _, p := range r.index.packs {
		total += p.size
	}
	var mu sync.Mutex
	whole := make([]bool, r.index.count) // by the entry that the index finds, if any copy is
	found.Faults = r.index.faults
	if err := inParallel(ctx, r.index.packs, func(ctx context.Context, p pack) error {
		good, intact, err := r.checkPack(ctx, p)
		progress(p.size, total)
		mu.Lock()
		defer mu.Unlock()
		for _, b := range good {
			number, _, _ := r.index.find(b.kind, b.id)
			whole[number] = true
		}
		if !intact {
			found.Faults, found.packs = append(found.Faults, damagedError(p.id).Error()), append(found.packs, p.id)
		}
		return err
	}); err != nil {
		return found, err
	}
	slices.Sort(found.Faults)
	c := &treeChecker{Repository: r, whole: whole, checked: map[ID]error{}}
	for _, s := range snapshots {
		if err := c.check(ctx, s.Tree); errors.Is(err, ErrDamaged) {
			found.Damaged = append(found.Damaged, s.ID)
		} else if err != nil {
			return found, err
		}
	}
	if c.needsRecovered {
		found.Faults = append(found.Faults,
			"an index file is lost: restic needs it, and the next prune writes it again")
	}
	return found, nil
}

// readWhole fills data with a pack, and reports whether that is as it was written.
func (r *Repository) readWhole(ctx context.Context, p pack, data []byte) (bool, error) {
	if err := r.readPack(ctx, p.id, data, 0); errors.Is(err, ErrDamaged) {
		clear(data)
	} else if err != nil {
		return false, err
	}
	return sha256.Sum256(data) == p.id, nil
}

func (r *Repository) checkPack(ctx context.Context, p pack) (good []handle, intact bool, err error) {
	data := packBuffers.take(int(p.size))
	defer packBuffers.give(data)
	if intact, err = r.readWhole(ctx, p, data); err != nil {
		return nil, false, err
	}
	var buffer []byte
	for _, b := range r.index.blobsOf(p) {
		switch {
		case int64(b.Offset)+int64(b.Length) > p.size:
			err = ErrDamaged
		case b.Kind == TreeBlob: // a treeChecker reads it
			_, err = r.key.open(data[b.Offset:][:b.Length])
		default:
			_, err = r.decode(b, data[b.Offset:][:b.Length], &buffer)
		}
		if err == nil {
			good = append(good, handle{b.Kind, b.ID})
		}
	}
	return good, intact && len(good) == p.count, nil
}

// treeChecker finds out whether all that a tree names is whole.
type treeChecker struct {
	*Repository
	whole          []bool
	checked        map[ID]error
	needsRecovered bool
}

func (c *treeChecker) find(kind Kind, id ID) int {
	number, _, _ := c.index.find(kind, id)
	c.needsRecovered = c.needsRecovered || c.index.isRecovered(number)
	return number
}

func (c *treeChecker) check(ctx context.Context, tree ID) error {
	if err, known := c.checked[tree]; known {
		return err
	}
	c.find(TreeBlob, tree)
	c.checked[tree] = c.EachNode(ctx, tree, func(node *Node) error {
		for _, id := range node.Content {
			if number := c.find(DataBlob, id); number < 0 || !c.whole[number] {
				return ErrDamaged
			}
		}
		if node.Subtree == nil {
			return nil
		}
		return c.check(ctx, *node.Subtree)
	})
	return c.checked[tree]
}

// NoteDamage makes later backups store again what lies in the damaged packs. That also mends the older snapshots which
// have the same blobs.
func (r *Repository) NoteDamage(ctx context.Context, found Findings) (err error) {
	for _, id := range found.packs {
		err = cmp.Or(err, r.markDamaged(ctx, id))
	}
	return err
}

func (r *Repository) markDamaged(ctx context.Context, id ID) error {
	return r.Storage.Put(ctx, fileName(damagedDir, id), nil)
}
