package engine

import (
	"errors"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Delete durably takes a volume out of service; its files are erased in the background.
// Deleting a volume that does not exist succeeds, unless its disk is away.
func (e *Engine) Delete(id volume.ID) error { return e.delete(id, false) }

// DeleteSnapshot is Delete for a snapshot.
func (e *Engine) DeleteSnapshot(id volume.ID) error { return e.delete(id, true) }

func (e *Engine) delete(id volume.ID, snapshot bool) error {
	err := e.change(id, catalog.Any, func(s *pool.Store, v *volume.Volume) error {
		if v.Snapshot != snapshot {
			return nil
		}
		if v.State.Moving() {
			return catalog.MovingError(v)
		}
		if v.State == volume.Standby {
			return keptError(v)
		}
		return e.remove(s, v)
	})
	if errors.Is(err, pool.ErrOtherDisk) && e.pool.ForgetsAtReboot() {
		return nil // its PV would otherwise stay for ever
	}
	return ignoreGone(err)
}

// ignoreGone lets a removal succeed if its volume does not exist.
func ignoreGone(err error) error {
	if errors.Is(err, pool.ErrOtherDisk) {
		// Success would remove the PV and strand the data on the node that has it.
		return volume.ErrRefused.Errorf("%s", err.Error())
	}
	if errors.Is(err, volume.ErrNotFound) {
		return nil
	}
	return err
}

// remove takes a volume in any state off the disk, so it also ends a creation or deletion that was cut short.
// The caller holds the volume's lock.
func (e *Engine) remove(s *pool.Store, v *volume.Volume) error {
	if err := s.CheckUndisputed(v); err != nil {
		return err
	}
	if v.State == volume.Creating || v.State == volume.Incoming || v.State == volume.Placing {
		hasDraft, err := s.Disk.HasDraft(v)
		if err != nil {
			return err
		}
		if placed := v.State == volume.Placing && !hasDraft; !placed {
			return undoCreate(s, v)
		}
	}
	e.interruptCaptures(v.ID)
	if err := s.Detach(v); err != nil {
		return err
	}
	if v.OwnFilesystem {
		return leaveFilesystem(s, v)
	}
	return e.moveToTrash(s, v)
}

// removeLater retries a remove that has failed.
func (e *Engine) removeLater(s *pool.Store, v *volume.Volume) {
	s.EraseLater(&catalog.Job{
		Value: catalog.Cleanup{Volume: v}, Due: time.Now().Add(task.FirstRetry),
		Run: func() error { return e.changeInBackground(s, v.ID, e.remove) },
	})
}

// undoCreate removes a volume whose creation was never acknowledged.
func undoCreate(s *pool.Store, v *volume.Volume) error {
	// A failed sync may have left "ready" in the record, which must not outlast the data.
	stored, err := s.Disk.Read(v.ID.Key())
	if err == nil && stored.ID == v.ID && stored.State.Placed() {
		if err := s.Disk.SetState(v); err != nil {
			return err
		}
	}
	if err := s.ForgetInBackend(v); err != nil {
		return err
	}
	if err := s.Disk.Unmake(v); err != nil {
		return err
	}
	s.Forget(v)
	if v.Filled || s.Disk.RemoveDraft(s.Ctx, string(v.ID)) != nil {
		s.RemoveDraftLater(v.ID)
	}
	klog.InfoS("Dropped the draft of a "+catalog.Noun(v), "volume", v.ID)
	return nil
}

// leaveFilesystem removes only the record of a volume that is a mount point. That cannot go to the trash, and its
// filesystem is not the driver's to erase.
func leaveFilesystem(s *pool.Store, v *volume.Volume) error {
	if err := s.Drop(v); err != nil {
		return err
	}
	klog.InfoS("Deleted a volume, and left its filesystem mounted with its files",
		"volume", v.ID, "claim", v.Claim.String(), "path", s.HostPath(v))
	return nil
}

// moveToTrash removes a whole volume that nothing uses.
func (e *Engine) moveToTrash(s *pool.Store, v *volume.Volume) error {
	if was := v.State; was != volume.Deleting {
		v = catalog.WithState(v, volume.Deleting)
		if was != volume.Ready { // a move's copy is not kept for restoring
			v.KeepSeconds = 0
		}
		// Memory goes first: if the write fails it may still have landed, so the volume must mount no more.
		s.Set(v)
	}
	// On a full btrfs or ZFS even an overwrite fails, but a rename works. It is safe by itself:
	// cut short, it leaves a volume that has lost its data, which the retry then deletes.
	stateErr := s.Disk.SetState(v)
	if stateErr != nil && (!disk.IsFull(stateErr) || v.KeepSeconds != 0) {
		return stateErr
	}
	switch err := s.Disk.Discard(v); {
	case disk.IsFull(err) && stateErr == nil && v.KeepSeconds == 0:
		erase := func() error { return e.changeInBackground(s, v.ID, eraseInPlace) }
		s.EraseLater(&catalog.Job{Value: catalog.Cleanup{Volume: v}, Run: erase})
	case err != nil:
		return err
	default:
		usage := s.Entry(v).Usage
		s.Forget(v)
		s.PurgeLater(v, usage)
	}
	if e.options.Cluster == nil && e.marksNew(v) {
		_ = e.state.ClearNew(v.ID) // in a cluster, NewVolumes does this
	}
	if e.options.Backends.HasQuota(v) {
		s.Space.SyncQuotas()
		e.unshareAllLater(s, func(snapshot *volume.Volume) bool { return snapshot.Source == v.ID })
	}
	klog.InfoS("Deleted "+catalog.Noun(v), "volume", v.ID, "claim", v.Claim.String(), "path", s.HostPath(v))
	return nil
}

// eraseInPlace is for a disk that is too full even for the rename into the trash.
func eraseInPlace(s *pool.Store, v *volume.Volume) error {
	if err := s.ForgetInBackend(v); err != nil {
		return err
	}
	err := s.Disk.EraseInPlace(s.Ctx, v)
	if err == nil {
		s.Forget(v)
	}
	return err
}
