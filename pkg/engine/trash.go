package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Trash describes the deleted volumes that can still be restored, the latest first.
func (e *Engine) Trash() []Volume {
	var kept []Volume
	e.eachStore(func(s *store) {
		s.mu.Lock()
		defer s.mu.Unlock()
		for _, job := range s.purges.jobs {
			if job.restorable() {
				kept = append(kept, s.describeEntry(entry{volume: job.volume, usage: job.usage}))
			}
		}
	})
	slices.SortFunc(kept, func(a, b Volume) int { return cmp.Or(b.Since.Compare(a.Since), cmp.Compare(a.ID, b.ID)) })
	return kept
}

// takeFromTrash stops a restorable volume's purge. The caller puts it back with purgeLater unless it is restored.
func (s *store) takeFromTrash(id volume.ID) *purgeJob {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.IndexFunc(s.purges.jobs, func(job *purgeJob) bool { return job.volume.ID == id && job.restorable() })
	if i < 0 {
		return nil
	}
	job := s.purges.jobs[i]
	s.purges.jobs = slices.Delete(s.purges.jobs, i, i+1)
	return job
}

// Purge ends a deleted volume's time in the trash. Its files are erased in the background.
func (e *Engine) Purge(id volume.ID) error {
	return e.change(id, func(s *store) error {
		if _, err := s.ready(id); err == nil {
			return volume.ErrRefused.Errorf("volume %s is not in the trash: delete its claim first", id)
		}
		job := s.takeFromTrash(id)
		if job == nil {
			return nil
		}
		doomed := withState(job.volume, volume.Purging)
		if err := s.disk.SetTrashState(doomed); err != nil {
			s.enqueue(job)
			return err
		}
		s.purgeLater(doomed, job.usage)
		klog.InfoS("Purged volume", "volume", id, "claim", doomed.Claim.String())
		return nil
	})
}

// Restore makes a volume in the trash ready again, at its old path if that is free.
func (e *Engine) Restore(ctx context.Context, id volume.ID) (restored Volume, err error) {
	err = e.change(id, func(s *store) error {
		v, err := s.named(id.Key())
		switch {
		case err != nil:
			return err
		case v != nil && v.ID != id:
			return volume.ErrRefused.Errorf("volume %s has taken the name %q: delete that one first", v.ID, v.Name)
		case v != nil && v.State == volume.Ready:
			restored = s.describe(v)
			return s.disk.SetState(v)
		case v != nil:
			if err := s.retire(v); err != nil {
				return err
			}
		}
		job := s.takeFromTrash(id)
		if job == nil {
			return volume.ErrNotFound.Errorf("volume %s is not in the trash of node %s: `%s` lists what is", id,
				e.options.Node, e.options.Command("trash"))
		}
		restored, err = s.restore(ctx, job)
		return err
	})
	return restored, err
}

// restore keeps the state "deleting" until its last step, so that a crash puts the volume back in the trash.
func (s *store) restore(ctx context.Context, job *purgeJob) (Volume, error) {
	v := new(*job.volume)
	if class, err := volume.ParseClass(v.Parameters); err == nil && v.Spare && v.KeepSeconds == volume.SpareSeconds {
		v.KeepSeconds = class.KeepSeconds
	}
	v.Spare = false
	err := errors.Join(s.disk.CheckTrashed(v), s.engine.Confirm(v.ID))
	if err == nil {
		if err = s.claimFreePath(ctx, v); errors.Is(err, volume.ErrRefused) && v.Backend != volume.Image {
			v.Path, v.MadeParents = volume.DirectoryName(v.Name, v.Claim), 0
			err = s.claimFreePath(ctx, v)
		}
	}
	if err != nil {
		s.enqueue(job)
		return Volume{}, err
	}
	s.update(v, func(e *entry) { e.usage = job.usage })
	done, err := s.reserveRestored(v)
	if err != nil {
		s.forget(v)
		s.enqueue(job)
		return Volume{}, err
	}
	defer done()
	ready := withState(v, volume.Ready)
	if err = s.disk.Revive(v); err == nil {
		err = s.disk.SetState(ready)
	}
	if err != nil {
		if s.retire(v) != nil {
			s.retireLater(v)
		}
		return Volume{}, err
	}
	s.set(ready)
	s.remeasure(ready)
	klog.InfoS("Restored volume", "volume", v.ID, "claim", v.Claim.String(), "path", s.hostPath(v))
	return s.describe(ready), nil
}

func (job *purgeJob) restorable() bool { return job.kept && time.Now().Before(job.due) }
