package history

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backup"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	pollInterval = 5 * time.Second
	// The API server drops an event after an hour.
	warnEvery = time.Hour
)

// Run follows the schedules until ctx ends.
func (s *Service) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { s.renewOwnership(ctx) })
	ended := make(chan struct{}, 1)
	for {
		due, warnings := s.poll(time.Now())
		for _, key := range due {
			if taken := s.tryStart(key, time.Now()); taken != nil {
				running.Go(func() {
					s.runScheduled(ctx, key, taken)
					select {
					case ended <- struct{}{}:
					default:
					}
				})
			}
		}
		for _, w := range warnings {
			if m, err := s.resolve(ctx, w.id, w.keeping); err == nil {
				s.raise(ctx, refOf(m.claim), corev1.EventTypeWarning, w.reason, w.message)
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-ended:
		case <-time.After(pollInterval):
		}
	}
}

type warning struct {
	trackKey
	reason, message string
}

// poll brings the tracks up to date, and gives those that are due, the most overdue first.
func (s *Service) poll(now time.Time) (due []trackKey, warnings []warning) {
	volumes := s.Engine.List()
	s.mu.Lock()
	defer s.mu.Unlock()
	seen, dueAt := map[trackKey]bool{}, map[trackKey]time.Time{}
	for _, v := range volumes {
		if v.Binding == nil || v.Binding.Released || v.State != volume.Ready { // as what a move has left
			continue
		}
		class, known := s.Watches.Class(v.Binding.Class)
		if !known {
			return nil, nil
		}
		for _, keeping := range volume.Keepings {
			key := trackKey{v.ID, keeping}
			t := s.tracks[key]
			if t == nil {
				t = &track{}
			}
			if t.follow(v.Volume, class, keeping, now); t.isIdle() {
				continue
			}
			s.tracks[key], seen[key] = t, true
			warnings = append(warnings, t.warnings(key, now)...)
			if t.isDue(now) && !t.running && !t.retryAt.After(now) {
				dueAt[key] = t.due(now)
			}
		}
	}
	maps.DeleteFunc(s.tracks, func(key trackKey, t *track) bool { return !seen[key] && !t.running })
	return slices.SortedFunc(maps.Keys(dueAt), func(a, b trackKey) int { return dueAt[a].Compare(dueAt[b]) }), warnings
}

func (t *track) warnings(key trackKey, now time.Time) (fresh []warning) {
	holding := map[string]string{}
	if t.plan.Problem != nil {
		holding[t.plan.Problem.Error()] = volume.EventInvalidSchedule
	}
	if t.isLate(now) {
		last := "it has none yet"
		if !t.last.Time.IsZero() {
			last = "its last is of " + t.last.Time.Format(time.RFC3339)
		}
		message := fmt.Sprintf("A %s of the claim was due at %s, and %s. See `kubectl localpath volumes`",
			key.keeping, t.due(now).UTC().Format(time.RFC3339), last)
		holding[message] = eventsOf[key.keeping].late
	}
	for message, reason := range holding {
		if t.warned.add(message, now) {
			fresh = append(fresh, warning{key, reason, message})
		}
	}
	return fresh
}

var eventsOf = map[volume.Keeping]struct{ failed, late string }{
	volume.Backups:   {volume.EventBackupFailed, volume.EventBackupLate},
	volume.Snapshots: {volume.EventSnapshotFailed, volume.EventSnapshotLate},
}

// tryStart takes a slot for a track that no run has. The run takes the track itself, with the rest of its group.
func (s *Service) tryStart(key trackKey, now time.Time) *slot {
	s.mu.Lock()
	defer s.mu.Unlock()
	t := s.tracks[key]
	if t == nil || t.running {
		return nil
	}
	taken := s.runs[key.keeping].try()
	if taken != nil {
		t.retryAt = now.Add(2 * apiTimeout) // for a run that ends with no outcome
	}
	return taken
}

func (s *Service) runScheduled(ctx context.Context, key trackKey, taken *slot) {
	defer taken.give()
	if key.keeping == volume.Snapshots && s.awaitsEarlier(key.id) {
		return
	}
	r := &run{Service: s, keeping: key.keeping, progress: taken.watch(ignoreProgress)}
	_, _ = r.capture(ctx, key.id) // its tracks have the outcome
}

// renewOwnership tells other clusters that this one still makes these backups.
func (s *Service) renewOwnership(ctx context.Context) {
	var renewAt time.Time
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		var repositories []backup.Repository
		s.mu.Lock()
		for key, t := range s.tracks {
			if key.keeping == volume.Backups && t.isShown() { // also before its first run: an earlier volume had some
				repositories = append(repositories, backup.Repository{Claim: t.record.Claim})
			}
		}
		s.mu.Unlock()
		if len(repositories) == 0 || time.Now().Before(renewAt) {
			return
		}
		ctx, cancel := context.WithTimeout(ctx, backup.RenewEvery)
		defer cancel()
		worker, err := s.worker(ctx, volume.Backups)
		if err == nil {
			err = worker.Renew(ctx, repositories...)
		}
		if renewAt = time.Now().Add(backup.RenewEvery); err != nil {
			renewAt = time.Now().Add(backup.RenewEvery / 6)
			klog.ErrorS(err, "Cannot renew this cluster's ownership of its backups yet")
		}
	}, time.Minute)
}
