package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/engine/space"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Kubernetes always states a size. This is for other callers.
const defaultHardSize = 1 << 30

// plan is a request with all that it takes from the configuration and the cluster.
type plan struct {
	Request
	directory    string
	filled       bool
	contentBytes int64    // what it will be filled with, if that is known
	paths        []string // the disks that it may go to
	nowhere      string   // why there are none
}

func (e *Engine) plan(ctx context.Context, request Request) (p plan, err error) {
	class := request.Class
	details := sync.OnceValues(func() (volume.ClaimDetails, error) { return request.Details(ctx, e.options.Cluster) })
	var claim volume.ClaimDetails
	if class.ConfigEntry == "" && e.pool.Config().PerClass() {
		if claim, err = details(); errors.Is(err, volume.ErrOffline) {
			return p, err
		}
	}
	if p, err = e.planClass(class, claim.Class); err != nil {
		return p, err
	}
	p.Request = request
	p.directory, err = class.Directory(request.Name, details)
	return p, err
}

// planClass finds the disks that the configuration gives a class.
func (e *Engine) planClass(class volume.Class, className string) (plan, error) {
	c := e.pool.Config()
	if class.ConfigEntry == "" && c.PerClass() {
		class.ConfigEntry = className
	}
	paths, err := c.ClassPaths(e.options.Node, class.ConfigEntry)
	if err != nil {
		return plan{}, volume.ErrInvalid.Errorf("%w", err)
	}
	return planOver(paths, class), nil
}

func planOver(paths []string, class volume.Class) plan {
	p := plan{Request: Request{Class: class}, paths: paths}
	switch {
	case len(paths) == 0:
		p.nowhere = "it has no disk configured for this class"
	case class.NodePath == "":
	case slices.Contains(paths, class.NodePath):
		p.paths = []string{class.NodePath}
	default:
		p.paths = nil
		p.nowhere = fmt.Sprintf("nodePath %q is none of its disks (%s)", class.NodePath, strings.Join(paths, ", "))
	}
	return p
}

// allowed lists the disks that the volume may go to.
func (p *plan) allowed(disks pool.Candidates) []pool.Candidate {
	barred := func(d pool.Candidate) bool { return !slices.Contains(p.paths, d.Path) }
	return slices.DeleteFunc(slices.Clone(disks), barred)
}

// ranked is allowed, with the most room first.
func (p *plan) ranked(disks pool.Candidates) []pool.Candidate {
	allowed := p.allowed(disks)
	if len(allowed) < 2 {
		return allowed
	}
	room := map[string]int64{}
	for _, d := range allowed {
		if o, err := d.Offer(p.Class, 0); err == nil {
			room[d.Path] = o.Room
		}
	}
	slices.SortStableFunc(allowed, func(a, b pool.Candidate) int { return cmp.Compare(room[b.Path], room[a.Path]) })
	return allowed
}

// begin records a volume on the disk with most room, and builds its empty data as a draft.
func (e *Engine) begin(ctx context.Context, disks pool.Candidates, p plan) (*pool.Store, *volume.Volume, error) {
	var refusals []string
	ranked := p.ranked(disks)
	for _, d := range ranked {
		v, err := e.beginOn(ctx, d, p, len(ranked) > 1)
		if !errors.Is(err, volume.ErrNoSpace) {
			return d.Store, v, err
		}
		refusals = append(refusals, err.Error())
	}
	return nil, nil, volume.ErrNoSpace.Errorf("node %s cannot take the volume: %s",
		e.options.Node, cmp.Or(p.nowhere, strings.Join(refusals, "; ")))
}

// beginOn gives ErrNoSpace if another disk should be tried.
func (e *Engine) beginOn(ctx context.Context, d pool.Candidate, p plan, hasAlternative bool) (*volume.Volume, error) {
	s := d.Store
	if hasAlternative && s != nil {
		_, err := pool.Ask(d, func() (bool, error) { return true, s.Disk.Root().AwaitThaw(volume.MetaDir) })
		if err != nil {
			return nil, volume.ErrNoSpace.Errorf("%s", err.Error())
		}
	}
	v, err := p.volumeOn(d, 0)
	if errors.Is(err, volume.ErrNoSpace) && d.Responsive() {
		v, err = p.volumeAfterMakingRoom(d)
	}
	if err == nil {
		err = s.Backend(v).Prepare(s.Disk.Root(), v)
	}
	if err == nil {
		err = e.checkFreePath(ctx, s, v)
	}
	if err != nil {
		return nil, err
	}
	done, err := p.reserve(d, v)
	if err != nil {
		return nil, err
	}
	defer done()
	if err := e.build(ctx, s, v); err != nil {
		return nil, s.Space.NoteFailure(v, e.abort(ctx, s, v, err))
	}
	return v, nil
}

