package engine

import (
	"context"
	"errors"
	"maps"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Request asks for a volume.
type Request struct {
	Name        string
	Size        SizeRange
	Class       volume.Class
	MixedAccess bool
	Source      Source // if it has an id, the volume begins as a copy of that
	// Unclaimed stands in for a claim that will be made only after the volume.
	Unclaimed *volume.ClaimDetails

	mustBeNew bool
	move      string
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
// A copy of a Source may outlast ctx: the error is then ErrBusy, and a later call gives the result.
func (e *Engine) Create(ctx context.Context, request Request) (Volume, error) {
	if err := errors.Join(volume.CheckName(request.Name), request.Size.check()); err != nil {
		return Volume{}, err
	}
	if request.Source.ID == "" {
		return e.create(ctx, request, nil)
	}
	return e.jobs.await(ctx, volume.Key(request.Name), request.Source.ID, func(ctx context.Context, job *job) (Volume, error) {
		return e.create(ctx, request, e.copyOf(request.Source, job))
	})
}

func (e *Engine) create(ctx context.Context, request Request, content content) (Volume, error) {
	release, err := e.busy.try("volume", volume.Key(request.Name))
	if err != nil {
		return Volume{}, err
	}
	defer release()
	disks := e.survey()
	defer disks.release()
	if made, err := disks.madeBefore(request.Name, request.check); err != nil || made.Volume != nil {
		return made, err
	}
	var fill filler
	if content != nil {
		var done func()
		if fill, done, err = content(ctx, &request); err != nil {
			return Volume{}, err
		}
		defer done()
	}
	p, err := e.plan(ctx, request)
	if err != nil {
		return Volume{}, err
	}
	p.filled = fill != nil
	if reused, err := e.earlierData(ctx, disks, p); err != nil {
		return Volume{}, err
	} else if reused != nil {
		return *reused, nil
	}
	s, v, err := e.begin(ctx, disks, p)
	if err != nil {
		return Volume{}, err
	}
	if p.filled {
		disks.releaseOthers(s)
		if err := s.fill(ctx, v, fill); err != nil {
			return Volume{}, s.abort(ctx, v, err)
		}
	}
	return s.finish(ctx, v)
}

// begin records a volume on one of the disks, and builds its empty data as a draft.
func (e *Engine) begin(ctx context.Context, disks survey, p plan) (s *store, v *volume.Volume, err error) {
	work := func() (err error) {
		if s, v, err = e.place(ctx, disks, p); err != nil {
			return err
		}
		if err = s.build(ctx, v); err == nil {
			return nil
		}
		if err = s.abort(ctx, v, err); v.Backend == volume.Image && errors.Is(err, errors.ErrUnsupported) {
			return s.noteUnable(v, err)
		}
		return err
	}
	if p.Class.Hard {
		err = e.reserving(work)
	} else {
		err = work()
	}
	return s, v, err
}

// check refuses a volume of the request's name that another request made.
func (r Request) check(v *volume.Volume) error {
	switch {
	case !r.Size.allows(v.Size):
		return volume.ErrExists.Errorf("volume %q exists with a size of %d bytes: use another name", v.Name, v.Size)
	case v.Source != r.Source.ID || r.mustBeNew:
		return volume.ErrExists.Errorf("volume %q exists with other content: use another name", v.Name)
	case !maps.Equal(v.Parameters, r.Class.Parameters) || v.Claim != r.Class.Claim ||
		v.Block != r.Class.Block || (v.FSType != "" && r.Class.FSType != "" && v.FSType != r.Class.FSType):
		return volume.ErrExists.Errorf("volume %q exists with other parameters: use another name", v.Name)
	}
	return nil
}

// madeBefore finds what an earlier call has made under this name, if check accepts it.
// It clears away the remains of one that did not last.
func (disks survey) madeBefore(name string, check func(*volume.Volume) error) (Volume, error) {
	for _, d := range disks {
		if d.store == nil {
			if d.last != nil && d.last.remembers(volume.Key(name)) {
				return Volume{}, d.offline
			}
			continue
		}
		v, err := d.store.named(volume.Key(name))
		switch {
		case err != nil || v == nil:
		case v.State == volume.Creating || v.State == volume.Placing:
			err = d.store.retire(v)
		case v.State != volume.Ready:
			err = volume.ErrBusy.Errorf("an earlier volume named %q is still %s: try again", v.Name, v.State)
		default:
			if err := check(v); err != nil {
				return Volume{}, err
			}
			// The driver that made it may have been killed before its last sync.
			return d.store.describe(v), d.store.disk.SetState(v)
		}
		if err != nil {
			return Volume{}, err
		}
	}
	return Volume{}, nil
}
