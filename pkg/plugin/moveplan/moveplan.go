// Package moveplan reads the cluster and the nodes for package placement, and checks each step before and after it.
package moveplan

import (
	"context"
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Make plans a request for the cluster as it is now.
func Make(ctx context.Context, c inventory.Cluster, r placement.Request) (*placement.Plan, error) {
	objects, err := read(ctx, c)
	if err != nil {
		return nil, err
	}
	return placement.Make(ctx, objects, nodes{c}, r)
}

// Recheck plans a Planned step again, for the cluster as it is now.
func Recheck(ctx context.Context, c inventory.Cluster, step *placement.Step) error {
	objects, err := read(ctx, c)
	if err != nil {
		return err
	}
	return step.Recheck(ctx, objects, nodes{c})
}

func read(ctx context.Context, c inventory.Cluster) (placement.Objects, error) {
	objects, err := placement.Read(ctx, c.API, c.Moves())
	if err == nil {
		_, err = c.Nodes.Drivers(ctx) // a user who may not reach the nodes hears that once
	}
	return objects, err
}

type nodes struct{ inventory.Cluster }

func (n nodes) Volumes(ctx context.Context, node string) (found nodeapi.Inventory, err error) {
	err = nodeexec.RunWithin(ctx, n.Nodes, n.Timeout, node, nil, &found, "volumes")
	return found, err
}

func (n nodes) Capacity(
	ctx context.Context, node string, kinds []nodeapi.VolumeKind,
) (offers []nodeapi.KindCapacity, err error) {
	err = nodeexec.RunWithin(ctx, n.Nodes, n.Timeout, node, kinds, &offers, "offers")
	return offers, err
}

// ReadOutcome learns from the PVs how a move ended that has been deleted.
func ReadOutcome(ctx context.Context, c inventory.Cluster, step *placement.Step) error {
	state := placement.Moved
	for _, v := range step.Volumes {
		pv, err := c.Kube.CoreV1().PersistentVolumes().Get(ctx, v.Name, metav1.GetOptions{})
		if err != nil {
			return fmt.Errorf("%s has been deleted, and its outcome is unknown: %w", step.Move, err)
		}
		if pvinfo.PinnedTo(pv) != volume.TopologyValue(step.To) {
			state = placement.Undone
		}
	}
	step.State, step.Waiting = state, ""
	if state == placement.Undone && len(step.Reasons) == 0 {
		step.Reasons = []string{"the claim's events say why"}
	}
	return nil
}

// Unready says what the first of the remaining steps must wait for, or gives "". A StatefulSet's Ready pod may be
// stopped only while the other replicas are Ready too, apart from those that have yet to move.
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
		case schedule.PodReady(pod):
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
