package standby

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// Pauses take at most this part of the time, and rounds at most half. The copy is then older than was asked for.
	timePerPause = 110
	// So much time of short pauses may make up for a long one.
	maxCredit = 5 * time.Minute
	// A round may take so much longer than the last without making the copy late.
	margin = time.Second
	// Rounds to one node take turns, unless that would make them late.
	roundsAtOnce = 2
)

// pace says when a group's next round begins. It outlasts a session, so a bad connection causes no more pauses.
type pace struct {
	instant   time.Time     // that the standby holds
	took      time.Duration // by the last round that built on another
	notBefore time.Time
	paidUntil time.Time // when the pauses so far will have been their part of the time
	failures  int
}

// connected takes the instant that the standby holds, which seems later than it is by as much as its answer took.
func (p *pace) connected(found time.Time, took time.Duration) {
	switch earliest := found.Add(-took); {
	case found.IsZero():
		p.instant = found
	case p.instant.Before(earliest) || p.instant.Sub(found) > margin:
		p.instant = earliest
	}
}

func (p *pace) due(age time.Duration) time.Time {
	if due := p.instant.Add(age - p.took*3/2 - margin - age/20); due.After(p.notBefore) {
		return due
	}
	return p.notBefore
}

func (p *pace) ended(start time.Time, round engine.Round, err error) {
	took := time.Since(start)
	rest := took
	switch {
	case err == nil && p.instant.IsZero(): // the first copy says nothing of later rounds
		p.instant, p.failures, p.took, rest = round.Instant, 0, min(took, 10*time.Second), 0
	case err == nil:
		p.instant, p.failures, p.took = round.Instant, 0, took
	case errors.Is(err, volume.ErrBusy):
		rest = margin
	default:
		rest, p.failures = min(took, time.Minute)+margin<<min(p.failures, 6), p.failures+1
	}
	p.paidUntil = latest(cmp.Or(p.paidUntil, start), start.Add(-maxCredit)).Add(timePerPause * round.Paused)
	p.notBefore = latest(time.Now().Add(min(rest, time.Hour)), p.paidUntil)
}

func (s *Service) takeSlot(ctx context.Context, node string, patience time.Duration) (give func()) {
	s.mu.Lock()
	if s.slots[node] == nil {
		s.slots[node] = make(signal, roundsAtOnce)
	}
	slots := s.slots[node]
	s.mu.Unlock()
	select {
	case slots <- struct{}{}:
		return func() { <-slots }
	case <-ctx.Done():
	case <-time.After(patience):
	}
	return func() {}
}
