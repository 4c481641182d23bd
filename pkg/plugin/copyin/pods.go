package copyin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func uses(pod *corev1.Pod, claim volume.Claim) bool {
	return pod.Namespace == claim.Namespace && slices.Contains(claims.Of(pod), claim.Name)
}

func podsOf(pods []*corev1.Pod, claim volume.Claim) []*corev1.Pod {
	return slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool { return !uses(pod, claim) })
}

func nodesOf(pods []*corev1.Pod) (nodes []string) {
	for _, pod := range pods {
		nodes = append(nodes, pod.Spec.NodeName)
	}
	slices.Sort(nodes)
	return slices.Compact(nodes)
}

func isPlaced(pod *corev1.Pod) bool { return pod.Spec.NodeName != "" && !schedule.Finished(pod) }

// among gives the pods that have one of the claims.
func (r *record) among(all []corev1.Pod, keep func(*corev1.Pod) bool) (pods []*corev1.Pod) {
	for i := range all {
		pod := &all[i]
		if keep(pod) && slices.ContainsFunc(r.Entries, func(e *entry) bool { return uses(pod, e.Claim) }) {
			pods = append(pods, pod)
		}
	}
	return pods
}

func (r *run) pods(ctx context.Context, keep func(*corev1.Pod) bool) ([]*corev1.Pod, error) {
	list, err := r.API.Pods(r.Entries[0].Claim.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	return r.among(list.Items, keep), nil
}

// placedPods lists the pods that may have the volumes mounted, and remembers them.
func (r *run) placedPods(ctx context.Context) ([]*corev1.Pod, error) {
	pods, err := r.pods(ctx, isPlaced)
	for _, pod := range pods {
		r.seen[string(pod.UID)] = pod
	}
	return pods, err
}

// canCopyLive reports whether the copier may mount the volumes beside these pods. With none it must not: one that came
// meanwhile could want them on another node.
func (r *record) canCopyLive(pods []*corev1.Pod) bool {
	return r.Action == Copy && len(pods) > 0 && r.elsewhere(pods) == nil &&
		!slices.ContainsFunc(r.Entries, func(e *entry) bool {
			return hasMode(e.Old, corev1.ReadWriteOncePod) || unguarded(e.Old) || pvinfo.IsBlock(e.Old)
		})
}

// elsewhere finds a pod that cannot have its volume while the copier does.
func (r *record) elsewhere(pods []*corev1.Pod) *corev1.Pod {
	for _, e := range r.Entries {
		for _, pod := range podsOf(pods, e.Claim) {
			if pod.Spec.NodeName != r.Node && !manyNodes(e.Old) {
				return pod
			}
		}
	}
	return nil
}

// checkPodsStay ends a live copy that holds up a pod, or the deletion of a claim.
func (r *run) checkPodsStay(ctx context.Context) error {
	pods, _ := r.placedPods(ctx) // the next look may succeed
	if pod := r.elsewhere(pods); pod != nil {
		return fmt.Errorf("pod %s has gone to node %s during the copy: try again", pod.Name, pod.Spec.NodeName)
	}
	for _, e := range r.Entries {
		if _, _, err := r.intact(ctx, e); errors.As(err, new(finalError)) {
			return err
		}
	}
	return nil
}

func checkControlled(pods []*corev1.Pod) error {
	for _, pod := range pods {
		switch owner := metav1.GetControllerOf(pod); {
		case pod.DeletionTimestamp != nil:
		case owner != nil && owner.Kind == "Job": // not final, since one that starts during a copy may soon end
			return fmt.Errorf("stopping pod %s could fail Job %s for good: let it finish, or suspend it",
				pod.Name, owner.Name)
		case owner == nil:
			return finalf("nothing would make pod %s again once it is stopped: delete it, and make it again afterwards",
				pod.Name)
		}
	}
	return nil
}

func (r *run) evict(ctx context.Context, pods []*corev1.Pod, dryRun bool) error {
	if err := checkControlled(pods); err != nil {
		return err
	}
	for _, pod := range pods {
		if pod.DeletionTimestamp != nil {
			continue
		}
		err := r.API.Pods(pod.Namespace).Evict(ctx, pod, dryRun)
		if status, refused := errors.AsType[*apierrors.StatusError](err); refused && status.ErrStatus.Details != nil {
			for _, cause := range status.ErrStatus.Details.Causes { // names the PodDisruptionBudget
				err = fmt.Errorf("pod %s may not be evicted: %s", pod.Name, cause.Message)
			}
		}
		if err != nil && !kube.IsStale(err) {
			return err
		}
	}
	return nil
}

// stopPods fences the PVs, and returns once nothing can write to their volumes.
func (r *run) stopPods(ctx context.Context) error {
	var writers []*corev1.Pod
	list := func(ctx context.Context) (err error) {
		writers, err = r.placedPods(ctx)
		return err
	}
	err := await(ctx, driverPatience, func(ctx context.Context) error {
		err := list(ctx)
		if err = cmp.Or(err, r.evict(ctx, writers, true), r.checkEarlierBack(ctx, writers)); err != nil {
			r.doing("waiting, since %v", err)
		}
		return err
	})
	if err != nil {
		return laterError{err}
	}
	r.doing("stopping the pods")
	// Saving proves that no other command has taken over.
	if err := await(ctx, apiPatience, r.save); err != nil {
		return err
	}
	r.wasReady, r.stoppedAt = slices.ContainsFunc(writers, schedule.PodReady), time.Now()
	if r.stopsBeforeFence(writers) {
		if err := r.evictAndWait(ctx, writers); err != nil {
			return err
		}
	}
	if err := r.awaitEach(ctx, apiPatience, r.fence, r.awaitLost); err != nil {
		return err
	}
	// A pod that is placed after this cannot have a mount, and might come back each time that it was evicted.
	if err := await(ctx, apiPatience, list); err != nil {
		return err
	}
	if err := r.evictAndWait(ctx, writers); err != nil {
		return err
	}
	if err := await(ctx, apiPatience, r.checkUnused); err != nil {
		return err
	}
	r.letKubeletForgetDevices()
	return nil
}

// checkEarlierBack keeps a rerun from stopping a replica while one whose claim is named before, and switched, is down.
func (r *run) checkEarlierBack(ctx context.Context, stopping []*corev1.Pod) error {
	earlier := r.Claims[:max(slices.IndexFunc(r.Claims, r.has), 0)]
	if len(earlier) == 0 || !slices.ContainsFunc(stopping, schedule.PodReady) {
		return nil
	}
	all, err := r.API.Pods(earlier[0].Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, name := range earlier {
		other := record{Entries: []*entry{{Claim: name}}}
		pods := other.among(all.Items, func(pod *corev1.Pod) bool { return !schedule.Finished(pod) })
		if len(pods) == 0 || slices.ContainsFunc(pods, schedule.PodReady) {
			continue
		}
		var pv *corev1.PersistentVolume
		claim, err := orNil(r.API.Claims(name.Namespace).Get(ctx, name.Name))
		if claim != nil && claim.Spec.VolumeName != "" {
			pv, err = r.pv(ctx, claim.Spec.VolumeName)
		}
		if err != nil {
			return err
		}
		if pv != nil && (pvinfo.ID(pv) != "") == (r.Action == Copy) {
			return fmt.Errorf("pod %s is not ready: mend that, or leave claim %s out", pods[0].Name, name.Name)
		}
	}
	return nil
}

// stopsBeforeFence is for speed alone. Kubernetes overlooks the end of a pod whose claim is Lost, and detaches its
// volume only at its next look, in up to a minute. A StatefulSet makes no successor until its pod has gone.
func (r *run) stopsBeforeFence(pods []*corev1.Pod) bool {
	attaches := func(e *entry) bool { return slices.ContainsFunc(e.Old.Finalizers, isAttachers) }
	return slices.ContainsFunc(r.Entries, attaches) &&
		!slices.ContainsFunc(pods, func(pod *corev1.Pod) bool {
			owner := metav1.GetControllerOf(pod)
			return owner == nil || owner.Kind != "StatefulSet"
		})
}

// evictAndWait returns as soon as the API server shows that the pods have ended.
func (r *run) evictAndWait(ctx context.Context, pods []*corev1.Pod) error {
	err := await(ctx, apiPatience, func(ctx context.Context) error { return r.evict(ctx, pods, false) })
	if err != nil {
		return laterError{err}
	}
	for _, pod := range pods {
		patience := apiPatience + time.Duration(ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, 0))*time.Second
		ended := func(ctx context.Context) (bool, error) {
			now, err := orNil(r.API.Pods(pod.Namespace).Get(ctx, pod.Name))
			return err == nil && (now == nil || now.UID != pod.UID || schedule.Finished(now)), nil
		}
		if wait.PollUntilContextTimeout(ctx, pollInterval/2, patience, true, ended) != nil {
			return cmp.Or(context.Cause(ctx), fmt.Errorf("pod %s has not stopped within %v", pod.Name, patience))
		}
	}
	return nil
}

// checkUnused asks the nodes: a pod that was deleted by force, or has no grace period, outlives its object.
func (r *run) checkUnused(ctx context.Context) error {
	query := nodeapi.UsersQuery{Pods: slices.Collect(maps.Keys(r.seen))}
	for _, e := range r.Entries {
		query.PVs = append(query.PVs, e.Old.Name)
	}
	attachments, err := r.attachments(ctx)
	if err != nil {
		return err
	}
	nodes := append(nodesOf(slices.Collect(maps.Values(r.seen))), r.record.Node)
	for _, attachment := range attachments { // its pod may have been deleted before this command began
		nodes = append(nodes, attachment.Spec.NodeName)
	}
	slices.Sort(nodes)
	for _, node := range slices.Compact(nodes) {
		users, err := r.usersUnlessGone(ctx, node, query)
		if err != nil {
			return err
		}
		if len(users) > 0 {
			return fmt.Errorf("on node %s the pod with UID %s still runs, or has the volume mounted", node, users[0])
		}
		for _, e := range r.Entries {
			if node == r.record.Node && !pvinfo.IsBlock(e.Old) { // the copier shares that mount
				continue
			}
			if err := r.checkUnstaged(ctx, node, e.Old); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *Request) users(ctx context.Context, node string, query nodeapi.UsersQuery) (pods []string, _ error) {
	err := nodeexec.RunWithin(ctx, r.Nodes, nodeTimeout, node, query, &pods, "users")
	return pods, err
}

// usersUnlessGone lets the app get away from the new volume's node, once a person has said that it runs nothing.
func (r *run) usersUnlessGone(ctx context.Context, name string, query nodeapi.UsersQuery) ([]string, error) {
	pods, err := r.users(ctx, name, query)
	if err == nil || name != r.record.Node {
		return pods, err
	}
	if node, failure := orNil(r.API.Nodes().Get(ctx, name)); failure == nil && schedule.Gone(node) {
		return nil, nil
	}
	return nil, fmt.Errorf("%w. "+ifNodeIsDead, err, name)
}

// freePods deletes the pods that slipped past the fence to a node which the new volume is not on. They never started.
func (r *run) freePods(ctx context.Context, e *entry) error {
	pods, err := r.pods(ctx, isPlaced)
	if err != nil {
		return err
	}
	for _, pod := range podsOf(pods, e.Claim) {
		node, err := orNil(r.API.Nodes().Get(ctx, pod.Spec.NodeName))
		if node != nil && !pvinfo.Allows(e.New, node) && metav1.GetControllerOf(pod) != nil {
			err = r.API.Pods(pod.Namespace).Remove(ctx, pod, nil)
		}
		if err != nil && !kube.IsStale(err) {
			return err
		}
	}
	return nil
}

// finishedInPlace reports whether a pod has done the work of one that was stopped, as a workflow's does.
func (r *run) finishedInPlace(pod *corev1.Pod) bool {
	owner := metav1.GetControllerOf(pod)
	return pod.Status.Phase == corev1.PodSucceeded && r.seen[string(pod.UID)] == nil && owner != nil &&
		slices.ContainsFunc(slices.Collect(maps.Values(r.seen)), func(stopped *corev1.Pod) bool {
			other := metav1.GetControllerOf(stopped)
			return other != nil && other.UID == owner.UID && stopped.CreationTimestamp.Before(&pod.CreationTimestamp)
		})
}

// awaitApp keeps the next step from stopping another replica before this one is back.
func (r *run) awaitApp(ctx context.Context, step *Step) error {
	if !r.wasReady && !step.Resumes {
		return nil
	}
	r.doing("waiting for a pod to be ready")
	err := await(ctx, driverPatience, func(ctx context.Context) error {
		pods, err := r.pods(ctx, func(pod *corev1.Pod) bool {
			return !schedule.Finished(pod) || r.finishedInPlace(pod)
		})
		switch {
		case err != nil:
			return err
		case len(pods) == 0 && !r.wasReady,
			slices.ContainsFunc(pods, func(pod *corev1.Pod) bool {
				return schedule.PodReady(pod) || schedule.Finished(pod)
			}):
			return nil
		case len(pods) == 0:
			return errors.New("no pod has taken the place of those that were stopped")
		}
		return fmt.Errorf("pod %s is not ready%s", pods[0].Name, r.lastWarning(ctx, pods[0]))
	})
	if err != nil {
		return fmt.Errorf("the claims are switched, but then: %w", err)
	}
	if r.wasReady {
		step.DowntimeSeconds = time.Since(r.stoppedAt).Round(100 * time.Millisecond).Seconds()
	}
	return nil
}
