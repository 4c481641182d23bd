// Package pool is the set of a node's disks, which come and go and may hang.
//
// A Slot is a path where a disk should be. It is online while it has a Store, which is the open disk, and offline
// otherwise. A slot that is not configured serves its volumes until they are gone. An unfit disk is online, and gets no
// new data. A Candidate is a slot as one call found it.
//
// Lock order: Slot.mu, Pool.opening, Pool.mu. No call holds two slots' mu, or Pool.mu during I/O.
package pool

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/space"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	watchInterval  = 2 * time.Second
	lostWithMemory = "was kept in memory, which has been emptied, as by a reboot: " +
		"delete its claim and its pod to start afresh"
)

// ErrOtherDisk marks the ErrNotFound of an id whose disk this node has never had.
var ErrOtherDisk = errors.New("which this node does not have")

// Options set up a Pool. Those without a comment are as in engine.Options.
type Options struct {
	Node            catalog.Node
	Host            *linux.Dir // the host's /
	StateMemory     string     // what keeps the state folder in memory, if that makes disks unfit
	MemoryDisks     []string
	Unfit           error
	KeepFreePercent *int64
	NodeRunning     func(name string) bool
	// Recover finishes or undoes what was under way on a disk, before any call can reach that.
	Recover func(s *Store, drafts []string)
}

// Pool is safe for concurrent use.
type Pool struct {
	options     Options
	node        catalog.Node
	config      atomic.Pointer[config.Config]
	filesystems space.Filesystems
	opening     sync.Mutex // so that no two disks get one identity

	mu    sync.Mutex
	slots []*Slot
}

// New makes a pool with no disks.
func New(options Options) *Pool { return &Pool{options: options, node: options.Node} }

// Start opens the disks. One that cannot be opened is offline until it can.
// Start fails only if other drivers hold every configured disk.
func (p *Pool) Start(c *config.Config) error {
	p.Configure(c)
	var held []error
	configured := 0
	for _, s := range p.Slots() {
		err := s.try(func() error { return s.lockAndRefresh(disk.Options{LockTimeout: startTimeout}) })
		if !s.status().configured {
			continue
		}
		configured++
		if cause, ok := errors.AsType[*disk.HeldError](err); ok && !cause.Idle {
			held = append(held, fmt.Errorf("disk %s: %w", s.Path, cause))
		}
	}
	if len(held) < configured {
		return nil
	}
	return errors.Join(held...)
}

// Close waits for the calls that use the disks, and releases those.
func (p *Pool) Close() {
	for _, s := range p.Slots() {
		s.close()
	}
}

// Config is the last that Configure got.
func (p *Pool) Config() *config.Config { return p.config.Load() }

// Configure says which paths get new volumes.
func (p *Pool) Configure(c *config.Config) {
	paths, remembered := c.Paths(p.node.Name), p.node.State.Disks()
	p.mu.Lock()
	defer p.mu.Unlock()
	// Remembered disks come first, so that a newly attached copy of one does not take its place.
	for _, diskPath := range slices.Concat(slices.Sorted(maps.Keys(remembered)), paths) {
		p.slotAt(diskPath, remembered[diskPath])
	}
	for _, s := range p.slots {
		s.shared.configured = slices.Contains(paths, s.Path)
	}
	p.config.Store(c)
}

// slotAt finds the slot of a path, or adds one. The caller holds p.mu.
func (p *Pool) slotAt(diskPath string, id volume.DiskID) *Slot {
	for _, s := range p.slots {
		if s.Path == diskPath {
			return s
		}
	}
	p.slots = append(p.slots, &Slot{pool: p, Path: diskPath, shared: slotStatus{id: id}})
	return p.slots[len(p.slots)-1]
}

func (p *Pool) Slots() []*Slot {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.slots)
}

func (p *Pool) onlineSlot(matches func(slotStatus) bool) *Slot {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.slots {
		if s.shared.online != nil && matches(s.shared) {
			return s
		}
	}
	return nil
}

func (p *Pool) onlineSlotOf(id volume.DiskID) *Slot {
	return p.onlineSlot(func(status slotStatus) bool { return status.id == id })
}

// Stores yields each disk that is online.
func (p *Pool) Stores(yield func(*Store) bool) {
	for _, slot := range p.Slots() {
		if s, err := slot.Acquire(); err == nil {
			more := yield(s)
			s.Release()
			if !more {
				return
			}
		}
	}
}

// AcquirePath opens the disk at a path, making the path a disk if it is none. The caller releases the store.
func (p *Pool) AcquirePath(diskPath string) (*Store, error) {
	p.mu.Lock()
	s := p.slotAt(diskPath, "")
	s.shared.wanted++
	p.mu.Unlock()
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		s.shared.wanted--
	}()
	return s.Acquire()
}

