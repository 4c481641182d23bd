package task

import (
	"context"
	"errors"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// A call answers this long before its deadline, so that its caller hears of the progress.
	answerMargin = 500 * time.Millisecond
	// A costly failure is not retried at once, so that retries neither keep a disk busy nor keep pausing a database.
	costlyWork      = time.Second
	backoffPerWork  = 4
	backoffPerPause = 30
	maxBackoff      = 10 * time.Minute
)

// Progress is what a copy has done so far.
type Progress struct {
	Copied, Expected atomic.Int64 // bytes of the first pass, which moves nearly all the data
	Paused           atomic.Int64 // a time.Duration
}

// Set says how much has been copied of how much.
func (p *Progress) Set(copied, expected int64) {
	p.Copied.Store(copied)
	p.Expected.Store(expected)
}

func (p *Progress) pauseBackoff() time.Duration {
	return min(backoffPerPause*time.Duration(p.Paused.Load()), maxBackoff)
}

func (p *Progress) busyError() error {
	copied, expected := p.Copied.Load(), p.Expected.Load()
	if expected <= copied {
		return volume.ErrBusy.Errorf("still copying (%s so far): this needs no action", volume.FormatBytes(copied))
	}
	return volume.ErrBusy.Errorf("still copying (%s of %s): this needs no action", volume.FormatBytes(copied),
		volume.FormatBytes(expected))
}

// jobState has no value for success: a job that succeeds is dropped.
type jobState int

const (
	running    jobState = iota
	failed              // and no caller has had the error yet
	backingOff          // callers get the same error until retryAt
)

type job[T any] struct {
	Progress
	source  volume.ID
	state   jobState
	done    chan struct{}
	result  T
	err     error
	retryAt time.Time
}

// answers reports whether a call that would copy source takes this job's outcome, instead of starting a new job.
func (j *job[T]) answers(source volume.ID) bool {
	switch j.state {
	case running:
		return true
	case failed:
		return j.source == source
	default:
		return j.source == source && time.Now().Before(j.retryAt)
	}
}

// Jobs runs the copies that outlive the calls which ask for them. Each gives a T.
type Jobs[T any] struct {
	ctx     context.Context
	running sync.WaitGroup

	mu    sync.Mutex
	byKey map[string]*job[T]
}

// Work makes a copy. It must be safe to repeat.
type Work[T any] func(context.Context, *Progress) (T, error)

// NewJobs makes a set whose jobs end with ctx.
func NewJobs[T any](ctx context.Context) *Jobs[T] {
	return &Jobs[T]{ctx: ctx, byKey: map[string]*job[T]{}}
}

// Await starts work unless it runs already, and waits for it as long as ctx allows. The error is then ErrBusy.
func (js *Jobs[T]) Await(ctx context.Context, key string, source volume.ID, work Work[T]) (none T, _ error) {
	if deadline, ok := ctx.Deadline(); ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline.Add(-min(answerMargin, time.Until(deadline)/4)))
		defer cancel()
	}
	for {
		j, started, err := js.join(key, source, work)
		if err != nil {
			return none, err
		}
		select {
		case <-ctx.Done():
			return none, j.busyError()
		case <-j.done:
		}
		if started || (j.err != nil && j.source == source) {
			js.mu.Lock()
			j.state = backingOff
			js.mu.Unlock()
			return j.result, j.err
		}
		// Another call's work has ended. Running ours now checks that the result is what we ask for.
	}
}

func (js *Jobs[T]) join(key string, source volume.ID, work Work[T]) (_ *job[T], started bool, _ error) {
	js.mu.Lock()
	defer js.mu.Unlock()
	if j := js.byKey[key]; j != nil && j.answers(source) {
		return j, false, nil
	}
	if js.ctx.Err() != nil {
		return nil, false, volume.ErrOffline.Errorf("the driver is stopping: try again")
	}
	j := &job[T]{source: source, done: make(chan struct{})}
	js.byKey[key] = j
	js.running.Go(func() { js.run(key, j, work) })
	return j, true, nil
}

func (js *Jobs[T]) run(key string, j *job[T], work Work[T]) {
	defer close(j.done)
	start := time.Now()
	result, err := work(js.ctx, &j.Progress)
	js.mu.Lock()
	defer js.mu.Unlock()
	j.result, j.err = result, err
	maps.DeleteFunc(js.byKey, func(_ string, old *job[T]) bool { // nobody asks for these any more
		return old.state != running && time.Since(old.retryAt) > maxBackoff
	})
	if err == nil {
		delete(js.byKey, key)
		return
	}
	backoff := j.pauseBackoff()
	if took := time.Since(start); took > costlyWork && j.Copied.Load() > 0 {
		backoff = max(backoff, min(backoffPerWork*took, maxBackoff))
	}
	j.state, j.retryAt = failed, time.Now().Add(backoff)
}

// RunForPeer runs work at once, for another node. That node cannot know of the pauses which a refusal has cost, so
// the back-off is kept here.
func (js *Jobs[T]) RunForPeer(source volume.ID, work func(*Progress) error) error {
	key := "/" + string(source) // which no volume's key is
	js.mu.Lock()
	last := js.byKey[key]
	js.mu.Unlock()
	if last != nil && last.answers(source) {
		return last.err
	}
	j := &job[T]{source: source, state: backingOff}
	j.err = work(&j.Progress)
	js.mu.Lock()
	defer js.mu.Unlock()
	delete(js.byKey, key)
	if backoff := j.pauseBackoff(); backoff > 0 && errors.Is(j.err, volume.ErrRefused) {
		j.retryAt, js.byKey[key] = time.Now().Add(backoff), j
	}
	return j.err
}

// Wait waits for the jobs, once their context has ended.
func (js *Jobs[T]) Wait() {
	js.mu.Lock()   // no job starts after this
	js.mu.Unlock() //nolint:staticcheck // the lock is only a barrier
	js.running.Wait()
}
