package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const trimSparesEvery = 10 * time.Second

// Trash describes the deleted volumes that can still be restored, the latest first.
func (e *Engine) Trash() (kept []Volume) {
	for s := range e.pool.Stores {
		for job := range s.Cleanups.All {
			if job.CanWithdraw() {
				kept = append(kept, describeWith(s, job.Value.Volume, job.Value.Usage))
			}
		}
	}
	slices.SortFunc(kept, func(a, b Volume) int { return cmp.Or(b.Since.Compare(a.Since), cmp.Compare(a.ID, b.ID)) })
	return kept
}

// trimSpares frees room for soft volumes, which ask for none before they take it.
func (e *Engine) trimSpares() {
	for s := range e.pool.Stores {
		s.Space.TrimSpares()
	}
}

// Purge ends a deleted volume's time in the trash. Its files are erased in the background.
func (e *Engine) Purge(id volume.ID) error {
	return e.locked(id, e.locks.Try, func(s *pool.Store) error {
		if _, err := s.Get(id, catalog.InService); err == nil {
			return volume.ErrRefused.Errorf("volume %s is not in the trash: delete its claim first", id)
		}
		job := s.WithdrawPurge(id)
		if job == nil {
			return nil
		}
		v := catalog.WithState(job.Value.Volume, volume.Purging)
		if err := s.Disk.SetTrashState(v); err != nil {
			s.Cleanups.Add(job)
			return err
		}
		s.PurgeLater(v, job.Value.Usage)
		klog.InfoS("Purged volume", "volume", id, "claim", v.Claim.String())
		return nil
	})
}

// Restore makes a volume in the trash ready again, at its old path if that is free.
// One that has left its name to a successor's standby, or to a failover, gets another name and id.
func (e *Engine) Restore(ctx context.Context, id volume.ID) (restored Volume, err error) {
	if id, err = e.renameIfSucceeded(id); err != nil {
		return restored, err
	}
	err = e.locked(id, e.locks.Try, func(s *pool.Store) error {
		v, err := s.Lookup(id.Key())
		switch {
		case err != nil:
			return err
		case v != nil && v.ID != id:
			return volume.ErrRefused.Errorf("volume %s has taken the name %q: delete that one first", v.ID, v.Name)
		case v != nil && v.State == volume.Ready:
			restored = describe(s, v)
			return s.Disk.SetState(v)
		case v != nil && v.State.Moving():
			return catalog.MovingError(v)
		case v != nil && v.State == volume.Standby:
			return keptError(v)
		case v != nil && v.Replaced != nil:
			return catalog.ReplacingError(v)
		case v != nil: // its deletion was cut short
			if err := e.remove(s, v); err != nil {
				return err
			}
		}
		job := s.WithdrawPurge(id)
		if job == nil {
			return volume.ErrNotFound.Errorf("volume %s is not in the trash of node %s: `%s` lists what is", id,
				e.options.Node, e.options.Command("trash"))
		}
		restored, err = e.restore(ctx, s, job, volume.Ready)
		return err
	})
	return restored, err
}

// renameIfSucceeded takes no lock: whoever has withdrawn the purge has the volume.
func (e *Engine) renameIfSucceeded(id volume.ID) (volume.ID, error) {
	s, err := e.pool.Acquire(id)
	if err != nil {
		return id, err
	}
	defer s.Release()
	named, _ := s.Lookup(id.Key()) // Restore reports damage
	if named != nil && named.ID == id {
		return id, nil
	}
	job := s.WithdrawPurge(id)
	if job == nil {
		return id, nil
	}
	old := job.Value.Volume
	if !old.Diverged && (named == nil || named.Standby == nil) {
		s.Cleanups.Add(job)
		return id, nil
	}
	v := new(*old)
	v.Name = fmt.Sprintf("%.80s-old-%.8s", old.Name, volume.NewDiskID())
	v.ID, v.Diverged, v.MadeParents = volume.NewID(id.Disk(), v.Name), false, 0
	v.Path = cmp.Or(v.FixedPath(), volume.DirectoryName(v.Name, v.Claim))
	if v.Binding != nil {
		v.Binding = new(*v.Binding)
		v.Binding.VolumeName = ""
	}
	renamed, err := s.Disk.RenameTrashed(old, v)
	if renamed {
		s.PurgeLater(v, job.Value.Usage)
	} else {
		s.Cleanups.Add(job)
	}
	return v.ID, err
}

