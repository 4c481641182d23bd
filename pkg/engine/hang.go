package engine

import (
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A call reaches a disk that is not its own only through bounded, and holds no lock of the whole node meanwhile.
// A disk that is late counts as offline until it has answered.

// bounded gives the result of work on a slot's disk, or ErrOffline. A result that comes too late is passed to discard.
// On a node with one disk a call has nowhere else to go, so it spares the goroutine, and watchDisks finds the hang.
func bounded[T any](s *slot, work func() (T, error), discard func(T)) (T, error) {
	if s.timeout() == loneDiskTimeout && !s.watchdog.hung() {
		return work()
	}
	return watched(s, work, discard)
}

func watched[T any](s *slot, work func() (T, error), discard func(T)) (none T, _ error) {
	if s.watchdog.hung() {
		return none, s.hangError()
	}
	var result T
	var err error
	inTime := s.watchdog.await(s.timeout(), func() { result, err = work() }, func() {
		klog.InfoS("Disk answers again", "path", s.path)
		if err == nil && discard != nil {
			discard(result)
		}
	})
	if !inTime {
		klog.ErrorS(s.hangError(), "Disk is offline", "path", s.path)
		return none, s.hangError()
	}
	return result, err
}

func (s *slot) timeout() time.Duration {
	s.engine.mu.Lock()
	defer s.engine.mu.Unlock()
	switch {
	case len(s.engine.slots) == 1:
		return loneDiskTimeout
	case s.facts.served == nil:
		return openTimeout
	}
	return hangTimeout
}

func (s *slot) hangError() error {
	return volume.ErrOffline.Errorf("disk %s on node %s is offline: it does not answer. "+
		"Check its device in the kernel's log, or thaw its filesystem, and it comes back by itself",
		s.path, s.engine.options.Node)
}

// tryAcquire is acquire with a bounded wait.
func (s *slot) tryAcquire() (*store, error) { return bounded(s, s.acquire, (*store).release) }

// try bounds the wait for work with no result, on a lone disk too.
func (s *slot) try(work func() error) error {
	_, err := watched(s, func() (struct{}, error) { return struct{}{}, work() }, nil)
	return err
}

// ask is bounded for a disk that a survey found online. The store stays open for work that outlasts the survey.
func ask[T any](d candidate, work func() (T, error)) (T, error) {
	return bounded(d.slot, func() (none T, _ error) {
		if !d.store.retain() {
			return none, volume.ErrOffline.Errorf("disk %s has gone away: try again", d.path)
		}
		defer d.store.release()
		return work()
	}, nil)
}

// unlessHung runs work that waits for every disk, and leaves it running if one of them hangs.
func (e *Engine) unlessHung(work func()) {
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
		for _, s := range e.allSlots() {
			if s.watchdog.hung() {
				klog.ErrorS(s.hangError(), "Stopping without waiting for a disk")
				return
			}
		}
	}
}
