// Package space decides what fits on a disk, and reserves it. The disks on one filesystem count as one.
//
// Soft room is what is free and owed to no one. Hard room is what hard volumes may still reserve, which leaves out a
// share that is kept free. A spare is a copy that a move has left in the trash: it counts as room, and is erased when
// that is needed. A Grant gives a copy room in steps.
//
// Lock order: Grant.mu, then a filesystem's allocating, placing, limiting and mu, then the locks of a catalog.
package space

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// A disk with less than this is full even for a soft volume.
	minSoftRoom = 1 << 20
	// A filesystem takes blocks for itself that it charges to no file and no quota.
	metadataMargin = 4 << 20

	// The kubelet reports DiskPressure below 15% free on the filesystem of its images, and below 10% on its own.
	keepFreeOnSystem = 16
	keepFreeOnOthers = 10

	// A call that needs room waits this long for spares to be erased, and is otherwise tried again later.
	spareTimeout = 10 * time.Second
	sparePoll    = 20 * time.Millisecond
)

// DefaultKeepFreePercent is the share of one of the host's filesystems that hard volumes may not reserve.
func DefaultKeepFreePercent(host *linux.Dir, filesystem uint64) int64 {
	for _, system := range []string{"/", "/var/lib", "/var/lib/containerd", "/var/lib/containers", "/var/lib/kubelet"} {
		if dir, err := host.Resolve(system); err == nil {
			found, _ := dir.FilesystemID()
			dir.Close()
			if found == filesystem {
				return keepFreeOnSystem
			}
		}
	}
	return keepFreeOnOthers
}

// Filesystems are those of one node's disks.
type Filesystems struct{ byID sync.Map }

type filesystem struct {
	id         uint64
	allocating sync.RWMutex // read-held from a reservation until its blocks are allocated
	placing    sync.Mutex   // held from reading the room until it is reserved
	limiting   sync.Mutex   // held from reading the quotas until the soft volumes' limit is set

	mu     sync.Mutex
	online []*catalog.Catalog
}

// Account is the room of one disk.
type Account struct {
	catalog         *catalog.Catalog
	disk            *disk.Disk
	backends        backend.Set
	filesystem      *filesystem
	keepFreePercent int64
	quotas          quotaState
	unsupported     sync.Map // an image's format, to an unsupportedFormat
}

// NewAccount opens the account of a disk on the filesystem with this id. Other disks count it from Join until Leave.
func (all *Filesystems) NewAccount(c *catalog.Catalog, id uint64, keepFreePercent int64) *Account {
	found, _ := all.byID.LoadOrStore(id, &filesystem{id: id})
	a := &Account{catalog: c, disk: c.Disk, backends: c.Node.Backends, keepFreePercent: keepFreePercent}
	a.filesystem, _ = found.(*filesystem)
	for _, b := range a.backends {
		if quotas, ok := b.(backend.ProjectQuotas); ok {
			a.quotas.backend = quotas
		}
	}
	return a
}

// Join is called when the disk comes online.
func (a *Account) Join() {
	a.filesystem.mu.Lock()
	defer a.filesystem.mu.Unlock()
	a.filesystem.online = append(a.filesystem.online, a.catalog)
}

// Leave is called when the disk goes offline.
func (a *Account) Leave() {
	f := a.filesystem
	f.mu.Lock()
	defer f.mu.Unlock()
	f.online = slices.DeleteFunc(f.online, func(c *catalog.Catalog) bool { return c == a.catalog })
}

// catalogs lists this disk's and the others on its filesystem. Only their memory may be used without TryRetain.
func (a *Account) catalogs() []*catalog.Catalog {
	a.filesystem.mu.Lock()
	defer a.filesystem.mu.Unlock()
	found := []*catalog.Catalog{a.catalog}
	for _, c := range a.filesystem.online {
		if c != a.catalog {
			found = append(found, c)
		}
	}
	return found
}

// room is what the filesystem can give once so many more bytes are free. With an error it is none.
func (a *Account) room(freed int64) (soft, hard int64, err error) {
	// Reservations are read first: if a volume takes its blocks in between, they count twice instead of not at all.
	reserved, owed := int64(0), a.quotas.owedByOthers.Load()
	for _, c := range a.catalogs() {
		r := c.Reservation()
		reserved, owed = reserved+r.Reserved, owed+r.Owed
	}
	space, err := a.disk.Root().Space()
	soft = space.Available + freed - owed
	switch {
	case err != nil:
		return 0, 0, err
	case space.ReadOnly:
		return 0, 0, fmt.Errorf("disk %s is read-only", a.disk.Path())
	case soft-a.quotas.margin.Load() < minSoftRoom, space.Inodes > 0 && space.FreeInodes == 0:
		return 0, 0, fmt.Errorf("disk %s is full", a.disk.Path())
	}
	// The second bound holds even if a volume has freed blocks since it was last measured.
	return soft, max(min(soft, space.Total-reserved)-a.keptOf(space.Total), 0), nil
}

