package history

import (
	"context"
	"sync"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
)

// Work keeps its slot for stallTimeout without progress, or for hungTimeout while a share hangs. After that it goes on
// without one, so that a disk or a server that hangs stalls only its own volumes.
const stallTimeout, hungTimeout = 10 * time.Minute, 5 * time.Second

// slots limits how many pieces of work run at once.
type slots struct {
	running chan struct{}
	// aside has the work that has left its slot early. No more is caught by a share, and each takes memory.
	aside      chan struct{}
	shareHangs func() bool
}

func (s *Service) newSlots(count int) slots {
	return slots{make(chan struct{}, count), make(chan struct{}, count), func() bool { return s.ShareHangs() }}
}

// take tells progress if it has to wait.
func (s slots) take(ctx context.Context, progress Progress) (*slot, error) {
	if taken := s.try(); taken != nil {
		return taken, nil
	}
	progress(nodeapi.Progress{Stage: nodeapi.Queued})
	select {
	case s.running <- struct{}{}:
		return s.taken(), nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// try gives nil if all are taken.
func (s slots) try() *slot {
	select {
	case s.running <- struct{}{}:
		return s.taken()
	default:
		return nil
	}
}

func (s slots) taken() *slot {
	ended, free := make(chan struct{}), sync.OnceFunc(func() { <-s.running })
	taken := &slot{sync.OnceFunc(func() { free(); close(ended) }), make(chan struct{}, 1)}
	go func() {
		defer free()
		for quiet := time.Duration(0); quiet < stallTimeout; {
			var aside chan struct{}
			if quiet > 0 && s.shareHangs() {
				aside = s.aside
			}
			select {
			case <-ended:
				return
			case aside <- struct{}{}:
				free()
				<-ended
				<-aside
				return
			case <-taken.progressed:
				quiet = 0
			case <-time.After(hungTimeout):
				quiet += hungTimeout
			}
		}
	}()
	return taken
}

type slot struct {
	give       func()
	progressed chan struct{}
}

// watch gives a Progress that also keeps the slot.
func (s *slot) watch(progress Progress) Progress {
	return func(p nodeapi.Progress) {
		select {
		case s.progressed <- struct{}{}:
		default:
		}
		progress(p)
	}
}

func ignoreProgress(nodeapi.Progress) {}
