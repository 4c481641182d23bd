package engine

import (
	"context"
	"errors"
	"maps"
	"path"
	"slices"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const lostWithMemory = "was kept in memory, which has been emptied, as by a reboot: " +
	"delete its claim and its pod to start afresh"

var errOtherDisk = errors.New("which this node does not have")

// Configure says which paths get new volumes. Any other disk that the node remembers is served until it is empty.
func (e *Engine) Configure(c *config.Config) {
	paths, remembered := c.Paths(e.options.Node), e.state.Disks()
	e.mu.Lock()
	defer e.mu.Unlock()
	// Remembered disks come first, so that a newly attached copy of one does not take its place.
	for _, p := range slices.Concat(slices.Sorted(maps.Keys(remembered)), paths) {
		e.slotAt(p, remembered[p])
	}
	for _, s := range e.slots {
		s.facts.configured = slices.Contains(paths, s.path)
	}
	e.config.Store(c)
}

// slotAt finds the slot of a path, or adds one. The caller holds e.mu.
func (e *Engine) slotAt(diskPath string, id volume.DiskID) *slot {
	for _, s := range e.slots {
		if s.path == diskPath {
			return s
		}
	}
	e.slots = append(e.slots, &slot{engine: e, path: diskPath, facts: slotFacts{id: id}})
	return e.slots[len(e.slots)-1]
}

// acquirePath opens the disk at a path, making the path a disk if it is none. The caller releases the store.
func (e *Engine) acquirePath(diskPath string) (*store, error) {
	e.mu.Lock()
	s := e.slotAt(diskPath, "")
	s.facts.wanted++
	e.mu.Unlock()
	defer func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		s.facts.wanted--
	}()
	return s.tryAcquire()
}

// AcceptDisk takes whatever is at an offline disk's path as the disk from now on.
// The volumes of a disk so replaced count as gone, and their deletion succeeds.
func (e *Engine) AcceptDisk(diskPath string) error {
	for _, s := range e.allSlots() {
		if s.path == path.Clean(diskPath) {
			return s.lockAndRefresh(disk.Options{Accept: true})
		}
	}
	return volume.ErrNotFound.Errorf("node %s has no disk at %q: `%s` lists them", e.options.Node, diskPath,
		e.options.Command("disks"))
}

func (e *Engine) allSlots() []*slot {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Clone(e.slots)
}

func (e *Engine) onlineSlot(matches func(slotFacts) bool) *slot {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, s := range e.slots {
		if s.facts.served != nil && matches(s.facts) {
			return s
		}
	}
	return nil
}

// volumeAround names the volume that a host path lies in, or gives "".
func (e *Engine) volumeAround(hostPath string) (name string) {
	for _, slot := range e.allSlots() {
		if s := slot.describe().served; s != nil && name == "" {
			name = s.volumeAround(hostPath)
		}
	}
	return name
}

// eachStore calls use with each disk that is online.
func (e *Engine) eachStore(use func(*store)) {
	for _, slot := range e.allSlots() {
		if s, err := slot.tryAcquire(); err == nil {
			use(s)
			s.release()
		}
	}
}

// storeOf finds the disk that a volume's id names. The caller releases it.
func (e *Engine) storeOf(id volume.ID) (*store, error) {
	if !id.Valid() {
		return nil, volume.ErrNotFound.Errorf("%.140q is not the id of a volume: `%s` lists them", id,
			e.options.Command("volumes"))
	}
	var offline error
	for _, slot := range e.allSlots() {
		if slot.describe().id != id.Disk() {
			continue
		}
		s, err := slot.tryAcquire()
		if err != nil {
			offline = err
			continue
		}
		if s.disk.ID() == id.Disk() {
			return s, nil
		}
		s.release() // replaced just now
	}
	switch {
	case offline != nil:
		return nil, offline
	case e.state.Replaced(id.Disk()) && e.state.Disposable(id.Disk()):
		return nil, volume.ErrNotFound.Errorf("volume %s %s", id, lostWithMemory)
	case e.state.Replaced(id.Disk()):
		return nil, volume.ErrNotFound.Errorf("volume %s was on a disk that has been replaced: "+
			"delete its claim to start afresh", id)
	case e.forgetsAtReboot():
		return nil, volume.ErrNotFound.Errorf("volume %s is on disk %s, %w. If it was here, it %s", id, id.Disk(),
			errOtherDisk, lostWithMemory)
	default:
		return nil, volume.ErrNotFound.Errorf("volume %s is on disk %s, "+
			"%w: check that its PV has the affinity of the node with that disk",
			id, id.Disk(), errOtherDisk)
	}
}

// watchDisks notices disks that come and go while no call asks for them.
func (e *Engine) watchDisks(ctx context.Context) {
	for sleep(ctx, watchInterval) {
		for _, s := range e.allSlots() {
			_ = s.try(func() error { // it logs each change
				defer e.dropIfUnneeded(s)
				return s.lockAndRefresh(disk.Options{})
			})
		}
	}
}

// dropIfUnneeded forgets a path that is no longer configured, once its disk is empty or is served at another path.
func (e *Engine) dropIfUnneeded(s *slot) {
	s.mu.Lock()
	defer s.mu.Unlock()
	facts := s.describe()
	if facts.configured {
		return
	}
	if s.store != nil && !s.store.idleAndEmpty() {
		return
	}
	if s.store == nil && facts.id != "" && e.onlineSlot(func(f slotFacts) bool { return f.id == facts.id }) == nil {
		return
	}
	if err := e.state.Remember(s.path, ""); err != nil {
		klog.ErrorS(err, "Cannot forget a disk", "path", s.path)
		return
	}
	if s.store != nil {
		s.detach()
		<-s.leaving.closed
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if s.closed = !s.facts.configured && s.facts.wanted == 0; s.closed {
		e.slots = slices.DeleteFunc(e.slots, func(other *slot) bool { return other == s })
		klog.InfoS("Disk is no longer served", "path", s.path)
	}
	s.facts.id = ""
}
