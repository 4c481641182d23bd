package engine

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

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

	mustBeNew     bool
	move          string
	ignoreFSGroup bool
	requested     int64 // by the claim, before a source or a backend raised the size
}

// SizeRange bounds a size in bytes. Zero leaves that end open.
type SizeRange struct{ Required, Limit int64 }

func (r SizeRange) check() error {
	if r.Required < 0 || r.Limit < 0 || (r.Limit > 0 && r.Limit < r.Required) {
		return volume.ErrInvalid.Errorf("no size is at least %d and at most %d bytes: correct the capacity range",
			r.Required, r.Limit)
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
	return e.jobs.await(ctx, volume.Key(request.Name), request.Source.ID,
		func(ctx context.Context, job *job) (Volume, error) {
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
	request.requested = request.Size.Required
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
		v, err := d.named(volume.Key(name))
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

// named is store.named for any disk. One that does not answer is an error only if it has been given that name.
func (d candidate) named(key string) (*volume.Volume, error) {
	offline := d.offline
	if d.store != nil {
		v, err := ask(d, func() (*volume.Volume, error) { return d.store.named(key) })
		if !errors.Is(err, volume.ErrOffline) {
			return v, err
		}
		offline = err
	}
	if memory := cmp.Or(d.served, d.last); memory != nil {
		if memory.remembers(key) {
			return nil, offline
		}
		return nil, nil
	}
	// The disk has been away since the driver started. A creation that is still retried has left its mark.
	marked, err := d.slot.engine.state.NewVolumes()
	if slices.ContainsFunc(marked, func(id volume.ID) bool {
		return id.Valid() && id.Disk() == d.id && id.Key() == key
	}) {
		return nil, offline
	}
	return nil, err
}

// marksNew reports whether the state folder notes a volume until it is in use. In a cluster that clears away one that
// gets no PV. Anywhere, it keeps a retry from making a second volume while the first one's disk is away.
func (e *Engine) marksNew(v *volume.Volume) bool {
	if e.options.Cluster != nil {
		return v.Claim != (volume.Claim{}) && v.Move == ""
	}
	return !v.Filled && len(e.allSlots()) > 1
}
