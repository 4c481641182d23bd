package engine

import (
	"context"
	"errors"
	"maps"
	"path"
	"slices"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

var errOtherDisk = errors.New("which this node does not have")

// setDisks says which paths get new volumes. Any other disk that the node remembers is served until it is empty.
func (e *Engine) setDisks(paths []string) error {
	configured := map[string]bool{}
	for _, p := range paths {
		if !path.IsAbs(p) || path.Clean(p) == "/" {
			return volume.ErrInvalid.Errorf("disk %q is not allowed: use an absolute path other than /", p)
		}
		configured[path.Clean(p)] = true
	}
	remembered := e.state.Disks()
	e.mu.Lock()
	defer e.mu.Unlock()
	// Remembered disks come first, so that a newly attached copy of one does not take its place.
	for _, p := range slices.Concat(slices.Sorted(maps.Keys(remembered)), slices.Sorted(maps.Keys(configured))) {
		if !slices.ContainsFunc(e.slots, func(s *slot) bool { return s.path == p }) {
			e.slots = append(e.slots, &slot{engine: e, path: p, facts: slotFacts{id: remembered[p]}})
		}
	}
	for _, s := range e.slots {
		s.facts.configured = configured[s.path]
	}
	return nil
}

// AcceptDisk takes whatever is at an offline disk's path as the disk from now on.
// The volumes of a disk so replaced count as gone, and their deletion succeeds.
func (e *Engine) AcceptDisk(diskPath string) error {
	for _, s := range e.allSlots() {
		if s.path == path.Clean(diskPath) {
			return s.lockAndRefresh(disk.Options{Accept: true})
		}
	}
	return volume.ErrNotFound.Errorf("node %s has no disk at %q: `%s` lists them", e.options.Node, diskPath, e.options.Command("disks"))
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
		if s.facts.online && matches(s.facts) {
			return s
		}
	}
	return nil
}

// eachStore calls use with each disk that is online.
func (e *Engine) eachStore(use func(*store)) {
	for _, slot := range e.allSlots() {
		if s, err := slot.acquire(); err == nil {
			use(s)
			s.release()
		}
	}
}

// storeOf finds the disk that a volume's id names. The caller releases it.
func (e *Engine) storeOf(id volume.ID) (*store, error) {
	if !id.Valid() {
		return nil, volume.ErrNotFound.Errorf("%.140q is not the id of a volume: `%s` lists them", id, e.options.Command("volumes"))
	}
	var offline error
	for _, slot := range e.allSlots() {
		if slot.describe().id != id.Disk() {
			continue
		}
		s, err := slot.acquire()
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
	case e.state.Replaced(id.Disk()):
		return nil, volume.ErrNotFound.Errorf("volume %s was on a disk that has been replaced: delete its claim to start afresh", id)
	default:
		return nil, volume.ErrNotFound.Errorf("volume %s is on disk %s, %w: check that its PV has the affinity of the node with that disk",
			id, id.Disk(), errOtherDisk)
	}
}

// watchDisks notices disks that come and go while no call asks for them.
func (e *Engine) watchDisks(ctx context.Context) {
	for sleep(ctx, watchInterval) {
		for _, s := range e.allSlots() {
			_ = s.lockAndRefresh(disk.Options{}) // it logs each change
			e.dropIfUnneeded(s)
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
	if s.closed = !s.facts.configured; s.closed {
		e.slots = slices.DeleteFunc(e.slots, func(other *slot) bool { return other == s })
		klog.InfoS("Disk is no longer served", "path", s.path)
	}
}
