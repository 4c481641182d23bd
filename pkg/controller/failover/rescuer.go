package failover

import (
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
)

const (
	busyPoll = time.Second // while something is timed
	idlePoll = time.Minute

	firstRetry, slowestRetry = time.Second, 30 * time.Second     // of a decision
	firstPause, longestPause = 10 * time.Second, 5 * time.Minute // after a move that has failed

	probeInterval = 10 * time.Second
	// calmAfter gives the nodes time to speak once the API server is back.
	calmAfter = time.Minute
)

// rescuer begins the moves that take volumes off nodes which are lost or drained.
type rescuer struct {
	*Controller
	notices
	timers
	pods  podWatch
	tries map[string]try // by PV

	probed, outage time.Time
}

// try spaces out the readings of the cluster for one volume, for as long as its situation is the same.
type try struct {
	situation any
	delay     time.Duration
	next      time.Time
}

// task is a volume that the caches say should leave its node. Its decision goes by a fresh reading.
type task struct {
	v         *subject
	situation any
	decide    func(context.Context, *cluster, *subject) (*movestore.Spec, error)
}

func newRescuer(c *Controller) *rescuer {
	r := &rescuer{Controller: c, notices: notices{raise: c.Raise, raised: map[string]time.Time{}}}
	r.pods.wake = c.wakeRescuer.send
	return r
}

func (r *rescuer) pass(ctx context.Context, now *cluster) time.Duration {
	r.turn()
	r.probe(ctx)
	tasks := slices.Concat(r.losses(ctx, now), r.drains(now))
	r.cancelMoves(ctx, now)
	tries := map[string]try{}
	var due []task
	for _, t := range tasks {
		last := r.tries[t.v.pv.Name]
		if last.situation != t.situation {
			last = try{situation: t.situation}
		}
		if !time.Now().Before(last.next) && !now.pausing(t.v, t.situation) {
			last.delay = min(max(2*last.delay, firstRetry), slowestRetry)
			last.next, due = time.Now().Add(last.delay), append(due, t)
		}
		tries[t.v.pv.Name] = last
	}
	if r.tries = tries; len(due) > 0 {
		r.decide(ctx, due)
	}
	if len(r.this) > 0 || len(tasks) > 0 {
		return busyPoll
	}
	return idlePoll
}

// probe notices an API server that is away while a loss is timed. The caches would only stand still.
func (r *rescuer) probe(ctx context.Context) {
	if len(r.last) == 0 || time.Since(r.probed) < probeInterval {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, probeInterval/2)
	defer cancel()
	for key := range r.last {
		if _, err := r.Nodes.Get(ctx, key[0]); kube.IgnoreNotFound(err) != nil {
			r.outage = time.Now()
		}
		break
	}
	r.probed = time.Now()
}

func (r *rescuer) decide(ctx context.Context, due []task) {
	now, err := r.read(ctx)
	if err != nil {
		klog.ErrorS(err, "Will try again", "job", "fail over")
		return
	}
	taken := map[string]bool{}
	for _, t := range due {
		v := now.byPV[t.v.pv.Name]
		if v == nil || v.id != t.v.id || !v.inUse() || taken[v.pv.Name] {
			continue
		}
		spec, err := t.decide(ctx, now, v)
		if err == nil && spec != nil {
			for _, pv := range spec.Volumes {
				taken[pv.Name] = true
			}
			err = r.begin(ctx, now, *spec)
		}
		if err != nil && !errors.As(err, new(placement.MovingError)) {
			klog.ErrorS(err, "Will try again", "job", "fail over", "pv", v.pv.Name)
		}
	}
}

// begin also notes the move in the reading, for the decisions that follow. One that seems to fail may have been made.
func (r *rescuer) begin(ctx context.Context, now *cluster, spec movestore.Spec) error {
	plan, err := spec.Plan()
	if err != nil {
		return err
	}
	m := &v1alpha1.VolumeMove{Spec: v1alpha1.VolumeMoveSpec{Plan: plan, To: spec.To, Failover: spec.Failover}}
	now.objects.Moves = append(now.objects.Moves, movestore.Summarize(m))
	name, err := r.Moves.Begin(ctx, spec)
	if err == nil {
		klog.InfoS("Began a move", "move", name, "from", spec.From, "to", spec.To, "failover", spec.Failover)
	}
	return err
}

// failures lists the moves of a volume that have ended without moving it, oldest first.
func (c *cluster) failures(v *subject) []*v1alpha1.VolumeMove {
	return slices.DeleteFunc(slices.Clone(c.moves), func(m *v1alpha1.VolumeMove) bool {
		return m.Status.Phase != v1alpha1.MoveEnded || m.Status.Reason == "" ||
			!slices.ContainsFunc(m.Status.Volumes, func(moved v1alpha1.MoveVolume) bool { return moved.Source == v.id })
	})
}

// pausing backs off after moves that have failed. An ordinary one does not hold up a failover.
func (c *cluster) pausing(v *subject, situation any) bool {
	failed := c.failures(v)
	if verdict, lost := situation.(verdict); lost && !verdict.switchOver {
		failed = slices.DeleteFunc(failed, func(m *v1alpha1.VolumeMove) bool { return m.Spec.Failover == "" })
	}
	return len(failed) > 0 &&
		time.Since(failed[len(failed)-1].Status.Since.Time) < min(firstPause<<min(len(failed)-1, 8), longestPause)
}

// preference ranks last the nodes to which a volume has failed to move, and else first that of its standby.
func (c *cluster) preference(v *subject) placement.Preference {
	failed := map[string]int{}
	for _, m := range c.failures(v) {
		failed[m.Spec.To]++
	}
	if report, _ := c.report(v); v.assigned() && report.Refusal == "" {
		failed[v.standby.Node] -= 2
	}
	return placement.Preference{Unfit: c.unfit, Compare: func(a, b string) int { return failed[a] - failed[b] }}
}
