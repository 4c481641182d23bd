package engine

import (
	"cmp"
	"slices"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/engine/space"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Capacity is the room that a node has for one class.
type Capacity struct {
	Available int64 // on all its filesystems
	Largest   int64 // the largest volume that fits now
}

// Capacity says what room the node has for volumes of a class.
func (e *Engine) Capacity(class volume.Class) (capacity Capacity) {
	// Unless a parameter names the class's entry, the call does not say which it is, so any disk may serve.
	p := planOver(e.pool.Config().Paths(e.options.Node), class)
	if class.ConfigEntry != "" {
		var err error
		if p, err = e.planClass(class, ""); err != nil {
			// so that Create is called to say why
			return Capacity{Available: volume.Unlimited, Largest: volume.Unlimited}
		}
	}
	disks := e.pool.Candidates()
	defer disks.Release()
	offers, _ := p.offers(disks)
	counted := map[uint64]bool{}
	for _, o := range offers {
		if !counted[o.Filesystem] {
			capacity.Available += o.Room
		}
		counted[o.Filesystem] = true
		capacity.Largest = max(capacity.Largest, o.Room)
	}
	if !class.Hard && len(offers) > 0 {
		capacity.Largest = volume.Unlimited
	}
	return capacity
}

// offers lists the disks that can take the volume, counting spares as room, and says why the others cannot.
func (p *plan) offers(disks pool.Candidates) (offers []space.Offer, refusals []string) {
	if p.nowhere != "" {
		return nil, []string{p.nowhere}
	}
	for _, d := range p.allowed(disks) {
		var spare int64
		if d.Store != nil {
			spare = d.Store.Space.SpareBytes()
		}
		if o, err := d.Offer(p.Class, spare); err != nil {
			refusals = append(refusals, err.Error())
		} else {
			offers = append(offers, o)
		}
	}
	return offers, refusals
}

// DiskCapacity is what one disk could give a volume.
type DiskCapacity struct {
	Disk       string
	Filesystem uint64 // disks that share one share their room
	Room       int64  // a hard volume's largest size, or the most that a soft one may hold
	Overhead   int64  // that a hard volume takes beyond its size
	KeptFree   int64  // that Room leaves out
}

// CapacityByDisk lists the disks that could take a volume of a class now, or says why there are none. It reserves
// nothing.
func (e *Engine) CapacityByDisk(class volume.Class, className string) (offers []DiskCapacity, _ error) {
	p, err := e.planClass(class, className)
	if err != nil {
		return nil, err
	}
	disks := e.pool.Candidates()
	defer disks.Release()
	found, refusals := p.offers(disks)
	if len(found) == 0 {
		return nil, volume.ErrNoSpace.Errorf("%s", strings.Join(refusals, "; "))
	}
	for _, o := range found {
		offers = append(offers, DiskCapacity{
			Disk: o.Disk, Filesystem: o.Filesystem, Room: o.Room, Overhead: o.Overhead, KeptFree: o.KeptFree,
		})
	}
	return offers, nil
}

// UnfitFor gives the UnfitError of one of a class's disks, unless another of them could take a volume.
func (e *Engine) UnfitFor(class volume.Class, className string) error {
	p, err := e.planClass(class, className)
	if err != nil {
		return nil // Create reports a bad class
	}
	disks := e.pool.Candidates()
	defer disks.Release()
	if offers, _ := p.offers(disks); len(offers) > 0 {
		return nil
	}
	for _, d := range p.allowed(disks) {
		if d.Unfit != nil {
			return d.Unfit
		}
	}
	return nil
}

// PendingVolume is a hard volume that is expected to be asked for.
type PendingVolume struct {
	Name      string
	Size      int64
	Class     volume.Class
	ClassName string
}

// Fit reports whether Create would find room for all of these volumes, in this order. It reserves nothing.
// A volume that exists needs no room.
func (e *Engine) Fit(needs []PendingVolume) bool {
	disks := e.pool.Candidates()
	defer disks.Release()
	// Those that exist are left out before the room is read, so one that is made meanwhile counts twice at worst.
	needs = slices.DeleteFunc(slices.Clone(needs), func(need PendingVolume) bool {
		return slices.ContainsFunc(disks, func(d pool.Candidate) bool {
			v, _ := d.Lookup(volume.Key(need.Name)) // Create reports a damaged record
			return v != nil
		})
	})
	taken := map[uint64]int64{} // by filesystem
	left := func(o space.Offer) int64 { return o.Room - taken[o.Filesystem] }
	for _, need := range needs {
		p, err := e.planClass(need.Class, need.ClassName)
		if err != nil {
			continue // Create says what is wrong with the class, on any node
		}
		offers, _ := p.offers(disks)
		if len(offers) == 0 {
			return false
		}
		best := slices.MaxFunc(offers, func(a, b space.Offer) int { return cmp.Compare(left(a), left(b)) })
		size, err := SizeRange{Required: need.Size}.choose(best)
		if err != nil || size > left(best) {
			return false
		}
		taken[best.Filesystem] += e.options.Backends.Footprint(&best.Volume, size)
	}
	return true
}
