// Package workers runs at most one goroutine for each key, for work that outlasts a reconciler's call.
package workers

import (
	"context"
	"sync"
	"time"
)

// Done is what Step gives when nothing is left to do.
const Done time.Duration = -1

// Worker does the work of one key.
type Worker interface {
	// Step gives the time until the next step, unless something wakes it before.
	Step(context.Context) time.Duration
	// Stop ends what the steps have left running. More steps may follow.
	Stop()
}

// Crew is ready to use when zero.
type Crew struct {
	mu      sync.Mutex
	bells   map[string]chan struct{}
	running sync.WaitGroup
}

// Wake has a whole step of a key follow this call, and hires a worker if the key has none. That works until ctx ends.
func (c *Crew) Wake(ctx context.Context, key string, hire func() Worker) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.ring(key) {
		c.start(ctx, key, hire())
	}
}

// Ensure is Wake that leaves a worker asleep.
func (c *Crew) Ensure(ctx context.Context, key string, hire func() Worker) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.bells[key] == nil {
		c.start(ctx, key, hire())
	}
}

// Nudge is Wake for a worker that exists.
func (c *Crew) Nudge(key string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ring(key)
}

// Wait returns once every worker has stopped.
func (c *Crew) Wait() { c.running.Wait() }

func (c *Crew) ring(key string) bool {
	bell, exists := c.bells[key]
	select {
	case bell <- struct{}{}:
	default:
	}
	return exists
}

func (c *Crew) start(ctx context.Context, key string, worker Worker) {
	if c.bells == nil {
		c.bells = map[string]chan struct{}{}
	}
	bell := make(chan struct{}, 1)
	c.bells[key] = bell
	c.running.Go(func() {
		defer worker.Stop()
		for ctx.Err() == nil {
			pause := worker.Step(ctx)
			if pause == Done {
				if worker.Stop(); c.dismiss(key) {
					return
				}
			}
			select {
			case <-ctx.Done():
			case <-bell:
			case <-time.After(pause):
			}
		}
	})
}

func (c *Crew) dismiss(key string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.bells[key]) > 0 {
		return false
	}
	delete(c.bells, key)
	return true
}
