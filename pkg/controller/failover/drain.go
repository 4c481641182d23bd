package failover

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// podWatch has the pods that a drain has displaced. All pods are costly to watch, so it runs only while it is needed.
type podWatch struct {
	start func() (stop func())
	wake  func()
	stop  func() // nil unless it runs
	pods  *table[*corev1.Pod]
}

// follower fills a new table, so that a watch which is ending cannot write to that of the next.
func (w *podWatch) follower() kube.Follower[*corev1.Pod] {
	w.pods = newTable(trimPod, func(pod *corev1.Pod) bool { return schedule.Evicted(pod) || unscheduled(pod) }, w.wake)
	return w.pods.follower()
}

func (w *podWatch) displaced(needed bool) []*corev1.Pod {
	switch {
	case needed && w.stop == nil:
		w.stop = w.start()
	case needed:
		return w.pods.list(new(bool))
	case w.stop != nil:
		w.stop()
		w.stop, w.pods = nil, nil
	}
	return nil
}

func unscheduled(pod *corev1.Pod) bool {
	return pod.Spec.NodeName == "" && pod.DeletionTimestamp == nil && !schedule.Finished(pod)
}

// withEvicted lets an evicted pod stand for a successor that has yet to be made, whose rules would be unknown.
func withEvicted(pods []corev1.Pod) []corev1.Pod {
	if !slices.ContainsFunc(pointers(pods), schedule.Evicted) {
		return pods
	}
	pods, wanted := slices.Clone(pods), map[volume.Claim]bool{}
	for _, pod := range pointers(pods) {
		for _, name := range claims.Of(pod) {
			if pod.DeletionTimestamp == nil && !schedule.Finished(pod) {
				wanted[volume.Claim{Namespace: pod.Namespace, Name: name}] = true
			}
		}
	}
	for _, pod := range pointers(pods) {
		names := claims.Of(pod)
		if schedule.Evicted(pod) && len(names) > 0 && !slices.ContainsFunc(names, func(n string) bool {
			return wanted[volume.Claim{Namespace: pod.Namespace, Name: n}]
		}) {
			pod.DeletionTimestamp, pod.Status = nil, corev1.PodStatus{Phase: corev1.PodPending}
		}
	}
	return pods
}

// drainable reports whether a volume would leave its node if its pod did.
func (c *cluster) drainable(v *subject) bool {
	return v.inUse() && v.policy.OnDrain != volume.Stay && c.served(v) && v.host.Spec.Unschedulable
}

func (r *rescuer) drains(now *cluster) (tasks []task) {
	volumes := slices.DeleteFunc(slices.Clone(now.volumes), func(v *subject) bool { return !now.drainable(v) })
	pods := r.pods.displaced(len(volumes) > 0)
	for _, v := range volumes {
		if v.move == nil && slices.ContainsFunc(pods, func(pod *corev1.Pod) bool { return v.displaces(pod) }) {
			tasks = append(tasks, task{v, v.policy.OnDrain, r.drain})
		}
	}
	return tasks
}

// displaces reports whether a pod sets off a volume's onDrain. Nothing is emptied until a pod needs that to run.
func (v *subject) displaces(pod *corev1.Pod) bool {
	if pod.Namespace != v.claim.Namespace || !slices.Contains(claims.Of(pod), v.claim.Name) {
		return false
	}
	return unscheduled(pod) || v.policy.OnDrain == volume.Move && schedule.Evicted(pod) && pod.Spec.NodeName == v.node
}

func (r *rescuer) drain(ctx context.Context, now *cluster, v *subject) (*movestore.Spec, error) {
	if !now.drainable(v) {
		return nil, nil
	}
	spec, err := now.planDrain(v)
	if err != nil && !errors.As(err, new(placement.MovingError)) {
		r.warn(ctx, v, volume.EventNotDrained, fmt.Sprintf("The volume stays on node %s: %s", v.node, err))
		return nil, nil
	}
	return spec, err
}

// planDrain moves all of a pod's claims if one of them asks for that.
func (c *cluster) planDrain(v *subject) (*movestore.Spec, error) {
	pvs, err := c.survey.Together(v.pv.Name)
	if err != nil {
		return nil, err
	}
	group := c.subjects(pvs)
	if i := slices.IndexFunc(group, func(v *subject) bool { return !v.inUse() }); i >= 0 {
		return nil, fmt.Errorf("PV %s of its pod is being deleted", group[i].pv.Name)
	}
	if i := slices.IndexFunc(group, func(v *subject) bool { return v.policy.OnDrain == volume.Move }); i >= 0 {
		if standby := slices.IndexFunc(group, (*subject).assigned); standby >= 0 {
			i = standby
		}
		to, err := c.survey.Choose(pvs, c.preference(group[i]))
		if err != nil {
			return nil, fmt.Errorf("no node can take it: %w", err)
		}
		return &movestore.Spec{From: v.node, To: to, Volumes: pvs}, nil
	}
	spec, err := c.survey.Failover(placement.FailoverRequest{
		Claim: claims.Key(v.claim), Cause: v1alpha1.CauseDrained, Preference: c.preference(v),
	})
	if err != nil {
		return nil, err
	}
	// A pod that tolerates the cordon is unscheduled for a moment too, and one that still runs needs its data.
	if slices.ContainsFunc(c.replicas(v.claim.Namespace), func(r replica) bool {
		return slices.Contains(r.volumes, v) && r.pod.DeletionTimestamp == nil && !schedule.CordonBars(r.pod, v.host)
	}) {
		return nil, nil
	}
	if objection := c.replicaObjection(group); objection != "" {
		return nil, errors.New(objection)
	}
	return &spec, nil
}
