package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// begin records a volume on the disk with most room, and builds its empty data as a draft.
func (e *Engine) begin(ctx context.Context, disks survey, p plan) (*store, *volume.Volume, error) {
	var refusals []string
	ranked := disks.ranked(p)
	for _, d := range ranked {
		v, err := d.begin(ctx, p, len(ranked) > 1)
		if !errors.Is(err, volume.ErrNoSpace) {
			return d.store, v, err
		}
		refusals = append(refusals, err.Error())
	}
	return nil, nil, volume.ErrNoSpace.Errorf("node %s cannot take the volume: %s",
		e.options.Node, cmp.Or(p.nowhere, strings.Join(refusals, "; ")))
}

// ranked lists the disks that a volume may go to, the best first.
func (disks survey) ranked(p plan) []candidate {
	allowed := slices.DeleteFunc(slices.Clone(disks), func(d candidate) bool { return !p.allows(d.path) })
	if len(allowed) < 2 {
		return allowed
	}
	room := map[*slot]int64{}
	for _, d := range allowed {
		if o, err := d.offer(p.Class, 0); err == nil {
			room[d.slot] = o.room
		}
	}
	slices.SortStableFunc(allowed, func(a, b candidate) int { return cmp.Compare(room[b.slot], room[a.slot]) })
	return allowed
}

// stalled reports whether a new record has long been on its way. A dead device may answer all else from the cache.
func (d candidate) stalled() bool {
	for _, value := range d.store.writing.Range {
		if began, ok := value.(time.Time); ok && time.Since(began) > d.slot.timeout() {
			return true
		}
	}
	return false
}

// begin gives ErrNoSpace if another disk should be tried.
func (d candidate) begin(ctx context.Context, p plan, hasAlternative bool) (*volume.Volume, error) {
	s := d.store
	if hasAlternative && s != nil {
		if _, err := ask(d, func() (bool, error) { return true, s.disk.Root().AwaitThaw(volume.MetaDir) }); err != nil {
			return nil, volume.ErrNoSpace.Errorf("%s", err.Error())
		}
	}
	v, err := d.planVolume(p, 0)
	if errors.Is(err, volume.ErrNoSpace) && s != nil && !d.slot.watchdog.hung() && !d.stalled() {
		v, err = d.planAgain(p)
	}
	if err == nil {
		err = backends[v.Backend].Prepare(s.disk.Root(), v)
	}
	if err == nil {
		err = s.checkFreePath(ctx, v)
	}
	if err != nil {
		return nil, err
	}
	done, err := d.claim(p, v)
	if err != nil {
		return nil, err
	}
	defer done()
	if err = s.build(ctx, v); err == nil {
		return v, nil
	}
	if err = s.abort(ctx, v, err); v.Backend == volume.Image && errors.Is(err, errors.ErrUnsupported) {
		return nil, s.noteUnable(v, err)
	}
	return nil, err
}

// planAgain is for a volume that has found no room. Spare copies give way, and allocations count twice until they end.
func (d candidate) planAgain(p plan) (v *volume.Volume, err error) {
	d.store.makeRoom(func(freed int64) error {
		_, err := d.planVolume(p, freed)
		return err
	})
	if !p.Class.Hard {
		return d.planVolume(p, 0)
	}
	done, err := d.store.reserve(func() (err error) { v, err = d.planVolume(p, 0); return err })
	if err == nil {
		done()
	}
	return v, err
}

// claim makes v the owner of its path and of its size. The caller calls done as for reserve.
func (d candidate) claim(p plan, v *volume.Volume) (done func(), err error) {
	if !v.Hard() {
		return func() {}, d.store.claimPath(v)
	}
	return d.store.reserve(func() error {
		if _, err := d.planVolume(p, 0); err != nil {
			return err
		}
		return d.store.claimPath(v)
	})
}

// planVolume describes the volume as the disk would make it, if that has room once so many more bytes are free.
func (d candidate) planVolume(p plan, freed int64) (*volume.Volume, error) {
	o, err := d.offer(p.Class, freed)
	if err != nil {
		return nil, volume.ErrNoSpace.Errorf("%s", err.Error())
	}
	size, err := o.size(p.Size)
	if err != nil {
		return nil, err
	}
	needs := p.holds
	if p.Class.Hard {
		needs = size
	}
	if needs > o.room {
		return nil, volume.ErrNoSpace.Errorf("disk %s has room for %s, not %s",
			d.path, volume.FormatBytes(o.room), volume.FormatBytes(needs))
	}
	v := p.volume(d.store, o.volume, size)
	if p.requested < size || size == o.limits().MinSize {
		v.Requested = p.requested
	}
	return v, nil
}
