package engine

import (
	"cmp"
	"slices"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Need is a hard volume that is expected to be asked for.
type Need struct {
	Name      string
	Size      int64
	Class     volume.Class
	ClassName string
}

// Fit reports whether Create would find room for all of these volumes, in this order. It reserves nothing.
// A volume that exists needs no room.
func (e *Engine) Fit(needs []Need) bool {
	disks := e.survey()
	defer disks.release()
	taken := map[uint64]int64{} // by filesystem
	left := func(o offer) int64 { return o.room - taken[o.store.filesystem] }
	// These go first: a volume that is made meanwhile then counts twice, and not never.
	needs = slices.DeleteFunc(slices.Clone(needs), func(need Need) bool { return disks.hold(need.Name) })
	for _, need := range needs {
		if need.Class.ConfigEntry == "" && e.config.Load().PerClass() {
			need.Class.ConfigEntry = need.ClassName
		}
		p, err := e.planDisks(need.Class)
		if err != nil {
			continue // Create says what is wrong with the class, on any node
		}
		offers, _ := disks.offers(p)
		if len(offers) == 0 {
			return false
		}
		best := slices.MaxFunc(offers, func(a, b offer) int { return cmp.Compare(left(a), left(b)) })
		size, err := best.size(SizeRange{Required: need.Size})
		if err != nil || size > left(best) {
			return false
		}
		taken[best.store.filesystem] += footprint(&best.volume, size)
	}
	return true
}

func (disks survey) hold(name string) bool {
	return slices.ContainsFunc(disks, func(d candidate) bool {
		v, _ := d.named(volume.Key(name)) // Create reports a damaged record
		return v != nil
	})
}
