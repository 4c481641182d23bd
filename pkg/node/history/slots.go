package history

import (
	"context"
	"sync"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
)

// stallTimeout is how long work keeps its slot without progress. After that it goes on without one, so that a disk or
// a server that hangs stalls only its own volumes.
const stallTimeout = 10 * time.Minute

// slots has an element for each piece of work that is running.
type slots chan struct{}

// take tells progress if it has to wait.
func (s slots) take(ctx context.Context, progress Progress) (*slot, error) {
	if taken := s.try(); taken != nil {
		return taken, nil
	}
	progress(nodeapi.Progress{Stage: nodeapi.Queued})
	select {
	case s <- struct{}{}:
		return s.taken(), nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// try gives nil if all are taken.
func (s slots) try() *slot {
	select {
	case s <- struct{}{}:
		return s.taken()
	default:
		return nil
	}
}

func (s slots) taken() *slot {
	free := sync.OnceFunc(func() { <-s })
	return &slot{free, time.AfterFunc(stallTimeout, free)}
}

type slot struct {
	free    func()
	stalled *time.Timer
}

func (s *slot) give() {
	s.stalled.Stop()
	s.free()
}

// watch gives a Progress that also keeps the slot.
func (s *slot) watch(progress Progress) Progress {
	return func(p nodeapi.Progress) {
		s.stalled.Reset(stallTimeout)
		progress(p)
	}
}

func ignoreProgress(nodeapi.Progress) {}
