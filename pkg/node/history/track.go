package history

import (
	"errors"
	"fmt"
	"maps"
	"time"

	storagev1 "k8s.io/api/storage/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// A run is late once it is overdue by its own interval, or by this.
	maxGrace = 6 * time.Hour
	// An error's text may differ each time. So many get an event within warnEvery.
	maxTexts = 4

	firstRetry, lastRetry = 30 * time.Second, 15 * time.Minute
	// Retries must neither keep a disk busy nor keep pausing a database.
	retryPerWork, retryPerPause, lastCostlyRetry = 4, 30, time.Hour
)

type trackKey struct {
	id      volume.ID
	keeping volume.Keeping
}

type track struct {
	// plan was read from this record and this class.
	record *volume.Volume
	class  *storagev1.StorageClass
	plan   volume.Plan
	since  time.Time // when this driver first saw that schedule

	last    volume.Run
	running bool
	failure error // of the last run
	backoff time.Duration
	retryAt time.Time
	warned  said // of the schedule
	told    said // of runs

	took, paused time.Duration // by the last run
	added        int64
}

// said has the time of each recent event, by its message.
type said map[string]time.Time

// add reports whether a message is new, and there is room for it.
func (s *said) add(message string, now time.Time) bool {
	maps.DeleteFunc(*s, func(_ string, at time.Time) bool { return now.Sub(at) > warnEvery })
	if _, known := (*s)[message]; known || len(*s) >= maxTexts {
		return false
	}
	if *s == nil {
		*s = said{}
	}
	(*s)[message] = now
	return true
}

// policyOf goes by the class as it is now, since a class that is made again is the only way to change one. A pod's own
// claim goes with its pod, and so has only what its annotations ask for.
func policyOf(
	recorded map[string]string, class *storagev1.StorageClass, annotations map[string]string, ephemeral bool,
) volume.Policy {
	return volume.PolicyOf(parametersOf(recorded, class, ephemeral), annotations)
}

func parametersOf(recorded map[string]string, class *storagev1.StorageClass, ephemeral bool) map[string]string {
	switch {
	case ephemeral:
		return nil
	case class != nil:
		return class.Parameters
	}
	return recorded
}

// follow takes in a volume's record and class.
func (t *track) follow(v *volume.Volume, class *storagev1.StorageClass, keeping volume.Keeping, now time.Time) {
	if t.since.After(now) { // the clock has been set back
		t.since = now.Round(0)
	}
	if t.record == v && t.class == class {
		return
	}
	if t.isUnbound() { // it may have been given a claim again
		t.failure, t.backoff, t.retryAt = nil, 0, time.Time{}
	}
	plan := policyOf(v.Parameters, class, v.Binding.Annotations, v.Binding.Ephemeral).Of(keeping)
	if t.since.IsZero() || plan.Schedule.String() != t.plan.Schedule.String() {
		t.since, t.retryAt = now.Round(0), time.Time{} // by the wall clock, as schedules are
	}
	if t.record == nil && t.last.Time.IsZero() {
		t.last = *v.History.Last(keeping)
		if died := t.last.Unfinished; died > 1 && !t.running { // once may be a power cut
			t.failure = fmt.Errorf("the driver has died during each of the last %d tries: "+
				"see whether its container has run out of memory", died)
			t.retryAt = now.Add(min(firstRetry<<min(died, 10), lastCostlyRetry))
		}
	}
	t.record, t.class, t.plan = v, class, plan
}

func (t *track) isIdle() bool {
	return t.plan.Schedule.Never() && t.plan.Problem == nil && t.last.Time.IsZero() && !t.running
}

// isUnbound reports whether the last try found no claim, though the record has one.
func (t *track) isUnbound() bool { return errors.Is(t.failure, errNotBound) }

// isShown reports whether there is anything to say of a claim's runs.
func (t *track) isShown() bool { return t != nil && t.record != nil && !t.isIdle() && !t.isUnbound() }

// next is when the run after one at that time is due. A group has one place in the spread of all claims.
func (t *track) next(after time.Time) time.Time {
	claim := t.record.Claim
	if len(t.last.Group) > 0 {
		claim.Name = t.last.Group[0]
	}
	return t.plan.Schedule.Next(after, claim.String())
}

// due is zero if there is no schedule. However many runs were missed, one is due.
func (t *track) due(now time.Time) time.Time {
	switch {
	case t.plan.Schedule.Never():
		return time.Time{}
	case t.last.Time.IsZero() && t.record.Since.Before(t.since):
		return t.next(t.record.Since)
	case t.last.Time.IsZero() || t.last.Time.After(now.Add(time.Minute)): // or the clock has been set back
		return t.next(t.since)
	}
	return t.next(t.last.Time)
}

func (t *track) isDue(now time.Time) bool {
	due := t.due(now)
	return !due.IsZero() && !due.After(now)
}

// isLate gives a run that was missed while the driver was down, or had no schedule, its time to catch up.
func (t *track) isLate(now time.Time) bool {
	if !t.isDue(now) || t.isUnbound() {
		return false
	}
	due := t.due(now)
	grace := min(t.next(due).Sub(due), maxGrace)
	return now.Sub(due) > grace && (t.failure != nil && !t.last.Time.IsZero() || now.Sub(t.since) > grace)
}

// problem leaves out a failure that no scheduled run would clear.
func (t *track) problem() error {
	if t.plan.Problem != nil || t.plan.Schedule.Never() {
		return t.plan.Problem
	}
	return t.failure
}

func (t *track) noteFailure(err error, now time.Time) {
	t.failure, t.backoff = err, min(max(2*t.backoff, firstRetry), lastRetry)
	costly := min(max(retryPerWork*t.took, retryPerPause*t.paused), lastCostlyRetry)
	t.retryAt = now.Add(max(t.backoff, costly))
}

func (t *track) describe(now time.Time) *nodeapi.Scheduled {
	if !t.isShown() {
		return nil
	}
	described := &nodeapi.Scheduled{
		Schedule: t.plan.Schedule.String(), Keep: t.plan.Keep.String(), Last: t.last.Time, Next: t.due(now),
		Running: t.running, Late: t.isLate(now),
	}
	if !described.Next.IsZero() && t.retryAt.After(described.Next) {
		described.Next = t.retryAt.UTC().Truncate(time.Second)
	}
	if problem := t.problem(); problem != nil {
		described.Problem = problem.Error()
	}
	return described
}

// Describe says how a volume's runs are going. It gives nil if the volume neither has any nor is to get any.
func (s *Service) Describe(id volume.ID, keeping volume.Keeping) *nodeapi.Scheduled {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.tracks[trackKey{id, keeping}].describe(time.Now())
}
