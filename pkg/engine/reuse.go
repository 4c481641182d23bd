package engine

import (
	"context"
	"errors"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// reuse takes over the request's directory, if one of the class's disks has it. Otherwise it gives no volume.
func (e *Engine) reuse(ctx context.Context, disks survey, p plan) (*Volume, error) {
	var offline error
	for _, d := range disks {
		if !p.allows(d.path) {
			continue
		}
		if d.store == nil {
			offline = d.offline // the files may be there, and the claim must not start without them
			continue
		}
		if exists, err := d.store.disk.Exists(p.directory); err != nil || !exists {
			continue // making it will say what is wrong
		}
		if d.unfit != nil {
			return nil, refuseUnfit(d.unfit) // on another disk the claim would start without these files
		}
		v := p.volume(d.store, volume.Volume{Backend: volume.Dir}, p.Size.Required)
		if err := d.store.takeOver(ctx, v); err != nil {
			return nil, err
		}
		return new(d.store.describe(v)), nil
	}
	return nil, offline
}

// takeOver makes an existing directory v's. The old record goes first: a directory with none is safe, and is found
// again.
func (s *store) takeOver(ctx context.Context, v *volume.Volume) error {
	release, err := s.engine.busy.try("directory", s.hostPath(v))
	if err != nil {
		return err
	}
	defer release()
	s.mu.Lock()
	key := s.paths.owners[v.Path]
	s.mu.Unlock()
	var old *volume.Volume
	if key != "" {
		release, err := s.engine.busy.try("volume", key)
		if err != nil {
			return err
		}
		defer release()
		if old, err = s.named(key); err != nil {
			return err
		}
	}
	if old != nil && (old.State != volume.Ready || old.Path != v.Path || old.Hard()) {
		return s.checkPath(v)
	}
	if err := s.checkUnowned(ctx, v, old); err != nil {
		return err
	}
	if err := s.unused(v); err != nil {
		return err
	}
	if _, err := s.planParents(v); err != nil {
		return err
	}
	if old != nil {
		if err := s.drop(old); err != nil {
			return err
		}
	}
	if err := s.record(v, volume.Ready); err != nil {
		return err
	}
	klog.InfoS("Reused a directory", "volume", v.ID, "claim", v.Claim.String(), "path", s.hostPath(v))
	return nil
}

// checkDirectory refuses a path at which an existing directory cannot become a volume.
func (s *store) checkDirectory(v *volume.Volume) error {
	if err := s.checkPath(v); err != nil {
		return err
	}
	if damage := s.damage(); len(damage) > 0 {
		return volume.ErrRefused.Errorf("%s may belong to a volume whose record cannot be read: %s",
			s.hostPath(v), damage[0])
	}
	err := s.checkData(v)
	if errors.Is(err, volume.ErrNotFound) {
		return volume.ErrRefused.Errorf("%s is missing on node %s, or is not a directory", s.hostPath(v),
			s.engine.options.Node)
	}
	return err
}

// record makes an existing directory a volume, in one step and without touching it.
func (s *store) record(v *volume.Volume, state volume.State) error {
	*v = *withState(v, state)
	if err := s.checkDirectory(v); err != nil {
		return err
	}
	if err := s.claimPath(v); err != nil {
		return err
	}
	err := s.disk.Add(v)
	// If the record may still be there, memory keeps it too, and a retry syncs it.
	if err != nil && s.disk.Drop(v) == nil {
		s.forget(v)
	}
	return err
}

// drop removes a volume's record and leaves its data. The caller keeps other calls off the volume.
func (s *store) drop(v *volume.Volume) error {
	if err := s.undisputed(v); err != nil {
		return err
	}
	if err := s.disk.Drop(v); err != nil {
		return err
	}
	s.forget(v)
	return nil
}
