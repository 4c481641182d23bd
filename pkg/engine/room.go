package engine

import (
	"errors"
	"fmt"
	"sync"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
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
)

// keepFreePercent is the share of a filesystem that hard volumes may not reserve.
func (e *Engine) keepFreePercent(filesystem uint64) int64 {
	if e.options.KeepFreePercent != nil {
		return *e.options.KeepFreePercent
	}
	for _, system := range []string{"/", "/var/lib", "/var/lib/containerd", "/var/lib/containers", "/var/lib/kubelet"} {
		if dir, err := e.host.Resolve(system); err == nil {
			found, _ := dir.FilesystemID()
			if dir.Close(); found == filesystem {
				return keepFreeOnSystem
			}
		}
	}
	return keepFreeOnOthers
}

// ledger sums up hard volumes. Each store keeps its own current, so that no call has to add them up.
type ledger struct {
	reserved int64 // promised in all
	owed     int64 // promised and not yet taken from the filesystem, which still shows it as free
}

func footprint(v *volume.Volume, size int64) int64 {
	if !v.Hard() {
		return 0
	}
	return size + backends[v.Backend].Limits(v).Overhead
}

func (e *entry) ledger() ledger {
	reserved := footprint(e.volume, max(e.volume.Size, e.growingTo))
	if e.volume.State == volume.Deleting && e.growingTo == 0 {
		return ledger{reserved: min(reserved, e.usage.Taken)} // it is promised no more than it has
	}
	return ledger{reserved: reserved, owed: max(reserved-e.usage.Taken, 0) + e.granted + e.volume.Shared}
}

func (l *ledger) add(other ledger, sign int64) {
	l.reserved += sign * other.reserved
	l.owed += sign * other.owed
}

// room is what a filesystem can still give.
type room struct {
	soft, hard int64
}

// neighbours lists the store and all others on its filesystem. Only their memory may be used without retain.
func (s *store) neighbours() []*store {
	found := []*store{s}
	for _, slot := range s.engine.allSlots() {
		if n := slot.describe().served; n != nil && n != s && n.filesystem == s.filesystem {
			found = append(found, n)
		}
	}
	return found
}

// roomWith is the room once so many more bytes are free. It counts all disks on a store's filesystem as one.
func (s *store) roomWith(freed int64) (room, error) {
	// The ledger is read first: if a volume takes its blocks in between, they count twice and not never.
	promised := ledger{owed: s.quotas.owedByOthers.Load()}
	for _, n := range s.neighbours() {
		promised.add(n.promised(), 1)
	}
	space, err := s.disk.Root().Space()
	space.Available += freed
	switch {
	case err != nil:
		return room{}, err
	case space.ReadOnly:
		return room{}, fmt.Errorf("disk %s is read-only", s.disk.Path())
	case space.Available-promised.owed-s.quotas.margin.Load() < minSoftRoom, space.Inodes > 0 && space.FreeInodes == 0:
		return room{}, fmt.Errorf("disk %s is full", s.disk.Path())
	}
	return roomIn(space, promised, s.keepFreePercent), nil
}

// remeasureQuotas keeps what a quota volume has just written from counting twice, and what it has just freed from being
// given away.
func (s *store) remeasureQuotas() {
	for _, n := range s.neighbours() {
		if !n.retain() {
			continue
		}
		for _, found := range n.entries() {
			if v := found.volume; v.Backend == volume.Quota && v.State == volume.Ready {
				n.remeasure(v)
			}
		}
		n.release()
	}
}

func roomIn(space linux.Space, promised ledger, keepFreePercent int64) room {
	soft := space.Available - promised.owed
	// The second bound holds even if a volume has freed blocks since it was last measured.
	hard := min(soft, space.Total-promised.reserved) - space.Total/100*keepFreePercent
	return room{soft: soft, hard: max(hard, 0)}
}

func (s *store) promised() ledger {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ledger
}

// roomLocks order the calls that take room from one filesystem. They are taken in this order.
type roomLocks struct {
	allocating sync.RWMutex // read-held from a reservation until its blocks are allocated
	placing    sync.Mutex   // held from reading the room until it is reserved
	limiting   sync.Mutex   // held from reading the quotas until the soft volumes' limit is set
}

func (s *store) locks() *roomLocks {
	found, _ := s.engine.filesystems.LoadOrStore(s.filesystem, &roomLocks{})
	locks, _ := found.(*roomLocks)
	return locks
}

// reserve runs take, which checks the room and takes some in the ledger. If that succeeds, the caller allocates the
// blocks and then calls done. Until then they count twice, so a take that finds no room runs again with the others
// done.
func (s *store) reserve(take func() error) (done func(), err error) {
	locks := s.locks()
	takeAlone := func() error {
		locks.placing.Lock()
		defer locks.placing.Unlock()
		return take()
	}
	locks.allocating.RLock()
	if err = takeAlone(); err == nil {
		return locks.allocating.RUnlock, nil
	}
	locks.allocating.RUnlock()
	if !errors.Is(err, volume.ErrNoSpace) {
		return nil, err
	}
	locks.allocating.Lock()
	err = takeAlone()
	locks.allocating.Unlock()
	if err != nil {
		return nil, err
	}
	locks.allocating.RLock()
	return locks.allocating.RUnlock, nil
}

// confirmRoom follows the making of a hard volume. Nodes that share a filesystem, as kind's do, have no lock in common.
// So each looks again once its reservation shows in the filesystem, and of two that race, the later sees both.
func (s *store) confirmRoom() error {
	left, total, err := s.guardQuotas()
	// Metadata and running pods take some of the share that is kept free.
	if err == nil && left < total/100*s.keepFreePercent/2-metadataMargin {
		return volume.ErrNoSpace.Errorf("another node or program took the room on disk %s at the same moment",
			s.disk.Path())
	}
	return err
}

// reserveRestored takes the room that a hard volume gave up in the trash. The caller has claimed its path,
// and calls done once it is ready or gone.
func (s *store) reserveRestored(v *volume.Volume) (done func(), err error) {
	if !v.Hard() {
		return func() {}, nil
	}
	parent, name := s.disk.Trashed(v)
	data := backend.Data{Parent: parent, Name: name, Volume: v}
	if use, err := backends[v.Backend].Measure(data, func(int) error { return errTooLarge }); err == nil {
		s.update(v, func(e *entry) { e.usage.Use = use })
	}
	s.tendQuotas()
	s.remeasureQuotas()
	check := func(freed int64) error {
		room, _ := s.roomWith(freed) // a full disk has none
		if needs := footprint(v, v.Size) - s.usageOf(v).Taken; needs > room.hard {
			return volume.ErrNoSpace.Errorf("volume %s stays in the trash: its hard size needs %s more, and disk %s "+
				"on node %s has room for %s. Free space there, and try again",
				v.ID, volume.FormatBytes(needs), s.disk.Path(), s.engine.options.Node, volume.FormatBytes(room.hard))
		}
		return nil
	}
	s.makeRoom(check)
	reserved, err := s.reserve(func() error {
		err := check(0)
		if err == nil {
			s.update(v, func(e *entry) { e.growingTo = v.Size })
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	reserved()
	s.tendQuotas()
	return func() { s.update(v, func(e *entry) { e.growingTo = 0 }) }, nil
}
