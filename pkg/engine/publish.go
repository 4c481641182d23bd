package engine

import (
	"errors"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Publication asks for a volume to be mounted.
type Publication struct {
	ID     volume.ID
	Target string
	Flags  volume.MountFlags
	Block  bool
	// ReaderOnly is set for a read-only access mode, and Exclusive for one that allows a single target.
	ReaderOnly, Exclusive bool
	FSGroup               *FSGroup // nil if the pod sets none
}

// Publish mounts a volume at a target, which it makes. After a final error, nothing is mounted or left there.
func (e *Engine) Publish(p Publication) (err error) {
	defer func() { err = keepUnpublishable(p.Target, err) }()
	target, err := newTarget(p.Target)
	if err != nil {
		return err
	}
	release, err := e.busy.try("target", target.path)
	if err != nil {
		return err
	}
	defer release()
	return e.change(p.ID, func(s *store) error {
		v, err := s.ready(p.ID)
		if err != nil {
			return err
		}
		if err := v.CheckMode(p.Block); err != nil {
			return err
		}
		if p.ReaderOnly && !v.MixedAccess {
			p.Flags |= volume.ReadOnly
		}
		err = s.withData(v, func(b backend.Backend, data backend.Data) error { return e.publish(b, data, target, p) })
		if err != nil {
			return err
		}
		if err := e.applyFSGroup(v, p); err != nil {
			return err
		}
		return e.labelForPod(s, v, p)
	})
}

func (e *Engine) publish(b backend.Backend, data backend.Data, target target, p Publication) error {
	if mounted, err := target.mounted(); err != nil {
		return err
	} else if mounted != nil {
		return checkPublished(b, data, target, *mounted, p.Flags)
	}
	if data.Volume.State == volume.Fenced {
		return beingMoved(data.Volume)
	}
	if p.Exclusive {
		if err := e.checkExclusive(b, data); err != nil {
			return err
		}
	}
	if err := e.Confirm(p.ID); err != nil {
		return err
	}
	e.interruptReads(p.ID)
	made, err := target.prepare(p.Block)
	if err != nil {
		return err
	}
	if err = e.state.NoteMount(target.path, p.ID); err == nil {
		err = b.Mount(data, target.path, p.Flags)
	}
	if err != nil {
		if made {
			err = errors.Join(err, target.remove())
		}
		return errors.Join(err, e.state.ForgetMount(target.path))
	}
	klog.InfoS("Mounted volume", "volume", p.ID, "target", target.path, "readOnly", p.Flags&volume.ReadOnly != 0)
	return nil
}

func (e *Engine) checkExclusive(b backend.Backend, data backend.Data) error {
	users, err := b.Users(data)
	for _, user := range users {
		// A pod from before an adoption keeps its old mount, and the kubelet publishes the volume for it beside that.
		if noted, _ := e.state.MountedAt(user); noted != "" || !data.Volume.Adopted {
			return volume.ErrRefused.Errorf("volume %s allows one pod and is in use at %s: stop that pod first",
				data.Volume.ID, user)
		}
	}
	return err
}

// checkPublished answers a repeated call.
func checkPublished(
	b backend.Backend, data backend.Data, target target, mounted linux.Stat, flags volume.MountFlags,
) error {
	if serves, err := b.Serves(data, mounted); err != nil {
		return err
	} else if !serves {
		return volume.ErrExists.Errorf("something other than volume %s is mounted at %s: use another target",
			data.Volume.ID, target.path)
	}
	space, err := linux.SpaceAt(target.path)
	if err != nil {
		return err
	}
	if space.ReadOnly != (flags&volume.ReadOnly != 0) {
		return volume.ErrExists.Errorf("volume %s is mounted at %s with readonly=%t: unpublish it first",
			data.Volume.ID, target.path, space.ReadOnly)
	}
	return nil
}

// Unpublish unmounts a volume from a target and removes the target. It works without the volume's disk,
// so that pods can always end, and it touches no target that is not the volume's.
func (e *Engine) Unpublish(id volume.ID, targetPath string) error {
	target, err := newTarget(targetPath)
	if err != nil {
		return err
	}
	release, err := e.busy.try("target", target.path)
	if err != nil {
		return err
	}
	defer release()
	if id.Valid() {
		release, err := e.busy.try("volume", id.Key())
		if err != nil {
			return err
		}
		defer release()
	}
	e.labels.labelled.Delete(targetPath)
	noted, err := e.state.MountedAt(target.path)
	if err != nil {
		return err
	}
	if noted == "" || noted != id {
		if ours, err := e.claimTarget(id, target, noted); err != nil || !ours {
			return err
		}
	}
	if err := e.unmount(id, target); err != nil {
		return err
	}
	if err := target.remove(); err != nil {
		return err
	}
	klog.InfoS("Unmounted volume", "volume", id, "target", target.path)
	return e.state.ForgetMount(target.path)
}

func (e *Engine) unmount(id volume.ID, target target) error {
	was, err := target.unmount()
	if err != nil {
		return err
	}
	if was == nil {
		// An earlier call was cut short. Without the disk there is nothing more to go on.
		_ = e.inspect(id, func(s *store, v *volume.Volume) error { s.releaseIfUnused(v); return nil })
		return nil
	}
	for _, b := range backends {
		err = errors.Join(err, b.Unmounted(*was))
	}
	return err
}

// claimTarget decides by the mount itself whether a target with no note is the volume's, as after a loss of the state
// folder.
func (e *Engine) claimTarget(id volume.ID, target target, noted volume.ID) (bool, error) {
	mounted, err := target.mounted()
	if err == nil && mounted == nil && noted == "" {
		return e.state.Noted(target.path) // a power cut ends the mount, and may empty its note
	}
	if err != nil || mounted == nil {
		return false, err
	}
	if err := e.inspect(id, func(s *store, v *volume.Volume) error {
		return s.publishedAt(v, target.path)
	}); err != nil {
		return false, err
	}
	return true, e.state.NoteMount(target.path, id)
}

// publishedAt gives ErrNotFound unless the volume is mounted at path.
func (s *store) publishedAt(v *volume.Volume, path string) error {
	return s.withData(v, func(b backend.Backend, data backend.Data) error {
		found, err := linux.StatPath(path)
		serves := err == nil && found.MountRoot
		if serves {
			if serves, err = b.Serves(data, found); err != nil {
				return err
			}
		}
		if !serves {
			return volume.ErrNotFound.Errorf("volume %s is not mounted at %q: give the path where it was published",
				v.ID, path)
		}
		return nil
	})
}