func (a *Account) keptOf(total int64) int64 { return total / 100 * a.keepFreePercent }

// KeptFree is the part of the filesystem that a hard or a soft volume may not take.
func (a *Account) KeptFree(isHard bool) int64 {
	if !isHard {
		return 0
	}
	space, _ := a.disk.Root().Space()
	return a.keptOf(space.Total)
}

// HardRoom is what hard volumes may reserve once so many more bytes are free.
func (a *Account) HardRoom(freed int64) int64 { return a.Room(true, freed) }

// Room is what a hard or a soft volume may take once so many more bytes are free.
func (a *Account) Room(isHard bool, freed int64) int64 {
	soft, hard, _ := a.room(freed)
	if isHard {
		return hard
	}
	return soft
}

// Reserve runs take, which checks the room and claims some in the catalog. If that succeeds, the caller allocates the
// blocks and then calls done. Until then they count twice, so a take that finds no room is run again once all other
// allocations have ended.
func (a *Account) Reserve(take func() error) (done func(), err error) {
	f := a.filesystem
	takeAlone := func() error {
		f.placing.Lock()
		defer f.placing.Unlock()
		return take()
	}
	f.allocating.RLock()
	if err = takeAlone(); err == nil {
		return f.allocating.RUnlock, nil
	}
	f.allocating.RUnlock()
	if !errors.Is(err, volume.ErrNoSpace) {
		return nil, err
	}
	f.allocating.Lock()
	err = takeAlone()
	f.allocating.Unlock()
	if err != nil {
		return nil, err
	}
	f.allocating.RLock()
	return f.allocating.RUnlock, nil
}

// Check fails with ErrNoSpace unless something fits once so many more bytes are free.
type Check func(freed int64) error

// ReserveSize is Reserve for a volume that the catalog has. It sets the entry's GrowingTo, which the caller clears.
func (a *Account) ReserveSize(v *volume.Volume, size int64, check Check) (done func(), err error) {
	a.SyncQuotas() // for what other nodes have reserved
	a.remeasureQuotas()
	a.MakeRoom(check)
	return a.Reserve(func() error {
		err := check(0)
		if err == nil {
			a.catalog.Update(v, func(e *catalog.Entry) { e.GrowingTo = size })
		}
		return err
	})
}

// Confirm follows the allocation of a hard volume. Nodes that share a filesystem, as kind's do, have no lock in common.
// So each looks again once its reservation shows in the filesystem, and of two that race, the later sees both.
func (a *Account) Confirm() error {
	left, total, err := a.limitSoftVolumes()
	// Metadata and running pods take some of the share that is kept free.
	if err == nil && left < a.keptOf(total)/2-metadataMargin {
		return volume.ErrNoSpace.Errorf("another node or program took the room on disk %s at the same moment",
			a.disk.Path())
	}
	return err
}

// SpareBytes is what the spares on the filesystem take.
func (a *Account) SpareBytes() (bytes int64) {
	for _, c := range a.catalogs() {
		for _, spare := range spares(c) {
			bytes += spare.Usage.Taken
		}
	}
	return bytes
}

// MakeRoom erases the spares on the filesystem if check fails now, and passes with their bytes freed.
// It must not be called between Reserve and its done.
func (a *Account) MakeRoom(check Check) {
	spare := a.SpareBytes()
	if spare == 0 || !errors.Is(check(0), volume.ErrNoSpace) || check(spare) != nil {
		return
	}
	catalogs := a.catalogs()
	for _, c := range catalogs {
		if c.TryRetain() {
			purgeSpares(c)
			c.Release()
		}
	}
	hasSpares := func(c *catalog.Catalog) bool { return len(spares(c)) > 0 }
	for start := time.Now(); slices.ContainsFunc(catalogs, hasSpares) && time.Since(start) < spareTimeout; {
		time.Sleep(sparePoll)
	}
}

// TrimSpares erases the disk's spares if it is down to the share that is kept free, which counts as at least 5%.
func (a *Account) TrimSpares() {
	if len(spares(a.catalog)) == 0 {
		return
	}
	space, err := a.disk.Root().Space()
	if err == nil && space.Available < max(a.keptOf(space.Total), space.Total/20) {
		purgeSpares(a.catalog)
	}
}

func spares(c *catalog.Catalog) (found []catalog.Cleanup) {
	for job := range c.Cleanups.All {
		if job.Value.Volume.Spare {
			found = append(found, job.Value)
		}
	}
	return found
}

func purgeSpares(c *catalog.Catalog) {
	for _, spare := range spares(c) {
		if job := c.WithdrawPurge(spare.Volume.ID); job != nil {
			klog.InfoS("Erasing the copy that a move has left, since its room is needed", "volume", spare.Volume.ID)
			c.PurgeLater(catalog.WithState(job.Value.Volume, volume.Purging), job.Value.Usage)
		}
	}
}
