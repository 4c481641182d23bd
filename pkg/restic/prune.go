package restic

import (
	"cmp"
	"context"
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
	if err == nil {
		err = r.checkCopies(ctx, used)
	}
	if err != nil {
		return fmt.Errorf("nothing was pruned, since %w", err)
	}
	keep, rewrite, drop := planPrune(r.index, used)
	if len(rewrite)+len(drop) == 0 && !r.IsCluttered() && r.index.indexed == r.index.count {
		return r.removeUnindexed(ctx, nil)
	}
	// If there is no room to write packs again, those that are wholly unused still go. Else a full disk would stay so.
	var rewriteErr error
	for i := 0; i < len(rewrite) && rewriteErr == nil; i++ {
		rewriteErr = r.copyUsed(ctx, rewrite[i], used)
	}
	if rewriteErr = cmp.Or(rewriteErr, r.Flush(ctx)); rewriteErr != nil {
		keep, rewrite = append(keep, rewrite...), nil
	}
	for _, p := range rewrite {
		drop = append(drop, p.id)
	}
	return cmp.Or(rewriteErr, r.keepOnly(ctx, keep, drop))
}

// keepOnly replaces the index files that were loaded, and then removes packs.
func (r *Repository) keepOnly(ctx context.Context, keep []pack, drop []ID) error {
	if err := r.saveIndex(ctx, keep); err != nil {
		return err
	}
	if err := r.lock.check(ctx); err != nil {
		return err
	}
	if err := r.remove(ctx, indexDir, r.index.files); err != nil {
		return err
	}
	return r.removeUnindexed(ctx, drop)
}

// IsCluttered reports whether the index, as it was loaded, is in many small files or names packs that are missing.
func (r *Repository) IsCluttered() bool {
	x := r.index
	return len(x.files) > x.count/blobsPerIndexFile+maxSmallFiles || len(x.faults) > 0
}

// removeUnindexed removes these packs, and those that neither the index nor their own header explains.
func (r *Repository) removeUnindexed(ctx context.Context, packs []ID) error {
	for _, p := range r.index.unindexed {
		packs = append(packs, p.id)
	}
	if len(packs) == 0 {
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
	if err != nil {
		return nil, err
	}
	if len(damage) > 0 {
		return nil, fmt.Errorf("%w: put it back, or remove it", damage[0])
	}
	if err := r.RecoverIndex(ctx); err != nil {
		return nil, err
	}
	used := make([]bool, r.index.count)
	for _, s := range snapshots {
		if err := r.markUsed(ctx, s.Tree, used); err != nil {
			return nil, fmt.Errorf("%s cannot be read: %w", s.ID.Short(), err)
		}
	}
	r.trees.packs = nil // copying needs the memory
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

// checkCopies sees that no whole copy of a blob goes for one that is damaged. It reads the packs that are to stay, and
// marks every copy as used where all lie in damaged ones.
func (r *Repository) checkCopies(ctx context.Context, used []bool) error {
	x := r.index
	staying := map[ID]pack{}
	for number := range used {
		e := x.entry(number)
		switch chosen, _, in := x.find(e.kind(), e.id); {
		case chosen == number || !used[chosen]:
		case in.damaged:
			used[number] = true
		default:
			staying[in.id] = in
		}
	}
	for _, p := range staying {
		if err := r.withWhole(ctx, p, func([]byte) error { return nil }); err != nil {
			return err
		}
	}
	return nil
}

// withWhole calls use with a pack's content. It notes a pack that is damaged, so that the next prune works around it.
func (r *Repository) withWhole(ctx context.Context, p pack, use func(data []byte) error) error {
	data := packBuffers.take(int(p.size))
	defer packBuffers.give(data)
	if whole, err := r.readWhole(ctx, p, data); err != nil {
		return err
	} else if !whole {
		return cmp.Or(r.markDamaged(ctx, p.id), damagedError(p.id))
	}
	return use(data)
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
	return r.withWhole(ctx, p, func(data []byte) error {
		for number, b := range r.index.blobsOf(p) {
			if !used[number] {
				continue
			}
			if err := r.addToPack(ctx, b, data[b.Offset:][:b.Length]); err != nil {
				return err
			}
		}
		return nil
	})
}
