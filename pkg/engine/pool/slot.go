package pool

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	startTimeout = 2 * time.Second // a driver that was just stopped may hold its disks a little longer
	closeTimeout = time.Second
)

// Slot is a path where a disk should be.
type Slot struct {
	Path    string
	pool    *Pool
	shared  slotStatus   // guarded by pool.mu, so that a hung disk does not hold up calls for others
	overdue atomic.Int32 // counts work that has timed out and still runs

	mu      sync.Mutex
	store   *Store // nil while offline
	closing *Store // the last store, while calls still use it
	offline error
	closed  bool
}

type slotStatus struct {
	id         volume.DiskID // empty until a disk has been seen here
	configured bool
	wanted     int // by calls that are about to put a volume there
	root       linux.FileID
	// Without Acquire, use these only for reads from memory. lastOnline is set while online is nil.
	online, lastOnline *Store
}

func (s *Slot) status() slotStatus {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	return s.shared
}

// Acquire checks that the disk is there, opening it if it has come back. The caller releases the store.
func (s *Slot) Acquire() (*Store, error) { return bounded(s, s.acquire, (*Store).Release) }

// acquire is Acquire with no timeout.
func (s *Slot) acquire() (*Store, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.refresh(disk.Options{}); err != nil {
		return nil, err
	}
	s.store.Retain()
	return s.store, nil
}

func (s *Slot) lockAndRefresh(options disk.Options) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.refresh(options)
}

func (s *Slot) refresh(options disk.Options) error {
	if s.closed {
		return volume.ErrOffline.Errorf("disk %s is no longer served", s.Path)
	}
	if s.store != nil {
		if s.store.Disk.Present() && s.successor() == nil {
			s.store.noteDisposable()
			return nil
		}
		s.detach()
	}
	cause := s.attach(options)
	if cause == nil {
		s.offline = nil
		klog.InfoS("Disk is online", "path", s.Path, "disk", s.store.Disk.ID(), "volumes", s.store.Len())
		s.store.noteDisposable()
		if err := s.store.Unfit(); err != nil {
			klog.ErrorS(err, "Disk gets no new volumes", "path", s.Path)
		}
		return nil
	}
	if err := s.offlineError(cause); s.offline == nil || s.offline.Error() != err.Error() { // to log each only once
		s.offline = err
		klog.ErrorS(err, "Disk is offline", "path", s.Path)
	}
	return s.offline
}

func (s *Slot) offlineError(cause error) error {
	node := s.pool.node
	if held, ok := errors.AsType[*disk.HeldError](cause); ok && held.Idle {
		cause = fmt.Errorf("%w. To start afresh in place of a copy, first move all that is in it elsewhere. "+
			"Then, or if the disk has moved here for good, run `%s`", cause, node.Command("accept-disk", s.Path))
	} else if errors.Is(cause, disk.ErrIdentity) {
		cause = fmt.Errorf("%w. Mount it and it comes back by itself; to go on with what is there now, run `%s`",
			cause, node.Command("accept-disk", s.Path))
	}
	return volume.ErrOffline.Errorf("disk %s on node %s is offline: %w", s.Path, node.Name, cause)
}

func (s *Slot) attach(options disk.Options) error {
	if s.closing != nil {
		select {
		case <-s.closing.Closed:
			s.closing = nil
		case <-time.After(closeTimeout):
			return errors.New("it went away under calls that have not yet ended")
		}
	}
	p := s.pool
	defer p.lockOpening()()
	if err := s.checkPlace(); err != nil {
		return err
	}
	options.Want, options.Node, options.NodeRunning = s.status().id, p.node.Name, p.options.NodeRunning
	d, err := disk.Open(p.options.Host, s.Path, options)
	if errors.Is(err, disk.ErrIdentity) && s.mayStartAfresh() {
		options.Want = ""
		d, err = disk.Open(p.options.Host, s.Path, options)
	}
	if err != nil {
		return err
	}
	if err = s.serve(d, options.Accept); err != nil {
		d.Close()
	}
	return err
}

