package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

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
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	var failure error
	committed := false
	for i, next := range slices.Backward(all) {
		marked, swap := *next.volume, shared
		swap.Draft, swap.Project, marked.Swap = next.draft.ID, next.draft.Project, &swap
		// Memory goes first: if the write fails it may still have landed.
		next.store.Set(&marked)
		next.marked, committed = true, i == 0
		if failure = next.store.Save(&marked); failure != nil {
			break
		}
	}
	if err = e.settleLocked(shared); !committed {
		return fmt.Errorf("nothing was replaced: %w", failure)
	}
	if err != nil {
		return fmt.Errorf("the data is not mounted until this has been mended, and is then all new or all old: %w", err)
	}
	return nil
}

// refresh fails if the draft can no longer take the volume's place.
func (next *staged) refresh() error {
	s := next.store
	now, err := s.Get(next.volume.ID, catalog.Mutable)
	if err != nil {
		return err
	}
	if now.Hard() && now.Size != next.draft.Size {
		return volume.ErrRefused.Errorf("claim %s grew while its new data was made: try again", now.Claim)
	}
	if _, err := s.Disk.Exists(now.Path); err != nil { // a swap cannot be given up once it has begun
		return volume.ErrRefused.Errorf("%s cannot be reached (%s): move away the link, file or mount on the way to it",
			s.HostPath(now), err.Error())
	}
	next.volume = now
	return nil
}

func (next *staged) checkSwappable() error {
	if err := next.refresh(); err != nil {
		return err
	}
	err := next.store.Detach(next.volume)
	if errors.Is(err, volume.ErrRefused) {
		return inUseError{err}
	}
	return err
}
