package engine

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Request asks for a volume.
type Request struct {
	Name        string
	Size        SizeRange
	Class       volume.Class
	MixedAccess bool
}

// SizeRange bounds a size in bytes. Zero leaves that end open.
type SizeRange struct{ Required, Limit int64 }

func (r SizeRange) check() error {
	if r.Required < 0 || r.Limit < 0 || (r.Limit > 0 && r.Limit < r.Required) {
		return volume.ErrInvalid.Errorf("no size is at least %d and at most %d bytes: correct the capacity range", r.Required, r.Limit)
	}
	return nil
}

func (r SizeRange) allows(size int64) bool {
	return size >= r.Required && (r.Limit == 0 || size <= r.Limit)
}

// Create makes a volume, or finds the one that an earlier call of the same request made.
// When it succeeds the volume is durable; when it fails nothing is left.
func (e *Engine) Create(ctx context.Context, request Request) (Volume, error) {
	if err := errors.Join(volume.CheckName(request.Name), request.Size.check()); err != nil {
		return Volume{}, err
	}
	release, err := e.busy.try("volume", volume.Key(request.Name))
	if err != nil {
		return Volume{}, err
	}
	defer release()
	disks := e.survey()
	defer disks.release()
	for _, d := range disks {
		if d.store == nil {
			if d.last != nil && d.last.remembers(volume.Key(request.Name)) {
				return Volume{}, d.offline
			}
			continue
		}
		if v, err := d.store.madeBefore(request); err != nil {
			return Volume{}, err
		} else if v != nil {
			return d.store.describe(v), nil
		}
	}
	p, err := e.plan(ctx, request)
	if err != nil {
		return Volume{}, err
	}
	if request.Class.Reuse {
		if reused, err := e.reuse(ctx, disks, p); err != nil {
			return Volume{}, err
		} else if reused != nil {
			return *reused, nil
		}
	}
	var made Volume
	create := func() error {
		s, v, err := e.place(ctx, disks, p)
		if err == nil {
			made, err = s.create(ctx, v)
		}
		return err
	}
	if request.Class.Hard {
		err = e.reserving(create)
	} else {
		err = create()
	}
	return made, err
}

// madeBefore finds the volume that the request has made already. It clears away the remains of one that did not last.
func (s *store) madeBefore(request Request) (*volume.Volume, error) {
	v, err := s.named(volume.Key(request.Name))
	switch {
	case err != nil || v == nil:
		return nil, err
	case v.State == volume.Deleting:
		return nil, volume.ErrBusy.Errorf("an earlier volume named %q is still being deleted: try again", v.Name)
	case v.State == volume.Creating:
		return nil, s.unmake(v)
	case !request.Size.allows(v.Size):
		return nil, volume.ErrExists.Errorf("volume %q exists with a size of %d bytes: use another name", v.Name, v.Size)
	case !maps.Equal(v.Parameters, request.Class.Parameters) || v.Claim != request.Class.Claim ||
		v.Block != request.Class.Block || (v.FSType != "" && request.Class.FSType != "" && v.FSType != request.Class.FSType):
		return nil, volume.ErrExists.Errorf("volume %q exists with other parameters: use another name", v.Name)
	}
	// The driver that made it may have been killed before its last sync.
	return v, s.disk.SetState(v)
}

// create makes the volume that place has planned.
func (s *store) create(ctx context.Context, v *volume.Volume) (Volume, error) {
	ready := withState(v, volume.Ready)
	err := s.build(ctx, v)
	if err == nil {
		if err = s.disk.SetState(ready); err == nil {
			s.update(v, func(e *entry) { e.usage.known = true })
			s.remeasure(v)
			s.set(ready)
			klog.InfoS("Created volume", "volume", v.ID, "claim", v.Claim.String(), "path", s.hostPath(v),
				"backend", v.Backend, "size", volume.FormatBytes(v.Size))
			return s.describe(ready), nil
		}
	}
	if undoErr := s.unmake(v); undoErr != nil {
		s.retireLater(v)
	}
	if v.Backend == volume.Image && errors.Is(err, errors.ErrUnsupported) {
		err = s.noteUnable(v, err)
	}
	return Volume{}, err
}

func (s *store) build(ctx context.Context, v *volume.Volume) error {
	if err := s.disk.Add(v); err != nil {
		return err
	}
	if s.engine.options.Cluster != nil && v.Claim != (volume.Claim{}) {
		_ = s.engine.state.MarkNew(v.ID) // a full state folder must not stop a disk that has room
	}
	parent, name := s.disk.Draft(v)
	if err := backends[v.Backend].Make(ctx, backend.Data{Parent: parent, Name: name, Volume: v}); err != nil {
		return err
	}
	err := s.disk.Place(v)
	if errors.Is(err, fs.ErrExist) {
		return s.occupied(v)
	}
	return err
}

// unmake undoes a creation that was never acknowledged.
func (s *store) unmake(v *volume.Volume) error {
	// A failed sync may have left "ready" in the record, which must not outlast the data.
	if stored, err := s.disk.Read(v.ID.Key()); err == nil && stored.ID == v.ID && stored.State != volume.Creating {
		if err := s.disk.SetState(v); err != nil {
			return err
		}
	}
	if err := s.forgetBackend(v); err != nil {
		return err
	}
	if err := s.disk.Unmake(s.ctx, v); err != nil {
		return err
	}
	s.forget(v)
	klog.InfoS("Undid an unfinished volume", "volume", v.ID)
	return nil
}

func withState(v *volume.Volume, state volume.State) *volume.Volume {
	changed := *v
	changed.State, changed.Since = state, time.Now().UTC().Truncate(time.Millisecond)
	return &changed
}
