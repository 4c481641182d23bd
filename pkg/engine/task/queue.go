package task

import (
	"context"
	"slices"
	"sync"
	"time"
)

const (
	// FirstRetry is the delay after an item's first failure. It doubles up to lastRetry.
	FirstRetry = time.Second
	lastRetry  = 5 * time.Minute
	workers    = 2 // so that one huge tree does not hold up the rest
)

// Queue runs each item when it is due, and again until it succeeds. Unlike a workqueue, it can list its items and
// withdraw one.
type Queue[T any] struct {
	mu    sync.Mutex
	items []*Item[T]
	wake  chan struct{}
}

// Item is one piece of work in a Queue.
type Item[T any] struct {
	Value T
	Run   func() error
	Due   time.Time
	// Revocable lets Withdraw take the item until it is first due.
	Revocable bool

	backoff time.Duration
	running bool
}

// CanWithdraw reports whether the item is Revocable and not yet due.
func (i *Item[T]) CanWithdraw() bool { return i.Revocable && time.Now().Before(i.Due) }

// NewQueue makes a queue that runs nothing before Start.
func NewQueue[T any]() *Queue[T] { return &Queue[T]{wake: make(chan struct{}, workers)} }

// Add queues a new item, or one that was withdrawn.
func (q *Queue[T]) Add(item *Item[T]) {
	q.mu.Lock()
	q.items = append(q.items, item)
	q.mu.Unlock()
	select {
	case q.wake <- struct{}{}:
	default:
	}
}

// All yields the items, running ones too, with the queue locked. The loop may change their values.
func (q *Queue[T]) All(yield func(*Item[T]) bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	slices.Values(q.items)(yield)
}

// Withdraw removes an item that matches and CanWithdraw, or gives nil.
func (q *Queue[T]) Withdraw(matches func(T) bool) *Item[T] {
	q.mu.Lock()
	defer q.mu.Unlock()
	i := slices.IndexFunc(q.items, func(item *Item[T]) bool { return matches(item.Value) && item.CanWithdraw() })
	if i < 0 {
		return nil
	}
	item := q.items[i]
	q.items = slices.Delete(q.items, i, i+1)
	return item
}

// Start adds the queue's workers to group. They end with ctx.
func (q *Queue[T]) Start(ctx context.Context, group *sync.WaitGroup) {
	for range workers {
		group.Go(func() { q.work(ctx) })
	}
}

func (q *Queue[T]) work(ctx context.Context) {
	for ctx.Err() == nil {
		item, wait := q.next()
		if item != nil {
			q.finish(item, item.Run())
			continue
		}
		select {
		case <-ctx.Done():
		case <-q.wake:
		case <-time.After(wait):
		}
	}
}

// next takes an item that is due, or says how long it is until one is.
func (q *Queue[T]) next() (*Item[T], time.Duration) {
	wait, now := lastRetry, time.Now()
	for item := range q.All {
		if item.running {
			continue
		}
		if !item.Due.After(now) {
			item.running, item.Revocable = true, false
			return item, 0
		}
		wait = min(wait, item.Due.Sub(now))
	}
	return nil, wait
}

func (q *Queue[T]) finish(item *Item[T], err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err == nil {
		q.items = slices.DeleteFunc(q.items, func(other *Item[T]) bool { return other == item })
		return
	}
	item.backoff = min(max(2*item.backoff, FirstRetry), lastRetry)
	item.Due, item.running = time.Now().Add(item.backoff), false
}
