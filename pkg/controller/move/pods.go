package move

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
)

// A pod whose template names the old node comes back there each time that it is deleted, so a young one is left for a
// while.
const minPodAge = 5 * time.Second

// pods lists those on a node that use the claims and have not ended.
func (s *step) pods(ctx context.Context, node string) ([]*corev1.Pod, error) {
	return s.podsWith(ctx, "spec.nodeName="+node+",status.phase!=Succeeded,status.phase!=Failed")
}

func (s *step) podsWith(ctx context.Context, fields string) (found []*corev1.Pod, err error) {
	var namespaces []string
	for _, v := range s.status.Volumes {
		if v.ClaimUID != "" && !slices.Contains(namespaces, v.Claim.Namespace) {
			namespaces = append(namespaces, v.Claim.Namespace)
		}
	}
	for _, namespace := range namespaces {
		list, err := s.Pods(namespace).List(ctx, metav1.ListOptions{FieldSelector: fields})
		if err != nil {
			return nil, err
		}
		for i := range list.Items {
			if pod := &list.Items[i]; s.usedBy(pod) {
				found = append(found, pod)
			}
		}
	}
	return found, nil
}

func (s *step) usedBy(pod *corev1.Pod) bool {
	return slices.ContainsFunc(s.status.Volumes, func(v v1alpha1.MoveVolume) bool {
		return v.ClaimUID != "" && v.Claim.Namespace == pod.Namespace && slices.Contains(claims.Of(pod), v.Claim.Name)
	})
}

func hasController(pod *corev1.Pod) bool { return metav1.GetControllerOf(pod) != nil }

// podsToStop fails the move if it would end a pod for good.
func (s *step) podsToStop(ctx context.Context) ([]*corev1.Pod, error) {
	pods, err := s.pods(ctx, s.status.From)
	for _, pod := range pods {
		if pod.DeletionTimestamp == nil && !hasController(pod) && !s.forced() {
			return nil, undof("nothing would make pod %s again once it is stopped: delete it, "+
				"or use --force", klog.KObj(pod))
		}
	}
	return pods, err
}

// evict stalls the move if the eviction is refused.
func (s *step) evict(ctx context.Context, pod *corev1.Pod, dryRun bool) {
	err := s.Pods(pod.Namespace).Evict(ctx, pod, dryRun)
	if gone(err) {
		return
	}
	why := err.Error()
	if status := (*apierrors.StatusError)(nil); errors.As(err, &status) && status.ErrStatus.Details != nil {
		for _, cause := range status.ErrStatus.Details.Causes {
			why = cause.Message // names the PodDisruptionBudget
		}
	}
	s.stall(fmt.Sprintf("until pod %s may be evicted: %s", klog.KObj(pod), why))
}

// gone also holds when another pod has taken the name.
func gone(err error) bool {
	return err == nil || kube.IsStale(err)
}

// stopPods leaves alone a pod that came after the fence, since that cannot have a mount.
func (s *step) stopPods(ctx context.Context) error {
	pods, err := s.pods(ctx, s.status.From)
	if err != nil {
		return err
	}
	pods = slices.DeleteFunc(pods, func(pod *corev1.Pod) bool { return !slices.Contains(s.status.Pods, pod.UID) })
	for _, pod := range pods {
		if pod.DeletionTimestamp != nil {
			continue
		}
		now := metav1.NowMicro()
		s.evict(ctx, pod, false)
		if !s.stalled && hasController(pod) && s.status.Evicted.IsZero() {
			s.status.Evicted = now
		}
	}
	s.status.PodsStopped = s.status.PodsStopped || len(pods) == 0
	holder := ""
	for _, v := range s.status.Volumes {
		holder = cmp.Or(holder, s.source(v).Holder)
	}
	switch {
	case s.every(func(v v1alpha1.MoveVolume) bool {
		return s.arrived(v) || s.source(v).Stage == v1alpha1.StageLastPass
	}):
		s.await("for the last changes to be sent")
	case len(pods) > 0:
		s.await(fmt.Sprintf("for pod %s to stop", klog.KObj(pods[0])))
		s.hurry()
	case holder != "":
		s.stall(waitingFor(s.status.From, holder))
	default:
		s.stall(fmt.Sprintf("for node %s to unmount the volume", s.status.From))
	}
	return nil
}

// freePods deletes the pods that are left on the old node, and reports whether one runs on the new one.
// None of them has a mount, or their node is off or has stopped them, so a dead kubelet need not confirm that.
func (s *step) freePods(ctx context.Context) (running bool, err error) {
	var age time.Duration
	if s.podsFreed {
		age = minPodAge
	}
	if err := s.removePods(ctx, s.status.From, age); err != nil {
		return false, err
	}
	if !s.podsFreed {
		if err := s.removeEndedPods(ctx); err != nil {
			return false, err
		}
	}
	s.podsFreed = true
	arrived, err := s.pods(ctx, s.move.Spec.To)
	return slices.ContainsFunc(arrived, started), err
}

// removeEndedPods hastens the deletion of a pod that a drain has evicted. A StatefulSet makes no successor until then.
func (s *step) removeEndedPods(ctx context.Context) error {
	ended, err := s.podsWith(ctx, "spec.nodeName="+s.status.From+",status.phase!=Pending,status.phase!=Running")
	for _, pod := range ended {
		if schedule.Finished(pod) && pod.DeletionTimestamp != nil {
			if err := s.Pods(pod.Namespace).Remove(ctx, pod, new(int64)); !gone(err) {
				return err
			}
		}
	}
	return err
}

// removePods deletes the claims' pods on a node that are at least so old, without waiting for its kubelet.
func (s *step) removePods(ctx context.Context, node string, age time.Duration) error {
	left, err := s.pods(ctx, node)
	if err != nil {
		return err
	}
	for _, pod := range left {
		if !hasController(pod) && !s.forced() || age > 0 && time.Since(pod.CreationTimestamp.Time) < age {
			continue
		}
		if err := s.Pods(pod.Namespace).Remove(ctx, pod, new(int64)); !gone(err) {
			return err
		}
	}
	return nil
}

// restartPods deletes the pods that the fence has kept from starting. Their kubelet would wait up to two minutes to try
// again.
func (s *step) restartPods(ctx context.Context) error {
	pods, err := s.pods(ctx, s.status.From)
	if err != nil {
		return err
	}
	for _, pod := range pods {
		early := slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
			// it is rounded down
			return c.Type == corev1.PodScheduled && c.LastTransitionTime.Add(time.Second).Before(s.status.Since.Time)
		})
		if early && !started(pod) && hasController(pod) && pod.DeletionTimestamp == nil {
			if err := s.Pods(pod.Namespace).Remove(ctx, pod, nil); !gone(err) {
				return err
			}
		}
	}
	return nil
}

func started(pod *corev1.Pod) bool {
	return pod.Status.Phase != corev1.PodPending ||
		slices.ContainsFunc(pod.Status.InitContainerStatuses, func(c corev1.ContainerStatus) bool {
			return c.State.Waiting == nil || c.RestartCount > 0
		})
}
