package engine

import (
	"cmp"
	"fmt"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/backend/quota"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Kubernetes always states a size. This is for other callers.
const defaultHardSize = 1 << 30

// candidate is one disk as a call found it.
type candidate struct {
	path string
	slot *slot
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
		s, err := slot.tryAcquire()
		found := candidate{path: slot.path, slot: slot, slotFacts: slot.describe(), store: s, offline: err}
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
		if o, err := d.offer(p.Class, d.spareBytes()); err != nil {
			refusals = append(refusals, err.Error())
		} else {
			offers = append(offers, o)
		}
	}
	return offers, refusals
}

func (d candidate) spareBytes() int64 {
	if d.store == nil {
		return 0
	}
	return d.store.spareBytes()
}

// offer is what the disk could give once so many more bytes are free.
func (d candidate) offer(class volume.Class, freed int64) (offer, error) {
	switch {
	case d.store == nil || d.unfit != nil:
		return offer{}, cmp.Or(d.unfit, d.offline)
	case d.stalled():
		return offer{}, d.slot.hangError()
	}
	return ask(d, func() (offer, error) { return d.store.offer(class, freed) })
}

func (s *store) offer(class volume.Class, freed int64) (offer, error) {
	o := offer{store: s, volume: volume.Volume{Backend: volume.Dir}}
	room, err := s.roomWith(freed)
	if err != nil || !class.Hard {
		o.room = room.soft
		return o, err
	}
	// An image is the default even where a quota would be faster, since the owner of a file can take it out of a quota.
	root, wantsQuota := s.disk.Root(), class.Backend == volume.Quota || (class.Backend == "" && class.PreferQuota)
	switch {
	case wantsQuota && quota.Works(root) && (class.FSType == "" || class.FSType == root.FilesystemType()):
		o.volume = volume.Volume{Backend: volume.Quota}
	case class.Backend == volume.Quota:
		return o, fmt.Errorf("disk %s has no project quotas for this class (mount it with prjquota, "+
			"or remove the class's backend)", s.disk.Path())
	default:
		o.volume = volume.Volume{Backend: volume.Image, Block: class.Block, FSType: class.FSType}
		if err := s.unableToMake(&o.volume); err != nil {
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
		return 0, volume.ErrOutOfRange.Errorf("this class's smallest volume is %s: raise the limit",
			volume.FormatBytes(least))
	}
	return size, nil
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
	// Unless a parameter names the class's entry, the call does not say which it is, and any of the node's disks may
	// serve.
	p := planOver(e.config.Load().Paths(e.options.Node), class)
	if class.ConfigEntry != "" {
		var err error
		if p, err = e.planDisks(class); err != nil {
			// so that Create is called, and says what is wrong
			return Capacity{Available: Unlimited, Largest: Unlimited}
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