// Acquire finds the disk that a volume's id names. The caller releases it.
func (p *Pool) Acquire(id volume.ID) (*Store, error) {
	if !id.Valid() {
		return nil, volume.ErrNotFound.Errorf("%.140q is not the id of a volume: `%s` lists them", id,
			p.node.Command("volumes"))
	}
	var offline error
	for _, slot := range p.Slots() {
		if slot.status().id != id.Disk() {
			continue
		}
		s, err := slot.Acquire()
		if err != nil {
			offline = err
			continue
		}
		if s.Disk.ID() == id.Disk() {
			return s, nil
		}
		s.Release() // replaced just now
	}
	switch state := p.node.State; {
	case offline != nil:
		return nil, offline
	case state.Replaced(id.Disk()) && state.Disposable(id.Disk()):
		return nil, volume.ErrNotFound.Errorf("volume %s %s", id, lostWithMemory)
	case state.Replaced(id.Disk()):
		return nil, volume.ErrNotFound.Errorf("volume %s was on a disk that has been replaced: "+
			"delete its claim to start afresh", id)
	case p.ForgetsAtReboot():
		return nil, volume.ErrNotFound.Errorf("volume %s is on disk %s, %w. If it was here, it %s", id, id.Disk(),
			ErrOtherDisk, lostWithMemory)
	default:
		return nil, volume.ErrNotFound.Errorf("volume %s is on disk %s, %w: "+
			"check that its PV has the affinity of the node with that disk", id, id.Disk(), ErrOtherDisk)
	}
}

// With calls use with a volume and its disk. It does not lock the volume.
func (p *Pool) With(id volume.ID, filter catalog.Filter, use func(*Store, *volume.Volume) error) error {
	s, err := p.Acquire(id)
	if err != nil {
		return err
	}
	defer s.Release()
	v, err := s.Get(id, filter)
	if err != nil {
		return err
	}
	return use(s, v)
}

// Accept takes whatever is at an offline disk's path as the disk from now on.
func (p *Pool) Accept(diskPath string) error {
	for _, s := range p.Slots() {
		if s.Path == path.Clean(diskPath) {
			return s.lockAndRefresh(disk.Options{Accept: true})
		}
	}
	return volume.ErrNotFound.Errorf("node %s has no disk at %q: `%s` lists them", p.node.Name, diskPath,
		p.node.Command("disks"))
}

// AcceptedFrom is disk.Disk.AcceptedFrom, or "" for a disk that is not online.
func (p *Pool) AcceptedFrom(id volume.DiskID) string {
	for _, slot := range p.Slots() {
		if status := slot.status(); status.id == id && status.online != nil {
			return status.online.Disk.AcceptedFrom()
		}
	}
	return ""
}

// SetPeers is disk.Disk.SetPeers with a timeout.
func (p *Pool) SetPeers(on volume.DiskID, peers disk.Peers) error {
	slot := p.onlineSlotOf(on)
	if slot == nil {
		return volume.ErrOffline.Errorf("disk %s is not online", on)
	}
	return slot.try(func() error {
		s, err := slot.acquire()
		if err != nil {
			return err
		}
		defer s.Release()
		return s.Disk.SetPeers(peers)
	})
}

// Watch notices disks that come and go while no call asks for them, until ctx ends.
func (p *Pool) Watch(ctx context.Context) {
	for task.Sleep(ctx, watchInterval) {
		for _, s := range p.Slots() {
			_ = s.try(func() error { // it logs each change
				defer p.dropIfUnneeded(s)
				return s.lockAndRefresh(disk.Options{})
			})
		}
	}
}

// dropIfUnneeded forgets a path that is no longer configured, once its disk is empty or is served at another path.
func (p *Pool) dropIfUnneeded(s *Slot) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch status := s.status(); {
	case status.configured,
		s.store != nil && !s.store.IdleAndEmpty(),
		s.store == nil && status.id != "" && p.onlineSlotOf(status.id) == nil:
		return
	}
	if err := p.node.State.Remember(s.Path, ""); err != nil {
		klog.ErrorS(err, "Cannot forget a disk", "path", s.Path)
		return
	}
	if s.store != nil {
		s.detach()
		<-s.closing.Closed
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	s.closed = !s.shared.configured && s.shared.wanted == 0
	if s.closed {
		p.slots = slices.DeleteFunc(p.slots, func(other *Slot) bool { return other == s })
		klog.InfoS("Disk is no longer served", "path", s.Path)
	}
	s.shared.id = ""
}
