package engine

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/backend/quota"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Kubernetes always states a size. This is for other callers.
const defaultHardSize = 1 << 30

// candidate is one disk as a call found it.
type candidate struct {
	path string
	slotFacts
	store   *store // nil if offline
	offline error
	unfit   error
}

type survey []candidate

// survey looks at every disk. The caller releases the result.
func (e *Engine) survey() survey {
	var disks survey
	for _, slot := range e.allSlots() {
		s, err := slot.acquire()
		found := candidate{path: slot.path, slotFacts: slot.describe(), store: s, offline: err}
		if s != nil {
			found.unfit = s.unfit()
		} else {
			found.unfit = e.unfit(slot.path, "")
		}
		disks = append(disks, found)
	}
	return disks
}

func (disks survey) release() {
	for _, d := range disks {
		if d.store != nil {
			d.store.release()
		}
	}
}

// releaseOthers lets the other disks come and go during long work on one.
func (disks survey) releaseOthers(kept *store) {
	for i, d := range disks {
		if d.store != nil && d.store != kept {
			d.store.release()
			disks[i].store = nil
		}
	}
}

// offer is what one disk can give a class.
type offer struct {
	store  *store
	volume volume.Volume // with its backend chosen
	room   int64         // for a hard class, the largest size that fits
}

// offers lists the disks that can take a volume of the class, and says why the others cannot.
func (disks survey) offers(p plan) (offers []offer, refusals []string) {
	if p.nowhere != "" {
		return nil, []string{p.nowhere}
	}
	for _, d := range disks {
		if !p.allows(d.path) {
			continue
		}
		if o, err := disks.offer(d, p.Class); err != nil {
			refusals = append(refusals, err.Error())
		} else {
			offers = append(offers, o)
		}
	}
	return offers, refusals
}

func (disks survey) offer(d candidate, class volume.Class) (offer, error) {
	if d.store == nil || d.unfit != nil {
		return offer{}, cmp.Or(d.unfit, d.offline)
	}
	o := offer{store: d.store, volume: volume.Volume{Backend: volume.Dir}}
	room, err := disks.room(d.store)
	if err != nil || !class.Hard {
		o.room = room.soft
		return o, err
	}
	root := d.store.disk.Root()
	switch {
	case class.Backend != volume.Image && quota.Works(root) && (class.FSType == "" || class.FSType == root.FilesystemType()):
		o.volume = volume.Volume{Backend: volume.Quota}
	case class.Backend == volume.Quota:
		return o, fmt.Errorf("disk %s has no project quotas for this class (mount it with prjquota, or remove the class's backend)", d.path)
	default:
		o.volume = volume.Volume{Backend: volume.Image, Block: class.Block, FSType: class.FSType}
		if err := d.store.unableToMake(&o.volume); err != nil {
			return o, err
		}
	}
	if limits := o.limits(); room.hard-limits.Overhead >= limits.MinSize {
		o.room = (room.hard - limits.Overhead) &^ (1<<20 - 1)
	}
	return o, nil
}

func (o *offer) limits() backend.Limits { return backends[o.volume.Backend].Limits(&o.volume) }

// size is the one that the offer's backend gives for a range.
func (o *offer) size(r SizeRange) (int64, error) {
	size, least := r.Required, o.limits().MinSize
	if size == 0 && o.volume.Hard() {
		size = min(defaultHardSize, cmp.Or(r.Limit, defaultHardSize))
	}
	if size = max(size, least); !r.allows(size) {
		return 0, volume.ErrOutOfRange.Errorf("this class's smallest volume is %s: raise the limit", volume.FormatBytes(least))
	}
	return size, nil
}

// place plans a volume on the disk with most room, and reserves its path and its size there.
func (e *Engine) place(ctx context.Context, disks survey, p plan) (*store, *volume.Volume, error) {
	class := p.Class
	if class.Hard {
		e.placing.Lock()
		defer e.placing.Unlock()
	}
	offers, refusals := disks.offers(p)
	slices.SortStableFunc(offers, func(a, b offer) int { return cmp.Compare(b.room, a.room) })
	for _, o := range offers {
		size, err := o.size(p.Size)
		if err != nil {
			return nil, nil, err
		}
		needs := p.holds
		if class.Hard {
			needs = size
		}
		if needs > o.room {
			refusals = append(refusals, fmt.Sprintf("disk %s has room for %s, not %s", o.store.disk.Path(), volume.FormatBytes(o.room), volume.FormatBytes(needs)))
			continue
		}
		v := p.volume(o.store, o.volume, size)
		if err := backends[v.Backend].Prepare(o.store.disk.Root(), v); err != nil {
			return nil, nil, err
		}
		return o.store, v, o.store.claimFreePath(ctx, v)
	}
	return nil, nil, volume.ErrNoSpace.Errorf("node %s cannot take the volume: %s", e.options.Node, strings.Join(refusals, "; "))
}

// Capacity is the room that a node has for one class.
type Capacity struct {
	Available int64 // on all its filesystems
	Largest   int64 // the largest volume that fits now
}

// Unlimited is the Largest of a class whose sizes are not reserved.
const Unlimited = 1 << 62

// Capacity says what room the node has for volumes of a class.
func (e *Engine) Capacity(class volume.Class) Capacity {
	// Unless a parameter names the class's entry, the call does not say which it is, and any of the node's disks may serve.
	p := planOver(e.config.Load().Paths(e.options.Node), class)
	if class.ConfigEntry != "" {
		var err error
		if p, err = e.planDisks(class); err != nil {
			return Capacity{Available: Unlimited, Largest: Unlimited} // so that Create is called, and says what is wrong
		}
	}
	disks := e.survey()
	defer disks.release()
	offers, _ := disks.offers(p)
	var capacity Capacity
	counted := map[uint64]bool{}
	for _, o := range offers {
		if !counted[o.store.filesystem] {
			capacity.Available += o.room
		}
		counted[o.store.filesystem] = true
		capacity.Largest = max(capacity.Largest, o.room)
	}
	if !class.Hard && len(offers) > 0 {
		capacity.Largest = Unlimited
	}
	return capacity
}