func (s *Slot) serve(d *disk.Disk, accepted bool) error {
	p := s.pool
	if err := s.checkNotACopy(d.ID(), accepted); err != nil {
		return err
	}
	root, err := d.Root().Stat("")
	if err != nil {
		return err
	}
	if err := p.node.State.Remember(s.Path, d.ID()); err != nil {
		return err
	}
	memory := d.Memory()
	if memory == "" { // it may have been copied out of memory
		if err := p.node.State.SetDisposable(d.ID(), false); err != nil {
			return err
		}
	}
	s.store, err = p.openStore(d, memory)
	p.mu.Lock()
	defer p.mu.Unlock()
	s.shared.id, s.shared.root, s.shared.online, s.shared.lastOnline = d.ID(), root.FileID, s.store, nil
	return err
}

// detach hands out the store no more. It closes when its last user is done.
func (s *Slot) detach() {
	s.pool.mu.Lock()
	s.shared.online, s.shared.lastOnline = nil, s.store
	s.pool.mu.Unlock()
	s.store.Space.Leave()
	s.store.Stop()
	s.closing, s.store = s.store, nil
}

func (s *Slot) close() {
	s.mu.Lock()
	s.closed = true
	if s.store != nil {
		s.detach()
	}
	closing := s.closing
	s.mu.Unlock()
	if closing != nil {
		<-closing.Closed
	}
}

// checkPlace refuses a path that leads to, or into, what the node serves already.
func (s *Slot) checkPlace() error {
	if next := s.successor(); next != nil {
		return fmt.Errorf("it is now served as disk %s", next.Path)
	}
	if root, err := s.pool.options.Host.ResolveStat(s.Path); err == nil {
		if same := s.pool.onlineSlot(func(other slotStatus) bool { return other.root == root.FileID }); same != nil {
			return fmt.Errorf("it is the same folder as disk %s: list only one of them", same.Path)
		}
	}
	for _, other := range s.pool.Slots() {
		if store := other.status().online; store != nil {
			if around := store.VolumeAround(s.Path); around != "" {
				return fmt.Errorf("it lies inside volume %s, and would be erased with it: use another path", around)
			}
		}
	}
	return nil
}

// successor is the configured slot that leads to this unconfigured one's folder, as after `mv old new; ln -s new old`.
func (s *Slot) successor() *Slot {
	if s.status().configured {
		return nil
	}
	host := s.pool.options.Host
	root, err := host.ResolveStat(s.Path)
	for _, other := range s.pool.Slots() {
		if err != nil || !other.status().configured {
			continue
		}
		found, err := bounded(other, func() (linux.Stat, error) { return host.ResolveStat(other.Path) }, nil)
		if err == nil && found.FileID == root.FileID {
			return other
		}
	}
	return nil
}

// checkNotACopy keeps a copy of a disk, whose data may be stale, from standing in for the disk while that is away.
// An identity may take a new path only if its old one is no longer configured and the two were never seen together.
func (s *Slot) checkNotACopy(id volume.DiskID, accepted bool) error {
	p := s.pool
	if same := p.onlineSlotOf(id); same != nil {
		return errors.Join(
			fmt.Errorf("it is a copy of disk %s, and only one of them can be served: take one of them away", same.Path),
			p.node.State.MarkCopy(s.Path))
	}
	suspect := p.node.State.IsCopy(s.Path)
	if s.status().id != id {
		for _, other := range p.Slots() {
			status := other.status()
			suspect = suspect || (status.id == id && (status.configured || other.hung()))
		}
	}
	if suspect && !accepted {
		return fmt.Errorf("it may be an old copy of a disk that is away. If it has the latest data, run `%s`",
			p.node.Command("accept-disk", s.Path))
	}
	return nil
}
