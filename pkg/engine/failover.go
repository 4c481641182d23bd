package engine

import (
	"context"
	"errors"
	"slices"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/host/pause"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// CreateSubstitute makes the Arrived copy of a failover from a backup, or with nil an empty one. Source describes the
// lost volume as far as the cluster knows it. Called again, it gives the same volume.
func (e *Engine) CreateSubstitute(ctx context.Context, a IncomingRequest, b *Backup) (Volume, error) {
	if a.substitute = true; b != nil {
		a.UsedBytes, a.Source = b.Point.Bytes, new(*a.Source)
		a.Source.History = volume.History{Line: b.Line, Backups: volume.Run{Time: b.Point.Time, Group: b.Point.Group}}
	}
	for _, v := range e.Moving() { // a restore that was cut short starts again
		if v.State == volume.Incoming && v.Move == a.Move && v.Source == a.Source.ID {
			if err := e.DeleteIncoming(v.ID); err != nil {
				return Volume{}, err
			}
		}
	}
	made, err := e.CreateIncoming(ctx, a)
	if err != nil || made.State != volume.Incoming {
		return made, err
	}
	err = e.change(made.ID, catalog.Any, func(s *pool.Store, v *volume.Volume) (err error) {
		write := func(context.Context, tree.Place, func(int64, bool) error) error { return nil }
		if b != nil {
			write, err = b.Write, b.Point.CheckFits(v.Size, v.Hard(), v.Block)
		}
		if err == nil {
			err = fillDraft(ctx, s, v, fillWith(write))
		}
		if err != nil {
			return e.abort(ctx, s, v, err)
		}
		made, err = e.finish(ctx, s, v)
		return err
	})
	return made, err
}

// Supersede fences a volume whose place a failover takes, and marks it as Diverged.
func (e *Engine) Supersede(id volume.ID) error {
	return e.change(id, catalog.InService, func(s *pool.Store, v *volume.Volume) error {
		if v.Diverged {
			return s.Save(v) // the last try may have failed
		}
		fenced := catalog.WithState(v, volume.Fenced)
		fenced.Diverged = true
		s.Set(fenced) // memory goes first, so that it mounts no more even if the disk takes no write
		e.interruptCaptures(id)
		klog.InfoS("A failover takes the place of a volume", "volume", id, "claim", v.Claim.String())
		return s.Save(fenced)
	})
}

// Targets lists where a volume is mounted. It works without the volume's disk.
func (e *Engine) Targets(ids ...volume.ID) (map[volume.ID][]string, error) {
	targets, err := e.state.Targets(ids)
	for _, id := range ids {
		// A pod from before an adoption has a mount that the driver has not made.
		if v, failure := e.Get(id); failure == nil && v.Adopted {
			more, failure := e.MountPoints(id)
			targets[id], err = append(targets[id], more...), errors.Join(err, failure)
		}
	}
	return targets, err
}

// StopWriters kills the processes of a volume's pods, and gives nil once none is left. It works without the disk.
func (e *Engine) StopWriters(id volume.ID) error {
	targets, err := e.Targets(id)
	if pods := slices.DeleteFunc(targets[id], func(t string) bool { return !pause.IsPodMount(t) }); len(pods) > 0 {
		return errors.Join(err, e.captures.Pauser.Kill(pods))
	}
	return err
}

// Permit lets the pods of a volume run until a time.
type Permit = pause.Permit

// Guard replaces all permits. Pods whose permit has run out are frozen, even if the driver is dead by then.
func (e *Engine) Guard(permits map[string]Permit) error { return e.captures.Pauser.Guard(permits) }

// SetGuarded durably sets volume.Volume.Guarded.
func (e *Engine) SetGuarded(id volume.ID, guarded bool) error {
	if v, err := e.Get(id); err != nil || v.Guarded == guarded {
		return err
	}
	return e.update(id, catalog.Mutable, func(v *volume.Volume) { v.Guarded = guarded })
}

// IsDeleted reports whether a volume's disk is online here, and no longer has it, not even as a spare in the trash.
func (e *Engine) IsDeleted(id volume.ID) bool {
	s, err := e.pool.Acquire(id)
	if err != nil {
		return false
	}
	defer s.Release()
	_, err = s.Get(id, catalog.Any)
	return errors.Is(err, volume.ErrNotFound) &&
		!slices.ContainsFunc(e.Trash(), func(v Volume) bool { return v.ID == id && (v.Spare || v.Diverged) })
}
