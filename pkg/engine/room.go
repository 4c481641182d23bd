package engine

import (
	"errors"
	"fmt"

	"github.com/localpath-csi/localpath-csi/pkg/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// A disk with less than this is full even for a soft volume.
	minSoftRoom = 1 << 20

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
	if e.volume.State == volume.Deleting {
		return ledger{reserved: reserved}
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

// room counts all disks on a store's filesystem as one.
func (disks survey) room(s *store) (room, error) {
	// The ledger is read first: if a volume takes its blocks in between, they count twice and not never.
	promised := s.promised()
	for _, d := range disks {
		if d.store != nil && d.store != s && d.store.filesystem == s.filesystem {
			promised.add(d.store.promised(), 1)
		}
	}
	space, err := s.disk.Root().Space()
	switch {
	case err != nil:
		return room{}, err
	case space.ReadOnly:
		return room{}, fmt.Errorf("disk %s is read-only", s.disk.Path())
	case space.Available-promised.owed < minSoftRoom || (space.Inodes > 0 && space.FreeInodes == 0):
		return room{}, fmt.Errorf("disk %s is full", s.disk.Path())
	}
	return roomIn(space, promised, s.keepFreePercent), nil
}

// remeasureQuotas keeps what a quota volume has just written from counting twice, and what it has just freed from being given away.
func (disks survey) remeasureQuotas(filesystem uint64) {
	for _, d := range disks {
		if d.store == nil || d.store.filesystem != filesystem {
			continue
		}
		for _, found := range d.store.entries() {
			if v := found.volume; v.Backend == volume.Quota && v.State == volume.Ready {
				d.store.remeasure(v)
			}
		}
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

// reserving runs work, which takes hard room in a step under e.placing and then allocates it.
// Blocks that are being allocated count twice, so work that finds no room runs again with the others done.
func (e *Engine) reserving(work func() error) error {
	e.allocating.RLock()
	err := work()
	e.allocating.RUnlock()
	if !errors.Is(err, volume.ErrNoSpace) {
		return err
	}
	e.allocating.Lock()
	defer e.allocating.Unlock()
	return work()
}
