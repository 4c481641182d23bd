package engine

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// A call answers this long before its deadline, so that its caller hears of the progress.
	answerMargin = 500 * time.Millisecond
	// A costly failure stands for a while, so that retries neither keep a disk busy nor keep pausing a database.
	costlyWork   = time.Second
	restPerWork  = 4
	restPerPause = 30
	longestRest  = 10 * time.Minute
)

// jobSet runs the copies that outlive the calls which ask for them.
type jobSet struct {
	ctx     context.Context
	running sync.WaitGroup

	mu    sync.Mutex
	byKey map[string]*job // those that run, and failures that are still to be told
}

type job struct {
	source volume.ID
	// Progress is the first pass's, which moves nearly all the data.
	copied, expected atomic.Int64
	paused           atomic.Int64 // a time.Duration

	done   chan struct{}
	result Volume
	err    error
	rested time.Time // when a failure may be tried again
	told   bool
}

// await starts work unless it runs already, and waits for it as long as ctx allows. Work must be safe to repeat.
func (set *jobSet) await(
	ctx context.Context, key string, source volume.ID, work func(context.Context, *job) (Volume, error),
) (Volume, error) {
	if deadline, ok := ctx.Deadline(); ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline.Add(-min(answerMargin, time.Until(deadline)/4)))
		defer cancel()
	}
	for {
		j, own, err := set.join(key, source, work)
		if err != nil {
			return Volume{}, err
		}
		select {
		case <-ctx.Done():
			return Volume{}, j.stillRunning()
		case <-j.done:
		}
		if own || (j.err != nil && j.source == source) {
			set.mu.Lock()
			j.told = true
			set.mu.Unlock()
			return j.result, j.err
		}
		// Another call's work has ended. Running ours now checks that the result is what we ask for.
	}
}

func (set *jobSet) join(
	key string, source volume.ID, work func(context.Context, *job) (Volume, error),
) (j *job, own bool, err error) {
	set.mu.Lock()
	defer set.mu.Unlock()
	if j = set.byKey[key]; j != nil &&
		(j.rested.IsZero() || (j.source == source && (!j.told || time.Now().Before(j.rested)))) {
		return j, false, nil
	}
	if set.ctx.Err() != nil {
		return nil, false, volume.ErrOffline.Errorf("the driver is stopping: try again")
	}
	j = &job{source: source, done: make(chan struct{})}
	set.byKey[key] = j
	set.running.Go(func() { set.run(key, j, work) })
	return j, true, nil
}

func (set *jobSet) run(key string, j *job, work func(context.Context, *job) (Volume, error)) {
	defer close(j.done)
	start := time.Now()
	result, err := work(set.ctx, j)
	set.mu.Lock()
	defer set.mu.Unlock()
	j.result, j.err, j.rested = result, err, time.Now()
	for other, old := range set.byKey {
		if !old.rested.IsZero() && time.Since(old.rested) > longestRest {
			delete(set.byKey, other) // nobody asks for it any more
		}
	}
	if err == nil {
		delete(set.byKey, key)
		return
	}
	rest := j.restForPauses()
	if took := time.Since(start); took > costlyWork && j.copied.Load() > 0 {
		rest = max(rest, min(restPerWork*took, longestRest))
	}
	j.rested = j.rested.Add(rest)
}

func (j *job) restForPauses() time.Duration {
	return min(restPerPause*time.Duration(j.paused.Load()), longestRest)
}

// paced runs work for another node, which cannot know of its pauses. A refusal that cost some stands for a while.
func (set *jobSet) paced(source volume.ID, work func(*job) error) error {
	key := "/" + string(source) // which no volume's key is
	set.mu.Lock()
	last := set.byKey[key]
	set.mu.Unlock()
	if last != nil && time.Now().Before(last.rested) {
		return last.err
	}
	j := &job{}
	j.err = work(j)
	set.mu.Lock()
	defer set.mu.Unlock()
	delete(set.byKey, key)
	if rest := j.restForPauses(); rest > 0 && errors.Is(j.err, volume.ErrRefused) {
		j.rested, set.byKey[key] = time.Now().Add(rest), j
	}
	return j.err
}

// wait is called once ctx has ended.
func (set *jobSet) wait() {
	set.mu.Lock()   // no job starts after this
	set.mu.Unlock() //nolint:staticcheck // the lock is only a barrier
	set.running.Wait()
}

func (j *job) stillRunning() error {
	copied, expected := j.copied.Load(), j.expected.Load()
	if expected <= copied {
		return volume.ErrBusy.Errorf("still copying (%s so far): this needs no action", volume.FormatBytes(copied))
	}
	return volume.ErrBusy.Errorf("still copying (%s of %s): this needs no action", volume.FormatBytes(copied),
		volume.FormatBytes(expected))
}
