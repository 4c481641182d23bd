package engine

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"maps"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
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
	standby       bool
	history       volume.History
	findBackup    func(context.Context) (*Backup, error) // whose Backup takes the place of any other content
	ignoreFSGroup bool
	requested     int64 // by the claim, before a source or a backend raised the size
}

// SizeRange bounds a size in bytes. Zero leaves that end open.
type SizeRange struct{ Required, Limit int64 }

// Check refuses a name or a size that no volume can have.
func (r Request) Check() error { return errors.Join(volume.CheckName(r.Name), r.Size.Check()) }

// Check refuses a range that holds no size.
func (r SizeRange) Check() error {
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
// A copy of a Source or of a backup may outlast ctx: the error is then ErrBusy, and a later call gives the result.
func (e *Engine) Create(ctx context.Context, request Request) (Volume, error) {
	if err := request.Check(); err != nil {
		return Volume{}, err
	}
	var find FindBackup
	if e.options.Restorer != nil && request.Class.Claim != (volume.Claim{}) {
		var err error
		if find, err = e.options.Restorer.Plan(ctx, request); err != nil {
			return Volume{}, err
		}
	}
	if request.Source.ID == "" && find == nil {
		return e.create(ctx, request, nil)
	}
	return e.jobs.Await(ctx, volume.Key(request.Name), request.Source.ID,
		func(ctx context.Context, progress *task.Progress) (Volume, error) {
			if find != nil {
				request.findBackup = func(ctx context.Context) (*Backup, error) { return find(ctx, progress.Set) }
			}
			if request.Source.ID == "" {
				return e.create(ctx, request, nil)
			}
			return e.create(ctx, request, e.copyOf(request.Source, progress))
		})
}

func (e *Engine) create(ctx context.Context, request Request, content content) (Volume, error) {
	unlock, err := e.locks.Try(task.Volume, volume.Key(request.Name))
	if err != nil {
		return Volume{}, err
	}
	defer unlock()
	disks := e.pool.Candidates()
	defer disks.Release()
	if made, err := e.findExisting(disks, request.Name, request.checkSame); err != nil || made.Volume != nil {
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
	if reused, err := e.earlierData(ctx, disks, p); err != nil || reused.Volume != nil {
		return reused, err
	}
	var backup *Backup
	if request.findBackup != nil {
		if backup, err = request.findBackup(ctx); err == nil && backup != nil {
			fill, err = p.restore(backup)
		}
		if err != nil {
			return Volume{}, err
		}
	}
	made, err := e.makePlanned(ctx, disks, p, fill)
	if err == nil && backup != nil && backup.Done != nil {
		backup.Done()
	}
	return made, err
}

func (e *Engine) makePlanned(ctx context.Context, disks pool.Candidates, p plan, fill filler) (Volume, error) {
	s, v, err := e.begin(ctx, disks, p)
	if err != nil {
		return Volume{}, err
	}
	if p.filled {
		disks.ReleaseExcept(s)
		if err := fillDraft(ctx, s, v, fill); err != nil {
			return Volume{}, e.abort(ctx, s, v, err)
		}
	}
	return e.finish(ctx, s, v)
}

// checkSame refuses a volume of the request's name that another request made.
func (r Request) checkSame(v *volume.Volume) error {
	switch {
	case !r.Size.allows(v.Size):
		return volume.ErrExists.Errorf("volume %q exists with a size of %d bytes: use another name", v.Name, v.Size)
	case v.Source != r.Source.ID && (!r.Source.Snapshot || !volume.SameSnapshot(v.Source, r.Source.ID)), r.mustBeNew:
		return volume.ErrExists.Errorf("volume %q exists with other content: use another name", v.Name)
	case !maps.Equal(v.Parameters, r.Class.Parameters) || v.Claim != r.Class.Claim ||
		v.Block != r.Class.Block || (v.FSType != "" && r.Class.FSType != "" && v.FSType != r.Class.FSType):
		return volume.ErrExists.Errorf("volume %q exists with other parameters: use another name", v.Name)
	}
	return nil
}

// findExisting gives what an earlier call has made under this name, if check accepts it.
// It removes the remains of a call that was cut short.
func (e *Engine) findExisting(disks pool.Candidates, name string, check func(*volume.Volume) error) (Volume, error) {
	for _, d := range disks {
		v, err := d.Lookup(volume.Key(name))
		switch {
		case err != nil || v == nil:
		case v.State == volume.Creating || v.State == volume.Placing:
			err = e.remove(d.Store, v)
		case v.State != volume.Ready:
			err = volume.ErrBusy.Errorf("an earlier volume named %q is still %s: try again", v.Name, v.State)
		default:
			if err = check(v); err == nil {
				// The driver that made it may have been killed before its last sync.
				return describe(d.Store, v), d.Store.Disk.SetState(v)
			}
		}
		if err != nil {
			return Volume{}, err
		}
	}
	return Volume{}, nil
}

// earlierData gives a claim the directory that it may reuse, or fails if it must wait for data that lies elsewhere.
// With neither, the claim is to get a new volume.
func (e *Engine) earlierData(ctx context.Context, disks pool.Candidates, p plan) (reused Volume, err error) {
	if p.Class.Reuse && !p.filled {
		reused, err = e.reuse(ctx, disks, p)
		if reused.Volume != nil || err != nil && !errors.Is(err, volume.ErrRefused) {
			return reused, err
		}
	}
	guard, guarded := e.options.Cluster.(ClaimGuard)
	if !guarded || p.Class.Claim == (volume.Claim{}) || p.Unclaimed != nil {
		return Volume{}, err
	}
	return Volume{}, cmp.Or(guard.CheckNewClaim(ctx, p.Class.Claim), err) // the guard's refusal has the command
}

// build records a new volume and makes its empty draft. The caller may fill it, and must then finish or abort it.
func (e *Engine) build(ctx context.Context, s *pool.Store, v *volume.Volume) error {
	if err := s.AddRecord(v); err != nil {
		return err
	}
	if e.marksNew(v) {
		_ = e.state.MarkNew(v.ID) // a full state folder must not stop a disk that has room
	}
	b, data := s.Backend(v), s.Draft(v)
	if err := b.Make(ctx, data); err != nil {
		return err
	}
	if !v.Hard() {
		return s.Space.JoinSoftProject(data)
	}
	if b.Traits().Preallocated { // else its blocks would count twice until it is finished
		use, _ := b.Measure(data, nil)
		s.Update(v, func(e *catalog.Entry) { e.Usage.Use = use })
	}
	return s.Space.Confirm()
}

// marksNew reports whether a volume is marked as new in the state folder. In a cluster, the mark lets one that gets
// no PV be deleted. It also keeps a retry from making a second volume while the first one's disk is away.
func (e *Engine) marksNew(v *volume.Volume) bool {
	if e.options.Cluster != nil {
		return v.Claim != (volume.Claim{}) && v.Move == "" && v.Replaced == nil && v.Standby == nil
	}
	return !v.Filled && len(e.pool.Slots()) > 1
}

// finish durably puts a whole draft into service. If it fails, nothing is left.
func (e *Engine) finish(ctx context.Context, s *pool.Store, v *volume.Volume) (Volume, error) {
	var err error
	if v.Filled {
		// Files at the path are ours to erase after a crash only if the record says that they were on their way.
		v = catalog.WithState(v, volume.Placing)
		s.Set(v)
		err = s.Disk.SetState(v)
	}
	if err == nil {
		if err = s.Disk.Place(v); errors.Is(err, fs.ErrExist) {
			err = s.OccupiedError(v)
		}
	}
	ready := catalog.WithState(v, volume.Ready)
	if v.Move != "" {
		ready.State = volume.Arrived
	} else if v.Standby != nil {
		ready.State = volume.Standby
	}
	if err == nil {
		err = s.Disk.SetState(ready)
	}
	if err != nil {
		return Volume{}, e.abort(ctx, s, v, err)
	}
	s.Update(v, func(e *catalog.Entry) { e.Usage.Known = e.Usage.Known || !v.Filled })
	s.Remeasure(v)
	s.Set(ready)
	if v.Filled {
		s.Space.SyncQuotas()
	}
	klog.InfoS("Created "+catalog.Noun(v), "volume", v.ID, "claim", v.Claim.String(), "path", s.HostPath(v),
		"backend", v.Backend, "size", volume.FormatBytes(v.Size))
	return describe(s, ready), nil
}

// abort undoes a creation, and gives back the error that was its cause.
func (e *Engine) abort(ctx context.Context, s *pool.Store, v *volume.Volume, cause error) error {
	if err := e.remove(s, v); err != nil {
		e.removeLater(s, v)
	} else if v.Filled {
		_ = s.Disk.RemoveDraft(ctx, string(v.ID)) // so that a retry finds the room; the purge takes what is left
	}
	return cause
}
