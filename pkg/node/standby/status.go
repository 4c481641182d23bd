package standby

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// A copy that is only somewhat late, or whose node reboots, gets no event.
	warnAfter = 2 * time.Minute
	// The API server drops an event after an hour.
	warnEvery = time.Hour
)

// Describe says how the standbys of this node's volumes are.
func (s *Service) Describe() (byID map[volume.ID]nodeapi.Standby, byClaim map[volume.Claim]nodeapi.Standby) {
	s.mu.Lock()
	defer s.mu.Unlock()
	sending := map[volume.ID]*primary{}
	for _, p := range s.primaries {
		for _, id := range p.ids {
			sending[id] = p
		}
	}
	byID, byClaim = map[volume.ID]nodeapi.Standby{}, map[volume.Claim]nodeapi.Standby{}
	for _, a := range s.assigned {
		if !s.isPrimary(a) {
			continue
		}
		described := nodeapi.Standby{Node: a.Node, MaxAgeSeconds: a.AgeSeconds, Problem: a.Problem}
		if p := sending[a.Volume]; p != nil && p.token == a.Token {
			p.fillIn(&described)
		}
		if g := s.guards.byID[a.Volume]; g != nil {
			described.Stopped = !g.stoppedAt.IsZero() && time.Now().After(g.until)
			if s.guards.problem != nil && described.Problem == "" {
				described.Problem = "failover: auto is off, since the node cannot stop its pods: " +
					s.guards.problem.Error()
			}
		}
		byID[a.Volume], byClaim[volume.Claim{Namespace: a.claim.Namespace, Name: a.claim.Name}] = described, described
	}
	return byID, byClaim
}

// fillIn needs Service.mu.
func (p *primary) fillIn(described *nodeapi.Standby) {
	if !p.instant.IsZero() {
		age := time.Since(p.instant)
		described.Instant, described.AgeSeconds = time.Now().Add(-age).UTC().Truncate(time.Second), age.Seconds()
		described.Late = age > p.group[0].Age()
	}
	if p.problem != nil {
		described.Problem = p.problem.Error()
	} else if described.Late && timePerPause*p.last.Paused > p.group[0].Age()/2 {
		described.Problem = fmt.Sprintf("a round pauses its pods for %s, and rounds are spaced so that pauses take "+
			"under 1%% of the time", p.last.Paused.Round(time.Millisecond))
	}
	described.PausedSeconds, described.RoundSeconds = p.last.Paused.Seconds(), p.took.Seconds()
	described.SentBytes = p.last.SentBytes
}

// DescribeCopy is Describe for a standby on this node.
func (s *Service) DescribeCopy(v engine.Volume) *nodeapi.Standby {
	described := &nodeapi.Standby{Node: s.Node}
	s.mu.Lock()
	defer s.mu.Unlock()
	if a := s.assigned[v.Name]; a != nil {
		described.MaxAgeSeconds = a.AgeSeconds
	}
	if held := generationOf(v); held != nil {
		described.Instant, described.AgeSeconds = held.Time.Truncate(time.Second), time.Since(held.Time).Seconds()
		described.Late = described.MaxAgeSeconds > 0 && described.AgeSeconds > float64(described.MaxAgeSeconds)
	}
	return described
}

// warnIfLate needs Service.mu, and gives what is to be done without it.
func (p *primary) warnIfLate(ctx context.Context) func() {
	age, group := p.group[0].Age(), slices.Clone(p.group)
	since := time.Since(cmp.Or(p.instant, p.began))
	if since < age+warnAfter || p.instant.IsZero() && p.problem == nil || time.Since(p.warned) < warnEvery {
		return func() {}
	}
	var described nodeapi.Standby
	p.fillIn(&described)
	message := fmt.Sprintf("The standby on node %s is %s old, not %s", p.node, since.Round(time.Second), age)
	if p.instant.IsZero() {
		message = fmt.Sprintf("The standby on node %s has no whole copy yet", p.node)
	}
	message += ": " + cmp.Or(described.Problem, "its rounds take long")
	now := time.Now()
	p.warned = now
	return func() {
		for _, a := range group {
			p.warn(ctx, a.claim, volume.EventStandbyLate, message, now.Unix())
		}
	}
}
