package engine

import (
	"errors"
	"fmt"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// checkPlace refuses a path that leads to, or into, what the node serves already.
func (s *slot) checkPlace() error {
	e := s.engine
	if next := s.successor(); next != nil {
		return fmt.Errorf("it is now served as disk %s", next.path)
	}
	if root, err := e.host.ResolveStat(s.path); err == nil {
		if twin := e.onlineSlot(func(f slotFacts) bool { return f.root == root.FileID }); twin != nil {
			return fmt.Errorf("it is the same folder as disk %s: list only one of them", twin.path)
		}
	}
	if around := e.volumeAround(s.path); around != "" {
		return fmt.Errorf("it lies inside volume %s, and would be erased with it: use another path", around)
	}
	return nil
}

// successor is the configured slot that leads to the same folder as this unconfigured one, as after `mv old new; ln -s
// new old`.
func (s *slot) successor() *slot {
	if s.describe().configured {
		return nil
	}
	root, err := s.engine.host.ResolveStat(s.path)
	for _, other := range s.engine.allSlots() {
		if err != nil || !other.describe().configured {
			continue
		}
		found, err := bounded(other, func() (linux.Stat, error) { return s.engine.host.ResolveStat(other.path) }, nil)
		if err == nil && found.FileID == root.FileID {
			return other
		}
	}
	return nil
}

// checkNotACopy keeps a copy of a disk, whose data may be stale, from standing in for the disk while that is away.
// An identity may turn up at a new path only if its old path is no longer configured and the two were never seen
// together.
func (s *slot) checkNotACopy(id volume.DiskID, accepted bool) error {
	e := s.engine
	if twin := e.onlineSlot(func(f slotFacts) bool { return f.id == id }); twin != nil {
		return errors.Join(
			fmt.Errorf("it is a copy of disk %s, and only one of them can be served: take one of them away", twin.path),
			e.state.MarkCopy(s.path))
	}
	suspect := e.state.IsCopy(s.path)
	if s.describe().id != id {
		for _, other := range e.allSlots() {
			facts := other.describe()
			suspect = suspect || (facts.id == id && (facts.configured || other.watchdog.hung()))
		}
	}
	if suspect && !accepted {
		return fmt.Errorf("it may be an old copy of a disk that is away. If it has the latest data, run `%s`",
			e.options.Command("accept-disk", s.path))
	}
	return nil
}
