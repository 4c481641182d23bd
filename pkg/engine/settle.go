package engine

import (
	"errors"
	"slices"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// replacedSeconds is the least time for which replaced data stays in the trash.
const replacedSeconds = 7 * 24 * 60 * 60

// settleSwaps finishes or undoes the swaps that a restart or a failure has left.
func (e *Engine) settleSwaps() {
	for _, v := range e.list(func(v *volume.Volume) bool { return v.Swap != nil }) {
		if _, err := e.settle(v.ID); err != nil && !errors.Is(err, volume.ErrBusy) {
			klog.ErrorS(err, "Cannot finish replacing a volume's data yet", "volume", v.ID)
		}
	}
}

// settle finishes or undoes a volume's swap, and reports whether it had one.
func (e *Engine) settle(id volume.ID) (had bool, _ error) {
	var swap *volume.Swap
	if err := e.pool.With(id, catalog.Any, func(_ *pool.Store, v *volume.Volume) error {
		swap = v.Swap
		return nil
	}); err != nil || swap == nil {
		return false, err
	}
	unlock, err := e.lockAll(swap.Group, e.locks.TryUpdate)
	if err != nil {
		return true, err
	}
	defer unlock()
	return true, e.settleLocked(*swap)
}

// swapping is a volume that has a Swap.
type swapping struct {
	store  *pool.Store
	volume *volume.Volume
	draft  *volume.Volume // nil once it is the record of the old data, in the trash
}

func (m swapping) hasBegun() bool { return m.draft == nil || m.draft.State == volume.Deleting }

// settleLocked needs the disks and the records of the whole group. The first volume loses its Swap last, since that
// says what the others must do. If its disk has been given up, they go on only if one of them has begun.
func (e *Engine) settleLocked(swap volume.Swap) error {
	var members []swapping
	for _, id := range slices.Backward(swap.Group) {
		m, err := e.findSwapping(id, swap.Token)
		if m.store != nil {
			defer m.store.Release()
		}
		if err != nil {
			return err
		}
		if m.volume != nil {
			members = append(members, m)
		}
	}
	if len(members) == 0 {
		return nil
	}
	steps := []func(swapping) error{e.exchange, finishSwap}
	if first := members[len(members)-1]; first.volume.ID == swap.Group[0] {
		if err := first.store.Save(first.volume); err != nil { // its first write may have failed
			return err
		}
	} else if !slices.ContainsFunc(members, swapping.hasBegun) {
		steps = []func(swapping) error{e.undoSwap}
	}
	for _, step := range steps {
		for _, m := range members {
			if err := step(m); err != nil {
				return err
			}
		}
	}
	return nil
}

// findSwapping gives no volume for one that has no part in the swap now. The caller releases any store.
func (e *Engine) findSwapping(id volume.ID, token string) (m swapping, err error) {
	var v *volume.Volume
	if m.store, err = e.pool.Acquire(id); err == nil {
		v, err = m.store.Get(id, catalog.Any)
	}
	switch {
	case errors.Is(err, pool.ErrOtherDisk) && !e.pool.ForgetsAtReboot():
		return m, volume.ErrOffline.Errorf("data is being replaced together with that of volume %s: "+
			"put disk %s back in node %s", id, id.Disk(), e.options.Node)
	case errors.Is(err, volume.ErrNotFound): // it was deleted without a Swap, or its disk has been given up
		return m, nil
	case err != nil || v.Swap == nil || v.Swap.Token != token:
		return m, err
	}
	m.volume = v
	m.draft, err = m.store.Lookup(v.Swap.Draft.Key())
	return m, err
}

func (e *Engine) undoSwap(m swapping) error {
	cleared := *m.volume
	cleared.Swap = nil
	err := m.store.Save(&cleared)
	if err == nil && e.remove(m.store, m.draft) != nil {
		e.removeLater(m.store, m.draft)
	}
	return err
}

// exchange can be repeated after any failure. The draft's record becomes that of the old data.
func (e *Engine) exchange(m swapping) error {
	if m.draft == nil {
		return nil
	}
	s, v, old := m.store, m.volume, catalog.WithState(m.draft, volume.Deleting)
	old.Claim, old.Size, old.Requested, old.Project = v.Claim, v.Size, v.Requested, v.Project
	old.Replaced = &volume.Replaced{Volume: v.ID, Token: v.Swap.Token}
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
	return e.moveToTrash(s, old)
}

func finishSwap(m swapping) error {
	s, v, swap := m.store, new(*m.volume), m.volume.Swap
	v.Swap, v.Project = nil, swap.Project
	if err := s.Save(v); err != nil {
		return err
	}
	if !v.Hard() {
		s.Update(v, func(entry *catalog.Entry) { entry.Usage = catalog.Usage{} })
	}
	s.Remeasure(v)
	s.Space.SyncQuotas()
	klog.InfoS("Replaced a volume's data", "volume", v.ID, "claim", v.Claim.String(), "trashed", swap.Draft)
	return nil
}

// awaitsSwap reports whether a record is a draft that a Swap names, or may name in a record that cannot be read.
func awaitsSwap(s *pool.Store, draft *volume.Volume) bool {
	if draft.Replaced == nil || !draft.Replaced.Volume.Valid() {
		return false
	}
	v, err := s.Lookup(draft.Replaced.Volume.Key())
	return err != nil || v != nil && v.Swap != nil && v.Swap.Draft == draft.ID
}

// checkNoSwap refuses a volume that has a Swap, and the draft of a Replace.
func checkNoSwap(v *volume.Volume) error {
	if v.Swap != nil || v.Replaced != nil && v.State != volume.Ready {
		return catalog.ReplacingError(v)
	}
	return nil
}
