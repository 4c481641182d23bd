package engine

import (
	"cmp"
	"context"

	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/tree/rounds"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// DeleteStandby erases a standby.
func (e *Engine) DeleteStandby(id volume.ID) error { return e.eraseCopy(id, volume.Standby) }

// TrashStandby is TrashAsSpare for a standby. One that is not whole is erased.
func (e *Engine) TrashStandby(id volume.ID) error {
	return ignoreGone(e.change(id, catalog.Any, e.trashStandby))
}

// TrashPassedOver is TrashStandby for one that a failover has not used. It may have later data than the claim got, so
// it stays until someone purges it.
func (e *Engine) TrashPassedOver(id volume.ID) error {
	return ignoreGone(e.change(id, catalog.Any, e.trashPassedOver))
}

func (e *Engine) trashPassedOver(s *pool.Store, v *volume.Volume) error {
	if v.State != volume.Standby {
		return e.trashStandby(s, v)
	}
	journal, err := s.Disk.EnsureJournal(v.ID)
	if err != nil {
		return err
	}
	defer journal.Close()
	settled := &standby{e: e, store: s, volume: v, journal: journal}
	if err := rounds.Settle(s.Ctx, settled); err != nil {
		return err
	}
	if settled.State().Whole == nil {
		return e.remove(s, settled.volume)
	}
	return e.trashMarked(s, settled.volume, func(v *volume.Volume) bool {
		v.Diverged, v.KeepSeconds = true, volume.Forever
		return true
	})
}

func (e *Engine) trashStandby(s *pool.Store, v *volume.Volume) error {
	if v.State == volume.Standby && (v.Standby.Whole == nil || v.Standby.Applying) {
		return e.remove(s, v)
	}
	return e.trashMarked(s, v, func(v *volume.Volume) bool {
		markSpare(v)
		return v.State == volume.Standby
	})
}

// reviveSpare makes a standby of the copy that a move has left here, so that only the changes since then are sent. It
// stays whole until the first round is. If that fails the copy is in the trash, and the result is nil.
func (e *Engine) reviveSpare(
	ctx context.Context, disks []pool.Candidate, source *volume.Volume,
) (*pool.Store, *volume.Volume) {
	fits := func(c catalog.Cleanup) bool {
		v := c.Volume
		return v.Spare && v.Name == source.Name && v.Claim == source.Claim && v.Block == source.Block &&
			v.Backend == source.Backend && v.Size <= source.Size && !v.Adopted
	}
	for _, d := range disks {
		if d.Store == nil || d.Unfit != nil {
			continue
		}
		job := d.Store.Cleanups.Withdraw(fits)
		if job == nil {
			continue
		}
		old, v := job.Value.Volume, new(*job.Value.Volume)
		v.ID, v.Binding = volume.NewID(old.ID.Disk(), v.Name), nil
		v.Path = cmp.Or(v.FixedPath(), v.Path)
		// No primary knows this generation, and it has no token, so nothing fails over to it.
		v.Standby = &volume.StandbyCopy{Whole: &volume.Generation{ID: string(v.ID), Time: old.Since, Source: old.ID}}
		renamed, err := d.Store.Disk.RenameTrashed(old, v)
		if renamed {
			d.Store.PurgeLater(v, job.Value.Usage)
		} else {
			d.Store.Cleanups.Add(job)
		}
		if job = nil; err == nil {
			job = d.Store.WithdrawPurge(v.ID)
		}
		if job != nil {
			if revived, err := e.restore(ctx, d.Store, job, volume.Standby); err == nil {
				return d.Store, revived.Volume
			}
		}
	}
	return nil, nil
}

func (e *Engine) freeNameOfStandby(disks pool.Candidates, a IncomingRequest) error {
	switch s, v, err := e.findStandby(disks, a.Source.ID.Key()); {
	case v == nil:
		return err
	case a.substitute:
		return e.trashPassedOver(s, v)
	default:
		return e.trashStandby(s, v)
	}
}
