// Package workers runs work that outlasts a reconciler's call, such as a move. Each key has one Worker, which keeps
// its state from step to step. Steps of one key never overlap, and a slow key holds up no other.
package workers

import (
	"context"
	"sync"
	"time"

	"k8s.io/client-go/util/workqueue"
)

// Done is what Step gives when nothing is left to do.
const Done time.Duration = -1

// Worker does the work of one key.
type Worker interface {
	// Step gives the time until the next step, unless the key is woken before.
	Step(context.Context) time.Duration
	// Stop ends what the steps have left running.
	Stop()
}

// Pool is safe for concurrent use.
type Pool[Key comparable] struct {
	newWorker func(Key) Worker
	queue     workqueue.TypedDelayingInterface[Key]
	workers   sync.Map // by key, from its first step until it is done
}

// New makes a Pool, which must be run.
func New[Key comparable](newWorker func(Key) Worker) *Pool[Key] {
	return &Pool[Key]{newWorker: newWorker, queue: workqueue.NewTypedDelayingQueue[Key]()}
}

// Wake has a whole step of a key follow this call.
func (p *Pool[Key]) Wake(key Key) { p.queue.Add(key) }

// Ensure is Wake, but leaves a worker that exists to its own timing.
func (p *Pool[Key]) Ensure(key Key) {
	if _, exists := p.workers.Load(key); !exists {
		p.Wake(key)
	}
}

// Run takes steps until ctx ends, and returns once every worker has stopped.
func (p *Pool[Key]) Run(ctx context.Context) {
	context.AfterFunc(ctx, p.queue.ShutDown)
	var steps sync.WaitGroup
	for key, stopped := p.queue.Get(); !stopped; key, stopped = p.queue.Get() {
		steps.Go(func() { p.step(ctx, key) })
	}
	steps.Wait()
	for _, worker := range p.workers.Range {
		worker.(Worker).Stop() //nolint:errcheck // the map holds nothing else
	}
}

func (p *Pool[Key]) step(ctx context.Context, key Key) {
	defer p.queue.Done(key)
	found, _ := p.workers.Load(key)
	worker, exists := found.(Worker)
	if !exists {
		worker = p.newWorker(key)
		p.workers.Store(key, worker)
	}
	if delay := worker.Step(ctx); delay != Done {
		p.queue.AddAfter(key, delay)
		return
	}
	worker.Stop()
	p.workers.Delete(key)
}
