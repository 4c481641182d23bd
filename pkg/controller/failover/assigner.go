package failover

import (
	"context"
	"fmt"
	"hash/fnv"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	assignPoll = 10 * time.Second
	// reviewInterval is how soon a change of pods is noticed, since those are not watched.
	reviewInterval = 3 * time.Minute
	minReviewGap   = time.Second
	maxReviewGap   = time.Minute
	// awayTimeout is how long a standby may be out of reach. It outlasts a reboot.
	awayTimeout = 5 * time.Minute
	// refusalTimeout is how long a node that has refused a standby is passed over.
	refusalTimeout = 5 * time.Minute
)

// assigner keeps the PVs' assignments as their claims ask.
type assigner struct {
	*Controller
	notices
	timers
	refusals  map[[2]string]refusal // by PV and node
	barred    map[string]time.Time  // by token: since when the pods could not run on the standby's node
	protected map[string]string     // by PV: the token under which its claim was told; nil before the first pass

	reviewed   time.Time
	changed    time.Time // when the state last differed
	state      uint64    // of the cluster then
	gap        time.Duration
	nextReview time.Time // at the earliest
}

type refusal struct {
	why string
	at  time.Time
}

func newAssigner(c *Controller) *assigner {
	return &assigner{
		Controller: c, notices: notices{raise: c.Raise, raised: map[string]time.Time{}},
		refusals: map[[2]string]refusal{},
	}
}

func (a *assigner) pass(ctx context.Context, now *cluster) time.Duration {
	a.turn()
	maps.DeleteFunc(a.refusals, func(_ [2]string, r refusal) bool { return time.Since(r.at) > refusalTimeout })
	delay := a.reviewIfDue(ctx, now)
	a.raiseEvents(ctx, now)
	a.markNodes(ctx, now)
	return delay
}

func (a *assigner) reviewIfDue(ctx context.Context, now *cluster) time.Duration {
	state, wanted := a.digest(now)
	if state != a.state {
		a.changed = time.Now()
	}
	// A new claim's pod, which ties it to others, often follows within seconds.
	interval := min(max(a.reviewed.Sub(a.changed), assignPoll), reviewInterval)
	if !wanted || state == a.state && time.Since(a.reviewed) < interval {
		return assignPoll
	}
	if wait := time.Until(a.nextReview); wait > 0 {
		return min(wait, assignPoll)
	}
	began := time.Now()
	fresh, err := a.read(ctx)
	reading := time.Since(began)
	if err == nil {
		err = a.review(ctx, fresh)
	}
	if err == nil { // a large cluster is read for a tenth of the time at most
		a.state, a.reviewed, a.gap = state, began, 10*reading
	} else if a.gap = 2 * a.gap; !kube.IsStale(err) {
		klog.ErrorS(err, "Will try again", "job", "assign standbys")
	}
	a.gap = min(max(a.gap, minReviewGap), maxReviewGap)
	a.nextReview = time.Now().Add(a.gap)
	return min(a.gap, assignPoll)
}

// digest sums up all in the caches that could change an assignment, and reports whether any is had or wanted.
func (a *assigner) digest(now *cluster) (sum uint64, found bool) {
	namespaces, hash := map[string]bool{}, fnv.New64a()
	for _, v := range now.volumes {
		if v.policy.Standby > 0 || v.pv.Annotations[v1alpha1.StandbyAnnotation] != "" {
			if found = true; v.claim != nil {
				namespaces[v.claim.Namespace] = true
			}
		}
	}
	for _, v := range now.volumes {
		if text := v.pv.Annotations[v1alpha1.StandbyAnnotation]; text != "" ||
			v.claim != nil && namespaces[v.claim.Namespace] {
			p := v.policy
			_, _ = fmt.Fprintln(hash, v.id, text, v.claim == nil, v.unsure, p.Standby, p.NoStandby, p.Failover,
				p.OnNodeLoss, a.frozen(now, v), a.trouble(now, v))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(now.nodes)) {
		node := now.nodes[name]
		_, _ = fmt.Fprintln(hash, name, now.unfit(name), node.Labels, node.Spec.Unschedulable, len(node.Spec.Taints),
			now.status(name).Shares)
	}
	_, _ = fmt.Fprintln(hash, len(a.refusals))
	return hash.Sum64(), found
}

// frozen reports whether a volume's assignment must stay as it is, since its standby may be all there is. A standby
// notices a dead primary well before Kubernetes does.
func (a *assigner) frozen(now *cluster, v *subject) bool {
	report, _ := now.report(v)
	return report.Quiet && now.whole(v) && a.since(v.pv.Name, "quiet") < noticeTime || !now.served(v) || v.move != nil
}

// trouble says why a volume's standby should be made again elsewhere, or gives "".
func (a *assigner) trouble(now *cluster, v *subject) string {
	node := v.standby.Node
	switch report, found := now.report(v); {
	case !v.assigned():
	case now.gone(node):
		return "the node is gone"
	case report.Refusal != "":
		a.refusals[[2]string{v.pv.Name, node}] = refusal{report.Refusal, time.Now()}
		return report.Refusal
	case !found || now.unfit(node) != "":
		if a.since(v.pv.Name, v.standby.Token) >= awayTimeout {
			return fmt.Sprintf("the node or its disk has been away for %.0f minutes", awayTimeout.Minutes())
		}
	}
	return ""
}

func (a *assigner) raiseEvents(ctx context.Context, now *cluster) {
	protected := map[string]string{}
	for _, v := range now.volumes {
		if !v.inUse() {
			continue
		}
		if v.policy.Problem != nil {
			a.warn(ctx, v, volume.EventInvalidProtection, v.policy.Problem.Error())
		}
		if v.current && v.standby.Problem != "" {
			a.warn(ctx, v, volume.EventUnprotected, "The volume works, but has no standby: "+v.standby.Problem)
		}
		switch name, token := v.pv.Name, v.standby.Token; {
		case !v.assigned():
		case a.protected[name] == token, now.whole(v) && (a.protected == nil || a.tell(ctx, v, corev1.EventTypeNormal,
			volume.EventProtected, fmt.Sprintf("Node %s has a whole standby of the volume", v.standby.Node))):
			protected[name] = token
		}
	}
	a.protected = protected
}
