// Package nodename gets volumes for pods that name their node. Such a pod skips the scheduler, which would
// otherwise select the node of its claims.
package nodename

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/storage/ephemeral"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// SelectNodes serves such pods until ctx ends. A node with no room drops the selection, so a pod is
// looked at again, with back-off, until all its claims are bound.
func SelectNodes(ctx context.Context, client *kube.Client) {
	client.Pods(kube.AllNamespaces).Run(ctx, kube.Reconciler[*corev1.Pod]{
		Job:       "select a pod's node for its claims",
		Fields:    "status.phase=Pending,spec.nodeName!=",
		Reconcile: func(ctx context.Context, pod *corev1.Pod) error { return reconcile(ctx, client, pod) },
	})
}

func reconcile(ctx context.Context, client *kube.Client, pod *corev1.Pod) (unbound error) {
	if pod.DeletionTimestamp != nil || pod.Annotations[v1alpha1.ClaimsBoundAnnotation] != "" {
		return nil
	}
	waited := false
	for _, v := range pod.Spec.Volumes {
		claim, err := claimOf(ctx, client, pod, v)
		if claim != nil {
			waited = waited || claim.Annotations[v1alpha1.SelectedForAnnotation] == string(pod.UID)
			err = selectNode(ctx, client, pod, claim)
		}
		if unbound == nil || err != nil && errors.Is(unbound, kube.ErrWaiting) {
			unbound = err // a real error outranks waiting, so that it is logged
		}
	}
	if unbound != nil || !waited {
		return unbound
	}
	// The kubelet would look again only after its own back-off of over 10 s.
	pods := client.Pods(pod.Namespace)
	return kube.IgnoreNotFound(pods.Annotate(ctx, pod.Name, v1alpha1.ClaimsBoundAnnotation, "true", "status"))
}

// claimOf gives nil for a volume that is no claim of the pod's.
func claimOf(
	ctx context.Context, client *kube.Client, pod *corev1.Pod, v corev1.Volume,
) (*corev1.PersistentVolumeClaim, error) {
	var name string
	switch {
	case v.PersistentVolumeClaim != nil:
		name = v.PersistentVolumeClaim.ClaimName
	case v.Ephemeral != nil:
		name = ephemeral.VolumeClaimName(pod, &v)
	default:
		return nil, nil
	}
	claim, err := client.Claims(pod.Namespace).Get(ctx, name)
	if err != nil {
		return nil, kube.WaitIfStale(err)
	}
	if claim.DeletionTimestamp != nil || v.Ephemeral != nil && !metav1.IsControlledBy(claim, pod) {
		return nil, kube.ErrWaiting // for the claim that will take this one's place
	}
	return claim, nil
}

// selectNode gives nil once there is nothing to wait for.
func selectNode(ctx context.Context, client *kube.Client, pod *corev1.Pod, claim *corev1.PersistentVolumeClaim) error {
	if claim.Status.Phase == corev1.ClaimBound {
		return nil
	}
	name := claims.Class(claim)
	if claim.Spec.VolumeName != "" || name == nil {
		return kube.ErrWaiting // to bind, or to be given the default class
	}
	if *name == "" || claim.Spec.Selector != nil {
		return nil // it asks for a PV that exists
	}
	class, err := client.Classes().Get(ctx, *name)
	if err != nil {
		return kube.WaitIfStale(err)
	}
	if class.Provisioner != volume.DriverName {
		return kube.ErrWaiting // `adopt --classes` may yet make it ours
	}
	if claim.Annotations[pvinfo.SelectedNode] == "" {
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, pvinfo.SelectedNode, pod.Spec.NodeName)
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, v1alpha1.SelectedForAnnotation, string(pod.UID))
		if err := client.Claims(claim.Namespace).Update(ctx, claim); err != nil {
			return kube.WaitIfStale(err)
		}
		klog.InfoS("Selected a pod's node for its claim", "pod", klog.KObj(pod), "claim", claim.Name,
			"node", pod.Spec.NodeName)
	}
	return kube.ErrWaiting
}
