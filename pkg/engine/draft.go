package engine

import (
	"context"
	"errors"
	"io/fs"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A new volume or snapshot is recorded, built as a draft, perhaps filled, and then finished or aborted.

func (s *store) draft(v *volume.Volume) backend.Data {
	parent, name := s.disk.Draft(v)
	return backend.Data{Parent: parent, Name: name, Volume: v}
}

func (s *store) build(ctx context.Context, v *volume.Volume) error {
	s.writing.Store(v, time.Now())
	err := s.disk.Add(v)
	if s.writing.Delete(v); err != nil {
		return err
	}
	if s.engine.marksNew(v) {
		_ = s.engine.state.MarkNew(v.ID) // a full state folder must not stop a disk that has room
	}
	b, data := backends[v.Backend], s.draft(v)
	if err := b.Make(ctx, data); err != nil {
		return err
	}
	if !v.Hard() {
		return s.joinSoftProject(data)
	}
	if v.Backend == volume.Image { // else its blocks would count twice until it is finished
		use, _ := b.Measure(data, nil)
		s.update(v, func(e *entry) { e.usage.Use = use })
	}
	return s.confirmRoom()
}

// finish durably puts a whole draft into service. If it fails, nothing is left.
func (s *store) finish(ctx context.Context, v *volume.Volume) (Volume, error) {
	var err error
	if v.Filled {
		// Files at the path are ours to erase after a crash only if the record says that they were on their way.
		v = withState(v, volume.Placing)
		s.set(v)
		err = s.disk.SetState(v)
	}
	if err == nil {
		if err = s.disk.Place(v); errors.Is(err, fs.ErrExist) {
			err = s.occupied(v)
		}
	}
	ready := withState(v, volume.Ready)
	if v.Move != "" {
		ready.State = volume.Arrived
	}
	if err == nil {
		err = s.disk.SetState(ready)
	}
	if err != nil {
		return Volume{}, s.abort(ctx, v, err)
	}
	s.update(v, func(e *entry) { e.usage.known = e.usage.known || !v.Filled })
	s.remeasure(v)
	s.set(ready)
	if v.Filled {
		s.tendQuotas()
	}
	klog.InfoS("Created "+noun(v), "volume", v.ID, "claim", v.Claim.String(), "path", s.hostPath(v),
		"backend", v.Backend, "size", volume.FormatBytes(v.Size))
	return s.describe(ready), nil
}

// abort undoes a creation, and gives back the error that was its cause.
func (s *store) abort(ctx context.Context, v *volume.Volume, cause error) error {
	if err := s.retire(v); err != nil {
		s.retireLater(v)
	} else if v.Filled {
		_ = s.disk.RemoveDraft(ctx, string(v.ID)) // so that a retry finds the room; the purge takes what is left
	}
	return cause
}

// unmake undoes a creation that was never acknowledged.
func (s *store) unmake(v *volume.Volume) error {
	// A failed sync may have left "ready" in the record, which must not outlast the data.
	if stored, err := s.disk.Read(v.ID.Key()); err == nil && stored.ID == v.ID &&
		(stored.State == volume.Ready || stored.State == volume.Arrived) {
		if err := s.disk.SetState(v); err != nil {
			return err
		}
	}
	if err := s.forgetBackend(v); err != nil {
		return err
	}
	if err := s.disk.Unmake(v); err != nil {
		return err
	}
	s.forget(v)
	if v.Filled || s.disk.RemoveDraft(s.ctx, string(v.ID)) != nil {
		s.removeDraftLater(v.ID)
	}
	klog.InfoS("Dropped the draft of a "+noun(v), "volume", v.ID)
	return nil
}

func withState(v *volume.Volume, state volume.State) *volume.Volume {
	changed := *v
	changed.State, changed.Since = state, time.Now().UTC().Truncate(time.Millisecond)
	return &changed
}

func noun(v *volume.Volume) string {
	if v.Snapshot {
		return "snapshot"
	}
	return "volume"
}
