package pool

import (
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A call reaches a disk that is not its own only through bounded, and holds no lock of the whole node meanwhile.
// A system call cannot be cancelled, so late work is left running, and its disk counts as offline until it ends.

const (
	hangTimeout     = 3 * time.Second  // while other disks could serve the call
	openTimeout     = 10 * time.Second // for a disk that is being opened
	loneDiskTimeout = 20 * time.Second // with one disk, giving up early gains nothing
)

// bounded gives the result of work on a slot's disk, or ErrOffline. A result that comes too late is passed to discard.
// On a node with one disk a call has nowhere else to go, so it spares the goroutine, and Watch finds the hang.
func bounded[T any](s *Slot, work func() (T, error), discard func(T)) (T, error) {
	if s.timeout() == loneDiskTimeout && !s.hung() {
		return work()
	}
	return withTimeout(s, work, discard)
}

func withTimeout[T any](s *Slot, work func() (T, error), discard func(T)) (none T, _ error) {
	if s.hung() {
		return none, s.hangError()
	}
	var result T
	var err error
	timer := time.NewTimer(s.timeout())
	defer timer.Stop()
	done, abandoned := make(chan struct{}), make(chan struct{})
	go func() {
		result, err = work()
		select {
		case done <- struct{}{}:
		case <-abandoned:
			klog.InfoS("Disk answers again", "path", s.Path)
			if err == nil && discard != nil {
				discard(result)
			}
			s.overdue.Add(-1)
		}
	}()
	select {
	case <-done:
		return result, err
	case <-timer.C:
		s.overdue.Add(1)
		close(abandoned)
		klog.ErrorS(s.hangError(), "Disk is offline", "path", s.Path)
		return none, s.hangError()
	}
}

// try bounds the wait for work with no result, on a lone disk too.
func (s *Slot) try(work func() error) error {
	_, err := withTimeout(s, func() (struct{}, error) { return struct{}{}, work() }, nil)
	return err
}

// Ask bounds the wait for work on a candidate that is online. The store stays open for work that times out.
func Ask[T any](d Candidate, work func() (T, error)) (T, error) {
	return bounded(d.slot, func() (none T, _ error) {
		if !d.Store.TryRetain() {
			return none, volume.ErrOffline.Errorf("disk %s has gone away: try again", d.Path)
		}
		defer d.Store.Release()
		return work()
	}, nil)
}

func (s *Slot) hung() bool { return s.overdue.Load() > 0 }

func (s *Slot) timeout() time.Duration {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	switch {
	case len(s.pool.slots) == 1:
		return loneDiskTimeout
	case s.shared.online == nil:
		return openTimeout
	}
	return hangTimeout
}

func (s *Slot) hangError() error {
	return volume.ErrOffline.Errorf("disk %s on node %s is offline: it does not answer. Check its device in the "+
		"kernel's log, or thaw its filesystem, and it comes back by itself", s.Path, s.pool.node.Name)
}

// UnlessHung runs work that waits for every disk, and leaves it running if one of them hangs.
func (p *Pool) UnlessHung(work func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		work()
	}()
	for {
		select {
		case <-done:
			return
		case <-time.After(hangTimeout):
		}
		for _, s := range p.Slots() {
			if s.hung() {
				klog.ErrorS(s.hangError(), "Stopping without waiting for a disk")
				return
			}
		}
	}
}

// lockOpening lets one disk be opened at a time. A disk that hangs loses the lock after openTimeout.
func (p *Pool) lockOpening() (unlock func()) {
	p.opening.Lock()
	pass := sync.OnceFunc(p.opening.Unlock)
	timer := time.AfterFunc(openTimeout, pass)
	return func() {
		timer.Stop()
		pass()
	}
}
