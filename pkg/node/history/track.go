package history

import (
	"time"

	storagev1 "k8s.io/api/storage/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// A run is late once it is overdue by its own interval, or by this.
	maxGrace = 6 * time.Hour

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
	warned  map[string]time.Time // by an event's reason

	took, paused time.Duration // by the last run
	added        int64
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
	if t.record == v && t.class == class {
		return
	}
	plan := policyOf(v.Parameters, class, v.Binding.Annotations, v.Binding.Ephemeral).Of(keeping)
	if t.since.IsZero() || plan.Schedule.String() != t.plan.Schedule.String() {
		t.since, t.retryAt = now, time.Time{}
	}
	if t.record == nil && t.last.Time.IsZero() {
		t.last = *v.History.Last(keeping)
	}
	t.record, t.class, t.plan = v, class, plan
}

func (t *track) isIdle() bool {
	return t.plan.Schedule.Never() && t.plan.Problem == nil && t.last.Time.IsZero() && !t.running
}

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

// isLate gives a run that was missed while the driver was down, or had no schedule, its time to catch up.
func (t *track) isLate(now time.Time) bool {
	due := t.due(now)
	if due.IsZero() || now.Before(due) {
		return false
	}
	grace := min(t.next(due).Sub(due), maxGrace)
	return now.Sub(due) > grace && (t.failure != nil && !t.last.Time.IsZero() || now.Sub(t.since) > grace)
}

func (t *track) problem() error {
	if t.plan.Problem != nil {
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
	if t == nil || t.record == nil || t.isIdle() {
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
