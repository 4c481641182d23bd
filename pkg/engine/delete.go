package engine

import (
	"errors"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Delete durably takes a volume out of service; its files are erased in the background.
// Deleting a volume that does not exist succeeds, unless its disk is away.
func (e *Engine) Delete(id volume.ID) error { return e.delete(id, false) }

// DeleteSnapshot is Delete for a snapshot.
func (e *Engine) DeleteSnapshot(id volume.ID) error { return e.delete(id, true) }

func (e *Engine) delete(id volume.ID, snapshot bool) error {
	err := e.change(id, func(s *store) error {
		v, err := s.get(id)
		if err != nil || v.Snapshot != snapshot {
			return err
		}
		if v.State.Moving() {
			return beingMoved(v)
		}
		return s.retire(v)
	})
	if errors.Is(err, errOtherDisk) && e.forgetsAtReboot() {
		return nil // its PV would otherwise stay for ever
	}
	return unlessGone(err)
}

// unlessGone lets a removal succeed if its volume does not exist.
func unlessGone(err error) error {
	if errors.Is(err, errOtherDisk) {
		// Success would remove the PV and strand the data on the node that has it.
		return volume.ErrRefused.Errorf("%s", err.Error())
	}
	if errors.Is(err, volume.ErrNotFound) {
		return nil
	}
	return err
}

// change runs a call that needs a volume to itself.
func (e *Engine) change(id volume.ID, call func(*store) error) error {
	return e.holding(id, e.busy.try, call)
}

func (e *Engine) holding(id volume.ID, take func(kind, name string) (func(), error), call func(*store) error) error {
	s, err := e.storeOf(id)
	if err != nil {
		return err
	}
	defer s.release()
	release, err := take("volume", id.Key())
	if err != nil {
		return err
	}
	defer release()
	return call(s)
}

// retire takes a volume in any state off the disk, so it also ends a creation or deletion that was cut short.
// The caller keeps other calls off the volume.
func (s *store) retire(v *volume.Volume) error {
	if err := s.undisputed(v); err != nil {
		return err
	}
	if v.State == volume.Creating || v.State == volume.Incoming || v.State == volume.Placing {
		if drafted, err := s.disk.HasDraft(v); err != nil {
			return err
		} else if drafted || v.State != volume.Placing {
			return s.unmake(v)
		}
	}
	if err := s.unused(v); err != nil {
		return err
	}
	if v.OwnFilesystem {
		return s.leaveOwnFilesystem(v)
	}
	if was := v.State; was != volume.Deleting {
		// Memory goes first: if the write fails it may still have landed, so the volume must mount no more.
		if v = withState(v, volume.Deleting); was != volume.Ready {
			v.KeepSeconds = 0 // no claim has lost it
		}
		s.set(v)
	}
	// On a full btrfs or ZFS even an overwrite fails, but a rename works. It is safe by itself:
	// cut short, it leaves a volume that has lost its data, which the retry then deletes.
	unrecorded := s.disk.SetState(v)
	if unrecorded != nil && (!isFull(unrecorded) || v.KeepSeconds != 0) {
		return unrecorded
	}
	switch err := s.disk.Discard(v); {
	case isFull(err) && unrecorded == nil && v.KeepSeconds == 0:
		s.eraseInPlaceLater(v)
	case err != nil:
		return err
	default:
		usage := s.usageOf(v)
		s.forget(v)
		s.purgeLater(v, usage)
	}
	if s.engine.options.Cluster == nil && s.engine.marksNew(v) {
		_ = s.engine.state.ClearNew(v.ID) // in a cluster, Unconfirmed does this
	}
	if v.Backend == volume.Quota {
		s.tendQuotas()
		s.unshareAllLater(func(snapshot *volume.Volume) bool { return snapshot.Source == v.ID })
	}
	klog.InfoS("Deleted "+noun(v), "volume", v.ID, "claim", v.Claim.String(), "path", s.hostPath(v))
	return nil
}

func isFull(err error) bool { return errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) }

// unused fails if anything uses a volume, and otherwise frees what the node still holds for it. Missing data has no
// users.
func (s *store) unused(v *volume.Volume) error {
	if s.beingRead(v) {
		return volume.ErrRefused.Errorf("%s %s is being copied: try again when that is done", noun(v), v.ID)
	}
	err := s.withData(v, func(b backend.Backend, data backend.Data) error {
		users, err := b.Users(data)
		if err != nil {
			return err
		}
		if len(users) > 0 {
			return volume.ErrRefused.Errorf("volume %s is in use at %s: stop its pods first", v.ID, users[0])
		}
		return b.Release(data)
	})
	if errors.Is(err, volume.ErrNotFound) {
		return nil
	}
	return err
}

// releaseIfUnused frees a raw device that a killed driver left attached. The caller keeps other calls off the volume.
func (s *store) releaseIfUnused(v *volume.Volume) {
	if err := s.unused(v); err != nil && !errors.Is(err, volume.ErrRefused) {
		klog.ErrorS(err, "Cannot release a volume", "volume", v.ID)
	}
}

// forgetBackend comes before a volume is erased, so that a crash leaves the record that leads back here.
func (s *store) forgetBackend(v *volume.Volume) error {
	if b := backends[v.Backend]; b != nil {
		return b.Forget(s.disk.Root(), v)
	}
	return nil
}