// volumeOn describes the volume that d would make, or fails if it would not fit with freed more bytes available.
func (p *plan) volumeOn(d pool.Candidate, freed int64) (*volume.Volume, error) {
	o, err := d.Offer(p.Class, freed)
	if err != nil {
		return nil, volume.ErrNoSpace.Errorf("%s", err.Error())
	}
	size, err := p.Size.choose(o)
	if err != nil {
		return nil, err
	}
	needs := p.contentBytes
	if p.Class.Hard {
		needs = size
	}
	if needs > o.Room {
		return nil, volume.ErrNoSpace.Errorf("disk %s has room for %s, not %s%s",
			d.Path, volume.FormatBytes(o.Room), volume.FormatBytes(needs), volume.KeptFreeNote(o.KeptFree))
	}
	v := p.volume(d.Store, o.Volume, size)
	if p.requested < size || size == o.MinSize {
		v.Requested = p.requested
	}
	return v, nil
}

// volumeAfterMakingRoom erases spares, and waits for running allocations, which count twice until they end.
func (p *plan) volumeAfterMakingRoom(d pool.Candidate) (v *volume.Volume, err error) {
	d.Store.Space.MakeRoom(func(freed int64) error {
		_, err := p.volumeOn(d, freed)
		return err
	})
	if !p.Class.Hard {
		return p.volumeOn(d, 0)
	}
	done, err := d.Store.Space.Reserve(func() (err error) { v, err = p.volumeOn(d, 0); return err })
	if err == nil {
		done()
	}
	return v, err
}

// reserve makes v the owner of its path and of its size. The caller calls done as for space.Account.Reserve.
func (p *plan) reserve(d pool.Candidate, v *volume.Volume) (done func(), err error) {
	if !v.Hard() {
		return func() {}, d.Store.Claim(v)
	}
	return d.Store.Space.Reserve(func() error {
		if _, err := p.volumeOn(d, 0); err != nil {
			return err
		}
		return d.Store.Claim(v)
	})
}

// volume is the new volume on a disk. Its backend's fields come from like.
func (p *plan) volume(s *pool.Store, like volume.Volume, size int64) *volume.Volume {
	v, class := catalog.WithState(&like, volume.Creating), p.Class
	v.ID, v.Name, v.Path, v.Size = volume.NewID(s.Disk.ID(), p.Name), p.Name, p.directory, size
	v.Root, v.Claim, v.Parameters, v.KeepSeconds = class.Root, class.Claim, class.Parameters, class.KeepSeconds
	v.Filled, v.Source, v.Move = p.filled, p.Source.ID, p.move
	v.MixedAccess, v.IgnoreFSGroup, v.History = p.MixedAccess, p.ignoreFSGroup, p.history
	if p.standby {
		v.Standby = &volume.StandbyCopy{}
	}
	return v
}

// choose gives the size in the range that an offer's backend would make.
func (r SizeRange) choose(o space.Offer) (int64, error) {
	size := r.Required
	if size == 0 && o.Volume.Hard() {
		size = min(defaultHardSize, cmp.Or(r.Limit, defaultHardSize))
	}
	size = max(size, o.MinSize)
	if !r.allows(size) {
		return 0, volume.ErrOutOfRange.Errorf("this class's smallest volume is %s: raise the limit",
			volume.FormatBytes(o.MinSize))
	}
	return size, nil
}

// checkFreePath fails if a volume owns v's path, or anything lies there. It may ask the cluster, so the caller holds
// no lock that other volumes need.
func (e *Engine) checkFreePath(ctx context.Context, s *pool.Store, v *volume.Volume) error {
	if err := s.CheckPath(v); err != nil {
		return err
	}
	switch occupied, err := s.Disk.Exists(v.Path); {
	case errors.Is(err, unix.ELOOP), errors.Is(err, unix.ENOTDIR), errors.Is(err, unix.EXDEV):
		return volume.ErrRefused.Errorf("a link, a file or a mount lies on the way to %s: move it away, "+
			"or change the pathPattern", s.HostPath(v))
	case err != nil:
		return err
	case occupied:
		return s.OccupiedError(v)
	}
	foreign, err := s.PlanParents(v)
	if err == nil && foreign {
		// The directory above may be a volume of local-path's that is not adopted yet.
		err = e.checkUnowned(ctx, s.HostPath(v), nil)
	}
	return err
}
