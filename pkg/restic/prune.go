package restic

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
)

const (
	// A pack that is partly in use is written again until unused blobs take at most this share.
	maxUnusedPercent = 10
	// Each backup ends with small packs and a small index file. Past this many of either, they are merged.
	maxSmallFiles = 32
	smallPack     = packBytes / 8
)

// Prune removes the blobs that no snapshot has. It needs an exclusive lock, and loads the index itself.
// It removes nothing if it cannot tell what some snapshot has.
func (r *Repository) Prune(ctx context.Context) error {
	used, err := r.usedBlobs(ctx)
	if err != nil {
		return fmt.Errorf("nothing was pruned, since %w", err)
	}
	x := r.index
	keep, rewrite, drop := planPrune(x, used)
	if len(rewrite)+len(drop) == 0 && !r.IsCluttered() {
		return r.removeUnindexed(ctx, nil)
	}
	for _, p := range rewrite {
		if err := r.copyUsed(ctx, p, used); err != nil {
			return cmp.Or(err, r.Flush(ctx))
		}
		drop = append(drop, p.id)
	}
	if err := r.Flush(ctx); err != nil {
		return err
	}
	if err := r.saveIndex(ctx, keep); err != nil {
		return err
	}
	if err := r.lock.check(ctx); err != nil {
		return err
	}
	if err := r.remove(ctx, indexDir, x.files); err != nil {
		return err
	}
	return r.removeUnindexed(ctx, drop)
}

// IsCluttered reports whether the index, as it was loaded, is in many small files or names packs that are missing.
func (r *Repository) IsCluttered() bool {
	x := r.index
	return len(x.files) > x.count/blobsPerIndexFile+maxSmallFiles || len(x.faults) > 0
}

// removeUnindexed removes these packs, and those that an interrupted run has left.
func (r *Repository) removeUnindexed(ctx context.Context, packs []ID) error {
	if packs = append(packs, r.index.unindexed...); len(packs) == 0 {
		return nil
	}
	if err := r.lock.check(ctx); err != nil {
		return err
	}
	if err := r.remove(ctx, packsDir, packs); err != nil {
		return err
	}
	marks, err := r.list(ctx, damagedDir)
	stays := func(id ID) bool { return !slices.Contains(packs, id) }
	return cmp.Or(err, r.remove(ctx, damagedDir, slices.DeleteFunc(marks, stays)))
}

// usedBlobs says of each entry of the index whether a snapshot needs it.
func (r *Repository) usedBlobs(ctx context.Context) ([]bool, error) {
	snapshots, damage, err := r.Snapshots(ctx)
	if err = cmp.Or(err, errors.Join(damage...)); err != nil {
		return nil, err
	}
	if err := r.LoadIndex(ctx); err != nil {
		return nil, err
	}
	used := make([]bool, r.index.count)
	for _, s := range snapshots {
		if err := r.markUsed(ctx, s.Tree, used); err != nil {
			return nil, fmt.Errorf("%s cannot be read: %w", s.ID.Short(), err)
		}
	}
	return used, nil
}

func (r *Repository) markUsed(ctx context.Context, tree ID, used []bool) error {
	if number, _, _ := r.index.find(TreeBlob, tree); number >= 0 {
		if used[number] {
			return nil
		}
		used[number] = true
	}
	return r.EachNode(ctx, tree, func(node *Node) error {
		for _, id := range node.Content {
			if number, _, _ := r.index.find(DataBlob, id); number >= 0 {
				used[number] = true
			} else if len(r.index.unindexed) > 0 { // one of those packs may have it
				return missingError(id)
			}
		}
		if node.Subtree == nil {
			return nil
		}
		return r.markUsed(ctx, *node.Subtree, used)
	})
}

func planPrune(x *index, used []bool) (keep, rewrite []pack, drop []ID) {
	type candidate struct {
		pack
		unused int64
	}
	var candidates []candidate
	var total, unused int64
	small := 0
	for _, p := range x.packs {
		c := candidate{pack: p}
		for number, b := range x.blobsOf(p) {
			if !used[number] {
				c.unused += int64(b.Length)
			}
		}
		switch {
		case !slices.Contains(used[p.first:p.first+p.count], true):
			drop = append(drop, p.id)
		case p.damaged:
			keep = append(keep, p)
		default:
			candidates, total, unused = append(candidates, c), total+p.size-c.unused, unused+c.unused
			if p.isSmall() {
				small++
			}
		}
	}
	slices.SortFunc(candidates, func(a, b candidate) int { return cmp.Compare(b.unused*a.size, a.unused*b.size) })
	for _, c := range candidates {
		if unused*100 > total*maxUnusedPercent || small > maxSmallFiles && c.isSmall() {
			rewrite, unused = append(rewrite, c.pack), unused-c.unused
		} else {
			keep = append(keep, c.pack)
		}
	}
	return keep, rewrite, drop
}

func (p pack) isSmall() bool { return p.size < smallPack && p.count < blobsPerPack/8 }

// copyUsed puts the blobs that are in use in new packs, still sealed.
func (r *Repository) copyUsed(ctx context.Context, p pack, used []bool) error {
	data := packBuffers.take(int(p.size))
	defer packBuffers.give(data)
	if whole, err := r.readWhole(ctx, p, data); err != nil {
		return err
	} else if !whole {
		return cmp.Or(r.markDamaged(ctx, p.id), damagedError(p.id))
	}
	for number, b := range r.index.blobsOf(p) {
		if !used[number] {
			continue
		}
		if err := r.addToPack(ctx, b, data[b.Offset:][:b.Length]); err != nil {
			return err
		}
	}
	return nil
}
