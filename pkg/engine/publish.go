package engine

import (
	"cmp"
	"errors"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/mount"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// ImageUser stands for the user of a container that leaves that to its image.
const ImageUser = mount.ImageUser

// PublishRequest asks for a volume to be mounted.
type PublishRequest struct {
	ID     volume.ID
	Target string
	Flags  volume.MountFlags
	Block  bool
	// ReaderOnly is set for a read-only access mode, and Exclusive for one that allows a single target.
	ReaderOnly, Exclusive bool
	FSGroup               *FSGroup // nil if the pod sets none
}

// Publish mounts a volume at a target, which it makes. After a final error, nothing is mounted or left there.
func (e *Engine) Publish(p PublishRequest) (err error) {
	defer func() { err = mount.RetryIfLeftOver(p.Target, err) }()
	target, err := mount.NewTarget(p.Target)
	if err != nil {
		return err
	}
	unlock, err := e.locks.Try(task.Target, target.Path)
	if err != nil {
		return err
	}
	defer unlock()
	if err = e.lockAndPublish(target, p); !errors.Is(err, catalog.ErrReplacing) {
		return err
	}
	if had, failure := e.settle(p.ID); !had || failure != nil {
		return cmp.Or(failure, err)
	}
	return e.lockAndPublish(target, p)
}

func (e *Engine) lockAndPublish(target mount.Target, p PublishRequest) error {
	return e.change(p.ID, catalog.InService, func(s *pool.Store, v *volume.Volume) error {
		if err := v.CheckMode(p.Block); err != nil {
			return err
		}
		if p.ReaderOnly && !v.MixedAccess {
			p.Flags |= volume.ReadOnly
		}
		err := s.WithData(v, func(b backend.Backend, data backend.Data) error { return e.publish(b, data, target, p) })
		readOnly := p.Flags&volume.ReadOnly != 0
		if err == nil && p.FSGroup != nil && !v.IgnoreFSGroup && !readOnly {
			cluster, _ := e.options.Cluster.(PodCluster)
			err = p.FSGroup.Apply(e.ctx, v.ID, p.Target, cluster)
		}
		if err != nil {
			return err
		}
		return e.labels.Mounted(e.ctx, s, v, p.Target, readOnly)
	})
}

func (e *Engine) publish(b backend.Backend, data backend.Data, target mount.Target, p PublishRequest) error {
	if mounted, err := target.Mounted(); err != nil {
		return err
	} else if mounted != nil {
		return checkPublished(b, data, target.Path, *mounted, p.Flags&volume.ReadOnly != 0)
	}
	if data.Volume.State == volume.Fenced {
		return catalog.MovingError(data.Volume)
	}
	if e.isHeld(p.ID) {
		return catalog.ReplacingError(data.Volume)
	}
	if p.Exclusive {
		if err := e.checkExclusive(b, data); err != nil {
			return err
		}
	}
	if err := e.ClearNew(p.ID); err != nil {
		return err
	}
	e.captures.InterruptReads(p.ID)
	made, err := target.Prepare(p.Block)
	if err != nil {
		return err
	}
	if err = e.state.NoteMount(target.Path, p.ID); err == nil {
		err = b.Mount(data, target.Path, p.Flags)
	}
	if err != nil {
		if made {
			err = errors.Join(err, target.Remove())
		}
		return errors.Join(err, e.state.ForgetMount(target.Path))
	}
	klog.InfoS("Mounted volume", "volume", p.ID, "target", target.Path, "readOnly", p.Flags&volume.ReadOnly != 0)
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
func checkPublished(b backend.Backend, data backend.Data, target string, mounted linux.Stat, readOnly bool) error {
	if serves, err := b.Serves(data, mounted); err != nil {
		return err
	} else if !serves {
		return volume.ErrExists.Errorf("something other than volume %s is mounted at %s: use another target",
			data.Volume.ID, target)
	}
	found, err := linux.SpaceAt(target)
	if err == nil && found.ReadOnly != readOnly {
		return volume.ErrExists.Errorf("volume %s is mounted at %s with readonly=%t: unpublish it first",
			data.Volume.ID, target, found.ReadOnly)
	}
	return err
}

// Unpublish unmounts a volume from a target and removes the target. It works without the volume's disk,
// so that pods can always end, and it touches no target that is not the volume's.
func (e *Engine) Unpublish(id volume.ID, targetPath string) error {
	target, err := mount.NewTarget(targetPath)
	if err != nil {
		return err
	}
	unlock, err := e.locks.Try(task.Target, target.Path)
	if err != nil {
		return err
	}
	defer unlock()
	if id.Valid() {
		unlock, err := e.locks.Try(task.Volume, id.Key())
		if err != nil {
			return err
		}
		defer unlock()
	}
	e.labels.Unmounted(targetPath)
	if ours, err := e.claimTarget(id, target); err != nil || !ours {
		return err
	}
	if err := e.unmount(id, target); err != nil {
		return err
	}
	if err := target.Remove(); err != nil {
		return err
	}
	klog.InfoS("Unmounted volume", "volume", id, "target", target.Path)
	return e.state.ForgetMount(target.Path)
}

// claimTarget reports whether a target is the volume's. If no note says so, as after a loss of the state folder,
// the mount itself decides, and gets a note.
func (e *Engine) claimTarget(id volume.ID, target mount.Target) (bool, error) {
	noted, err := e.state.MountedAt(target.Path)
	if err != nil || (noted != "" && noted == id) {
		return err == nil, err
	}
	mounted, err := target.Mounted()
	if err == nil && mounted == nil && noted == "" {
		return e.state.Noted(target.Path) // a power cut ends the mount, and may empty its note
	}
	if err != nil || mounted == nil {
		return false, err
	}
	if err := e.pool.With(id, catalog.InService, func(s *pool.Store, v *volume.Volume) error {
		return s.CheckMounted(v, target.Path)
	}); err != nil {
		return false, err
	}
	return true, e.state.NoteMount(target.Path, id)
}

func (e *Engine) unmount(id volume.ID, target mount.Target) error {
	was, err := target.Unmount()
	if err != nil {
		return err
	}
	if was == nil {
		// An earlier call was cut short. Without the disk there is nothing more to go on.
		_ = e.pool.With(id, catalog.InService, func(s *pool.Store, v *volume.Volume) error {
			s.DetachIfUnused(v)
			return nil
		})
		return nil
	}
	for _, b := range e.options.Backends {
		err = errors.Join(err, b.Unmounted(*was))
	}
	return err
}
