package task

import (
	"context"
	"time"
)

const (
	// A step that takes longer was stalled, and must not cost hours of sleep.
	longestStep = 250 * time.Millisecond
	// Work may run this far ahead of its share, so that a little of it is done at once.
	burst = 15 * time.Second
)

// Pacer holds the work of one goroutine to a share of the time, which bounds both its CPU and its I/O.
type Pacer struct {
	share   float64
	working time.Time // since when it has worked without a pause
	paid    time.Time // when the work done so far will be within its share
}

// Resume is called before work begins, or goes on after a break.
func (p *Pacer) Resume(share float64) { p.share, p.working = share, time.Now() }

// Pace sleeps for as long as the work is ahead of its share.
func (p *Pacer) Pace(ctx context.Context) error {
	now := time.Now()
	if p.paid.Before(now) {
		p.paid = now
	}
	p.paid = p.paid.Add(time.Duration(float64(min(now.Sub(p.working), longestStep)) / p.share))
	// Waking has a cost too, so short debts are left to add up.
	if debt := p.paid.Sub(now) - burst; debt > time.Second {
		Sleep(ctx, debt)
	}
	p.working = time.Now()
	return ctx.Err()
}

// Sleep reports false if ctx ended first.
func Sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(duration):
		return true
	}
}
