package moveplan

import (
	"context"
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Unready says what the first of the steps that are left must wait for, or gives "". It stops a StatefulSet's Ready
// pod only while the other replicas are Ready too, apart from those that have yet to move.
func Unready(ctx context.Context, c inventory.Cluster, left []*placement.Step) (string, error) {
	var namespaces []string
	for _, v := range left[0].Volumes {
		if v.Claim.Namespace != "" && !slices.Contains(namespaces, v.Claim.Namespace) {
			namespaces = append(namespaces, v.Claim.Namespace)
		}
	}
	for _, namespace := range namespaces {
		sets, err := c.Kube.AppsV1().StatefulSets(namespace).List(ctx, metav1.ListOptions{})
		if err != nil {
			return "", err
		}
		pods, err := c.Kube.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{})
		if err != nil {
			return "", err
		}
		for i := range sets.Items {
			if what := unreadyReplica(&sets.Items[i], pods.Items, left); what != "" {
				return what, nil
			}
		}
	}
	return "", nil
}

func unreadyReplica(set *appsv1.StatefulSet, pods []corev1.Pod, left []*placement.Step) (what string) {
	stops, count := false, int32(0)
	for i := range pods {
		pod := &pods[i]
		if !metav1.IsControlledBy(pod, set) {
			continue
		}
		count++
		turn := slices.IndexFunc(left, func(step *placement.Step) bool {
			return step.State == placement.Planned && uses(step, pod)
		})
		switch {
		case ready(pod):
			stops = stops || turn == 0
		case turn < 0:
			what = fmt.Sprintf("pod %s/%s to be Ready", pod.Namespace, pod.Name)
		}
	}
	switch {
	case !stops:
		return ""
	case what == "" && count < ptr.Deref(set.Spec.Replicas, 1):
		return fmt.Sprintf("StatefulSet %s/%s to have all its pods", set.Namespace, set.Name)
	}
	return what
}

func uses(step *placement.Step, pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
		return v.PersistentVolumeClaim != nil && slices.ContainsFunc(step.Volumes, func(moving placement.Volume) bool {
			return moving.Claim == volume.Claim{Namespace: pod.Namespace, Name: v.PersistentVolumeClaim.ClaimName}
		})
	})
}

func ready(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}
