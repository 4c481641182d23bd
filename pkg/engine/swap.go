package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// replacedSeconds is the least time for which replaced data stays in the trash.
const replacedSeconds = 7 * 24 * 60 * 60

// lockAll goes by the order of ids.
func (e *Engine) lockAll(ids []volume.ID, lock lockFunc) (unlock func(), err error) {
	var unlocks []func()
	unlock = func() {
		for _, unlock := range unlocks {
			unlock()
		}
	}
	for _, id := range slices.Sorted(slices.Values(ids)) {
		next, err := lock(task.Volume, id.Key())
		if err != nil {
			unlock()
			return nil, err
		}
		unlocks = append(unlocks, next)
	}
	return unlock, nil
}

// swap gives each volume its volume.Swap, and then settles them.
func (e *Engine) swap(ctx context.Context, all []*staged) error {
	shared := volume.Swap{Token: string(volume.NewDiskID())}
	for _, next := range all {
		shared.Group = append(shared.Group, next.volume.ID)
	}
	unlock, err := e.lockAll(shared.Group, func(kind task.Kind, key string) (func(), error) {
		return e.locks.Wait(ctx, kind, key)
	})
	if err != nil {
		return err
	}
	defer unlock()
	for _, next := range all {
		if err := next.checkSwappable(); err != nil {
			return err
		}
	}
	var failure error
	committed := false
	for i, next := range slices.Backward(all) {
		marked, swap := *next.volume, shared
		swap.Draft, swap.Project, marked.Swap = next.draft.ID, next.draft.Project, &swap
		// Memory goes first: if the write fails it may still have landed.
		next.store.Set(&marked)
		next.marked, committed = true, i == 0
		e.unsettled.Store(marked.ID, nil)
		if failure = next.store.Save(&marked); failure != nil {
			break
		}
	}
	if err = e.settleLocked(shared); !committed {
		return fmt.Errorf("nothing was replaced: %w", failure)
	}
	if err != nil {
		return fmt.Errorf("the data will be replaced once this has been mended, and is not mounted until then: %w", err)
	}
	return nil
}

func (next *staged) checkSwappable() error {
	now, err := next.store.Get(next.volume.ID, catalog.Mutable)
	if err != nil {
		return err
	}
	if now.Hard() && now.Size != next.draft.Size {
		return volume.ErrRefused.Errorf("claim %s grew while its new data was made: try again", now.Claim)
	}
	next.volume = now
	if err = next.store.Detach(now); errors.Is(err, volume.ErrRefused) {
		return inUseError{err}
	}
	return err
}

// settleSwaps finishes or undoes the swaps that a restart or a failure has left.
func (e *Engine) settleSwaps() {
	for key := range e.unsettled.Range {
		if id, ok := key.(volume.ID); ok {
			if err := e.settle(id); err != nil && !errors.Is(err, volume.ErrBusy) {
				klog.ErrorS(err, "Cannot finish replacing a volume's data yet", "volume", id)
			}
		}
	}
}

func (e *Engine) settle(id volume.ID) error {
	if _, unsettled := e.unsettled.Load(id); !unsettled {
		return nil
	}
	var swap *volume.Swap
	if err := e.pool.With(id, catalog.Any, func(_ *pool.Store, v *volume.Volume) error {
		swap = v.Swap
		return nil
	}); err != nil || swap == nil {
		return err
	}
	unlock, err := e.lockAll(swap.Group, e.locks.Try)
	if err != nil {
		return err
	}
	defer unlock()
	return e.settleLocked(*swap)
}

// settleLocked needs the disks of the whole group. The first volume goes last, since it says what the others must do.
func (e *Engine) settleLocked(swap volume.Swap) error {
	ifMarked := func(id volume.ID, do func(*pool.Store, *volume.Volume) error) error {
		var failure error
		err := e.pool.With(id, catalog.Any, func(s *pool.Store, v *volume.Volume) error {
			if v.Swap != nil && v.Swap.Token == swap.Token {
				failure = do(s, v)
			}
			return nil
		})
		if errors.Is(err, volume.ErrNotFound) { // no marked volume is deleted, so its disk has been given up
			return nil
		}
		return errors.Join(err, failure)
	}
	step := e.undoSwap
	if err := ifMarked(swap.Group[0], func(s *pool.Store, v *volume.Volume) error {
		step = e.finishSwap
		return s.Save(v) // its first write may have failed
	}); err != nil {
		return err
	}
	for _, id := range slices.Backward(swap.Group) {
		if err := ifMarked(id, step); err != nil {
			return err
		}
	}
	return nil
}

func (e *Engine) clearSwap(s *pool.Store, v *volume.Volume, project uint32) error {
	cleared := *v
	cleared.Swap, cleared.Project = nil, project
	err := s.Save(&cleared)
	if err == nil {
		e.unsettled.Delete(v.ID)
		s.Remeasure(&cleared)
	}
	return err
}

func (e *Engine) undoSwap(s *pool.Store, v *volume.Volume) error {
	draft, err := s.Lookup(v.Swap.Draft.Key())
	if err != nil {
		return err
	}
	if err = e.clearSwap(s, v, v.Project); err == nil && draft != nil {
		e.removeLater(s, draft)
	}
	return err
}

// finishSwap can be repeated after any failure. The draft's record becomes that of the old data.
func (e *Engine) finishSwap(s *pool.Store, v *volume.Volume) error {
	old, err := s.Lookup(v.Swap.Draft.Key())
	if err != nil {
		return err
	}
	if old != nil {
		old = catalog.WithState(old, volume.Deleting)
		old.Project, old.Replaced = v.Project, &volume.Replaced{Volume: v.ID, Token: v.Swap.Token}
		if old.KeepSeconds = v.KeepSeconds; old.KeepSeconds != volume.Forever {
			old.KeepSeconds = max(old.KeepSeconds, replacedSeconds)
		}
		if err := s.Save(old); err != nil {
			return err
		}
		if err := s.Disk.Exchange(v, old); err != nil {
			return err
		}
		usage := s.Entry(v).Usage
		s.Update(old, func(entry *catalog.Entry) { entry.Usage = usage })
		if err := e.moveToTrash(s, old); err != nil {
			return err
		}
	}
	if err := e.clearSwap(s, v, v.Swap.Project); err != nil {
		return err
	}
	s.Space.SyncQuotas()
	klog.InfoS("Replaced a volume's data", "volume", v.ID, "claim", v.Claim.String(), "trashed", v.Swap.Draft)
	return nil
}