// restore keeps the state "deleting" until its last step, so that a crash puts the volume back in the trash.
func (e *Engine) restore(ctx context.Context, s *pool.Store, job *catalog.Job, to volume.State) (Volume, error) {
	v := new(*job.Value.Volume)
	class, err := volume.ParseClass(v.Parameters)
	if err == nil && v.Spare && v.KeepSeconds == volume.SpareSeconds {
		v.KeepSeconds = class.KeepSeconds
	}
	if v.Spare, v.Replaced, v.Guarded = false, nil, false; to != volume.Standby {
		v.Standby = nil
	}
	err = errors.Join(s.CheckBackend(v), s.Disk.CheckTrashed(v), e.ClearNew(v.ID))
	if err == nil {
		if err = e.claimFreePath(ctx, s, v); errors.Is(err, volume.ErrRefused) && v.FixedPath() == "" {
			v.Path, v.MadeParents = volume.DirectoryName(v.Name, v.Claim), 0
			err = e.claimFreePath(ctx, s, v)
		}
	}
	if err != nil {
		s.Cleanups.Add(job)
		return Volume{}, err
	}
	s.Update(v, func(e *catalog.Entry) { e.Usage = job.Value.Usage })
	if err := reserveRestored(s, v); err != nil {
		s.Forget(v)
		s.Cleanups.Add(job)
		return Volume{}, err
	}
	defer s.Update(v, func(e *catalog.Entry) { e.GrowingTo = 0 })
	ready := catalog.WithState(v, to)
	if err = s.Disk.Revive(v); err == nil {
		err = s.SaveState(ready)
	}
	if err != nil {
		if e.remove(s, v) != nil {
			e.removeLater(s, v)
		}
		return Volume{}, err
	}
	s.Remeasure(ready)
	klog.InfoS("Restored volume", "volume", v.ID, "claim", v.Claim.String(), "path", s.HostPath(v))
	return describe(s, ready), nil
}

// claimFreePath makes v the owner of its path, if no volume owns that and nothing lies there.
func (e *Engine) claimFreePath(ctx context.Context, s *pool.Store, v *volume.Volume) error {
	if err := e.checkFreePath(ctx, s, v); err != nil {
		return err
	}
	return s.Claim(v)
}

// reserveRestored takes back the room that a hard volume gave up in the trash, as its entry's GrowingTo.
func reserveRestored(s *pool.Store, v *volume.Volume) error {
	if !v.Hard() {
		return nil
	}
	if use, err := s.Backend(v).Measure(s.Trashed(v), catalog.NoWalk); err == nil {
		s.Update(v, func(e *catalog.Entry) { e.Usage.Use = use })
	}
	done, err := s.Space.ReserveSize(v, v.Size, func(freed int64) error {
		room := s.Space.HardRoom(freed)
		if needs := s.Node.Backends.Footprint(v, v.Size) - s.Entry(v).Usage.Taken; needs > room {
			return volume.ErrNoSpace.Errorf("volume %s stays in the trash: its hard size needs %s more, and disk %s "+
				"on node %s has room for %s%s. Free space there, and try again",
				v.ID, volume.FormatBytes(needs), s.Disk.Path(), s.Node.Name, volume.FormatBytes(room),
				volume.KeptFreeNote(s.Space.KeptFree(true)))
		}
		return nil
	})
	if err == nil {
		done()
		s.Space.SyncQuotas()
	}
	return err
}
