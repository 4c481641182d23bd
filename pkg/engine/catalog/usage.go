package catalog

import (
	"errors"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// LargeEntries is the number of files above which a volume is large.
const LargeEntries = 8192

var errTooLarge = errors.New("too large to be measured now")

// Usage is a volume's last measurement.
type Usage struct {
	backend.Use
	Large bool
	Known bool // false from the driver's start until the first measurement ends
}

// SnapshotUsage takes a snapshot's usage from its record.
func SnapshotUsage(v *volume.Volume) Usage {
	return Usage{Use: backend.Use{Size: tree.Size{Bytes: v.Used}, Taken: v.Used}, Known: true}
}

// NoWalk is a pace for Measure that gives up on any walk.
func NoWalk(int) error { return errTooLarge }

// SmallOnly is a pace for Measure that gives up on a large volume.
func SmallOnly(entries int) error {
	if entries > LargeEntries {
		return errTooLarge
	}
	return nil
}

// Measure updates a volume's Usage. A walk calls pace as tree.Measure does.
func (c *Catalog) Measure(v *volume.Volume, pace func(entries int) error) {
	var use backend.Use
	walked := 0
	err := c.WithData(v, func(b backend.Backend, data backend.Data) (err error) {
		use, err = b.Measure(data, func(entries int) error {
			walked = entries
			return pace(entries)
		})
		return err
	})
	switch {
	case errors.Is(err, errTooLarge):
		c.Update(v, func(e *Entry) { e.Usage.Large = true })
	case err != nil:
		klog.V(2).InfoS("Cannot measure a volume", "volume", v.ID, "err", err)
	default:
		c.Update(v, func(e *Entry) {
			if e.Volume.Size == v.Size { // else it was measured before it grew
				e.Usage = Usage{Use: use, Large: walked > LargeEntries, Known: true}
			}
		})
	}
}

// Remeasure updates a hard volume's Usage, unless that takes a walk.
func (c *Catalog) Remeasure(v *volume.Volume) {
	if v.Hard() {
		c.Measure(v, NoWalk)
	}
}

// Reservation is what hard volumes and running copies have been promised, in bytes.
type Reservation struct {
	Reserved int64
	Owed     int64 // not yet taken from the filesystem, which still shows it as free
}

// count adds an entry to the totals, or with a sign of -1 takes it out. The caller holds c.mu.
func (c *Catalog) count(e *Entry, sign int64) {
	reserved := c.Node.Backends.Footprint(e.Volume, max(e.Volume.Size, e.GrowingTo))
	if e.Volume.State == volume.Deleting && e.GrowingTo == 0 {
		c.totals.Reserved += sign * min(reserved, e.Usage.Taken) // it is promised no more than it has
		return
	}
	c.totals.Reserved += sign * reserved
	c.totals.Owed += sign * (max(reserved-e.Usage.Taken, 0) + e.Granted + e.Volume.Shared)
}

func (c *Catalog) Reservation() Reservation {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.totals
}

// Visit calls onCleanup with each clean-up and then onEntry with each entry, all of one instant.
// Neither may call the catalog.
func (c *Catalog) Visit(onCleanup func(*Job), onEntry func(*Entry)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for job := range c.Cleanups.All {
		onCleanup(job)
	}
	for _, found := range c.entries {
		onEntry(found)
	}
}
