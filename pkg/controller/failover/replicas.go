package failover

import (
	"fmt"
	"maps"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Nodes that die together are found NotReady within settleTime of each other, and at most noticeTime after.
const (
	settleTime = 20 * time.Second
	noticeTime = 70 * time.Second
)

func empties(spec movestore.Spec) bool {
	return slices.Contains(slices.Collect(maps.Values(spec.Contents)), v1alpha1.ContentEmpty)
}

// settling reports whether the replicas that look ready may have died with a tainted node.
func (r *rescuer) settling(now *cluster, v *subject) bool {
	cause, away := r.absence(now, v)
	return cause == v1alpha1.CauseTainted && away < noticeTime &&
		(schedule.Ready(v.host) || now.mostlyDown() || r.since(v.node, "not ready") < settleTime)
}

// replica is a pod and its volumes of this driver.
type replica struct {
	pod     *corev1.Pod
	volumes []*subject
}

func (c *cluster) replicas(namespace string) (all []replica) {
	byClaim := map[string]*subject{}
	for _, v := range c.volumes {
		if v.claim != nil && v.claim.Namespace == namespace {
			byClaim[v.claim.Name] = v
		}
	}
	for _, pod := range pointers(c.objects.Pods) {
		if pod.Namespace != namespace || schedule.Finished(pod) {
			continue
		}
		r := replica{pod: pod}
		for _, name := range claims.Of(pod) {
			if v := byClaim[name]; v != nil {
				r.volumes = append(r.volumes, v)
			}
		}
		if r.volumes != nil {
			all = append(all, r)
		}
	}
	return all
}

func (c *cluster) hasData(r replica) bool {
	return !slices.ContainsFunc(r.volumes, func(v *subject) bool { return !c.served(v) })
}

func (c *cluster) serves(r replica) bool {
	return c.hasData(r) && r.pod.DeletionTimestamp == nil && r.pod.Spec.NodeName == r.volumes[0].node &&
		hasCondition(r.pod, corev1.PodReady)
}

func hasCondition(pod *corev1.Pod, kind corev1.PodConditionType) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == kind && c.Status == corev1.ConditionTrue
	})
}

// replicaObjection says why a group must not start empty now: an app can refill one replica at a time, from another.
func (c *cluster) replicaObjection(group []*subject) string {
	namespace := group[0].claim.Namespace
	var own *corev1.Pod
	var others []replica
	for _, r := range c.replicas(namespace) {
		if slices.ContainsFunc(r.volumes, func(v *subject) bool { return slices.Contains(group, v) }) {
			own = r.pod
		} else {
			others = append(others, r)
		}
	}
	if own == nil {
		return "no pod has the claim, so nothing would fill an empty volume"
	}
	emptied, busy := c.emptied(namespace, others)
	if busy != "" {
		return fmt.Sprintf("claim %s is being made anew, and only one is at a time", busy)
	}
	owner := metav1.GetControllerOf(own)
	siblings := slices.DeleteFunc(others, func(r replica) bool {
		theirs := metav1.GetControllerOf(r.pod)
		return owner == nil || theirs == nil || theirs.UID != owner.UID
	})
	for _, r := range siblings {
		if c.hasData(r) && !c.serves(r) && slices.ContainsFunc(r.volumes, func(v *subject) bool {
			return emptied[v.claim.Name] || len(pvinfo.FailedOverFrom(v.pv)) > 0
		}) {
			return fmt.Sprintf("pod %s has been given a new volume and is not ready yet", r.pod.Name)
		}
	}
	switch {
	case slices.ContainsFunc(siblings, c.serves):
		return ""
	case len(siblings) > 0 || c.replicated(namespace, owner):
		return "no other replica is ready with its data, so an empty volume could not be filled"
	case c.lostTogether(group[0]):
		return "all volumes of its namespace with onNodeLoss: recreate are lost together, and may be replicas"
	}
	return "" // a lone pod has asked for this, and so holds a cache
}

// emptied gives the claims that recent moves have made anew, and names one whose pod has yet to be seen again.
func (c *cluster) emptied(namespace string, others []replica) (names map[string]bool, busy string) {
	names = map[string]bool{}
	for _, m := range c.objects.Moves {
		for i, claim := range m.Claims {
			if claim.Namespace != namespace || m.Contents[i] != v1alpha1.ContentEmpty || m.Ended() && !m.Moved {
				continue
			}
			names[claim.Name] = true
			if !m.Ended() || time.Since(m.Began) < time.Minute && !slices.ContainsFunc(others, func(r replica) bool {
				return slices.Contains(claims.Of(r.pod), claim.Name)
			}) {
				busy = claim.Name
			}
		}
	}
	return names, busy
}

// replicated counts the replicas that a StatefulSet has yet to make again.
func (c *cluster) replicated(namespace string, owner *metav1.OwnerReference) bool {
	return owner != nil && slices.ContainsFunc(c.objects.StatefulSets, func(set appsv1.StatefulSet) bool {
		return owner.Kind == "StatefulSet" && set.Namespace == namespace && set.Name == owner.Name &&
			ptr.Deref(set.Spec.Replicas, 1) > 1
	})
}

// lostTogether guards the apps that give each replica a workload of its own.
func (c *cluster) lostTogether(lost *subject) (together bool) {
	for _, v := range c.volumes {
		if v.claim == nil || v.claim.Namespace != lost.claim.Namespace || v.policy.OnNodeLoss != volume.Recreate {
			continue
		}
		if c.served(v) {
			return false
		}
		together = together || v.node != lost.node
	}
	return together
}
