// Package pause freezes a volume's writers for a bounded time, and thaws them even if the driver is killed meanwhile.
// It also fences pods: it freezes those whose permit has run out, and kills those that must never write again.
//
// A hold freezes either the cgroups of the pods or the volume's own filesystem. Before it does, a note of what will be
// frozen goes to a watchdog process, which thaws if the driver dies or hangs, and to the state folder, for the next
// driver. One pause runs at a time, under the Pauser's lock.
//
// Permits are enforced by one deadman process, which lives only while there are any, and outlives the driver. The next
// driver's deadman ends it. Marks on the cgroups keep a pause and the deadman from thawing what the other holds.
// Neither permits nor marks are on disk, so a reboot ends them.
package pause

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

var (
	// ErrCannotHold says that the writers could not be stopped, or did not stay so.
	ErrCannotHold = errors.New("the volume's writers cannot be paused")
	// ErrTooLong says that the writers were let go at the limit, before the work was done.
	ErrTooLong = errors.New("the pause reached its limit")
)

const thawRetryInterval = 250 * time.Millisecond

// Pauser pauses the writers of one node's volumes. It is safe for concurrent use.
type Pauser struct {
	host   *linux.Dir
	ctx    context.Context // ends with Close
	cancel context.CancelFunc
	fence  fence
	// locked is a mutex whose wait can be cancelled. It is held for a whole pause, and guards the fields below.
	locked      chan struct{}
	notes       noteFile
	stillFrozen *note // after a thaw that failed
}

// A hold is one way to stop writers, made ready but not begun.
type hold interface {
	// note says what freeze is going to freeze.
	note() note
	// freeze returns once the writers have stopped. Whatever it gives, thaw follows.
	freeze(ctx context.Context) error
	// thaw lets the writers go. broken says why they may have written since freeze.
	thaw() (broken, err error)
	close()
}

// Open thaws whatever a killed driver left frozen, so call it with the state folder locked. host is the host's /,
// and stays the caller's. A thaw that fails is logged and tried again until Close.
func Open(host *linux.Dir, stateDir string) (*Pauser, error) {
	p := &Pauser{host: host, fence: fence{host: host, stateDir: stateDir}, locked: make(chan struct{}, 1)}
	left, err := p.notes.open(stateDir)
	if err != nil {
		return nil, fmt.Errorf("state folder %s: %w", stateDir, err)
	}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	if left.empty() {
		p.notes.clear()
		return p, nil
	}
	klog.InfoS("Thawing what was left frozen", "frozen", left)
	p.stillFrozen = &left
	if err := p.retryThaw(); err != nil {
		p.keepThawing(err)
	}
	return p, nil
}

// Close ends a pause that is under way, and returns once its writers have been let go. Permits stay in force.
func (p *Pauser) Close() {
	p.cancel()
	p.fence.close()
	p.locked <- struct{}{}
	defer p.unlock()
	_ = p.retryThaw() // the note stays for the next Open
	p.stillFrozen = nil
	p.notes.close()
}

func (p *Pauser) lock(ctx context.Context) error {
	select {
	case p.locked <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	err := cmp.Or(ctx.Err(), p.ctx.Err())
	if err != nil {
		p.unlock()
	}
	return err
}

func (p *Pauser) unlock() { <-p.locked }

// run is one pause. The limit starts with the freeze: the wait for the lock and prepare come before it.
func (p *Pauser) run(
	ctx context.Context, limit time.Duration, prepare func() (hold, error), work func(context.Context) error,
) (time.Duration, error) {
	if limit <= 0 {
		return 0, cannotHold(errors.New("no pause is allowed"))
	}
	if err := p.lock(ctx); err != nil {
		return 0, err
	}
	h, guard, err := p.begin(prepare, limit)
	if err != nil {
		p.unlock()
		return 0, cannotHold(err)
	}

	start := time.Now()
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("%w of %s", ErrTooLong, limit))
	defer cancel()
	defer context.AfterFunc(p.ctx, cancel)()
	var held time.Duration
	var cutShort, broken, thawErr error
	release := sync.OnceFunc(func() {
		defer p.unlock()
		defer guard.stop()
		defer h.close()
		cutShort = context.Cause(ctx)
		broken, thawErr = h.thaw()
		if !h.note().empty() {
			held = time.Since(start)
		}
		thawErr = p.finishThaw(h.note(), thawErr)
	})
	defer release() // also if work panics

	if err = cannotHold(h.freeze(ctx)); err == nil && ctx.Err() == nil {
		defer context.AfterFunc(ctx, release)()
		err = work(ctx)
	}
	release()
	return held, errors.Join(cmp.Or(cutShort, err, cannotHold(broken)), thawErr)
}

// begin makes a hold ready. Without a note and a watchdog there is no freeze.
func (p *Pauser) begin(prepare func() (hold, error), limit time.Duration) (hold, *watchdog, error) {
	if err := p.retryThaw(); err != nil {
		return nil, nil, fmt.Errorf("an earlier pause could not be ended yet: %w", err)
	}
	// It starts first, since what prepare finds and flushes goes stale.
	guard, err := startWatchdog(p.host)
	if err != nil {
		return nil, nil, fmt.Errorf("the process that guards a pause cannot start: %w", err)
	}
	h, err := prepare()
	if err != nil {
		guard.stop()
		return nil, nil, err
	}
	if err = guard.watch(h.note(), limit); err != nil {
		err = fmt.Errorf("the process that guards a pause has ended: %w", err)
	} else if err = p.notes.write(h.note()); err != nil {
		err = fmt.Errorf("the pause cannot be noted in the state folder, so make room there: %w", err)
	}
	if err != nil {
		h.close()
		guard.stop()
		return nil, nil, err
	}
	return h, guard, nil
}

// finishThaw clears the note after a thaw, or tries again after one that failed.
func (p *Pauser) finishThaw(frozen note, thawErr error) error {
	if thawErr == nil {
		p.notes.clear()
		return nil
	}
	p.stillFrozen = &frozen
	if err := p.retryThaw(); err != nil {
		p.keepThawing(err)
		return fmt.Errorf("the writers are still paused, and the driver keeps trying to thaw them: %w", err)
	}
	return nil
}

func (p *Pauser) retryThaw() error {
	if p.stillFrozen == nil {
		return nil
	}
	err := p.stillFrozen.thaw(p.host)
	if err == nil {
		p.stillFrozen = nil
		p.notes.clear()
	}
	return err
}

func (p *Pauser) keepThawing(cause error) {
	klog.ErrorS(cause, "Cannot thaw; trying again until it works", "frozen", *p.stillFrozen)
	go func() {
		for err := cause; err != nil; p.unlock() {
			time.Sleep(thawRetryInterval)
			if p.lock(p.ctx) != nil {
				return
			}
			err = p.retryThaw()
		}
		klog.InfoS("Thawed what was left frozen")
	}()
}

func cannotHold(why error) error {
	if why == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", ErrCannotHold, why)
}
