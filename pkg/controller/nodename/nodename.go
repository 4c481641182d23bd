// Package nodename gets volumes for pods that name their node. Such a pod skips the scheduler, which would
// otherwise select the node of its claims.
package nodename

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	selectedNodeAnnotation = "volume.kubernetes.io/selected-node"
	// selectedForAnnotation, on a claim, is the UID of the pod whose node was selected.
	selectedForAnnotation = volume.DriverName + "/selected-for"
	boundAnnotation       = volume.DriverName + "/claims-bound"
)

// SelectNodes serves such pods until ctx ends. A node with no room drops the selection, so a pod is
// looked at again, with back-off, until all its claims are bound.
func SelectNodes(ctx context.Context, client *kube.Client) {
	client.Pods(kube.AllNamespaces).Run(ctx, kube.Reconciler[*corev1.Pod]{
		Job:       "select a pod's node for its claims",
		Fields:    "status.phase=Pending,spec.nodeName!=",
		Reconcile: func(ctx context.Context, pod *corev1.Pod) error { return serve(ctx, client, pod) },
	})
}

func serve(ctx context.Context, client *kube.Client, pod *corev1.Pod) (unbound error) {
	if pod.DeletionTimestamp != nil || pod.Annotations[boundAnnotation] != "" {
		return nil
	}
	waited := false
	for _, v := range pod.Spec.Volumes {
		claim, err := claimOf(ctx, client, pod, v)
		if claim != nil {
			waited = waited || claim.Annotations[selectedForAnnotation] == string(pod.UID)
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
	if err := client.Pods(pod.Namespace).Annotate(ctx, pod.Name, boundAnnotation,
		"true", "status"); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}

// claimOf gives nil for a volume that is no claim of the pod's.
func claimOf(
	ctx context.Context, client *kube.Client, pod *corev1.Pod, v corev1.Volume,
) (*corev1.PersistentVolumeClaim, error) {
	name := pod.Name + "-" + v.Name
	if v.PersistentVolumeClaim != nil {
		name = v.PersistentVolumeClaim.ClaimName
	} else if v.Ephemeral == nil {
		return nil, nil
	}
	claim, err := client.Claims(pod.Namespace).Get(ctx, name)
	if err != nil {
		return nil, waitIfRacing(err)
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
	name := className(claim)
	if claim.Spec.VolumeName != "" || name == nil {
		return kube.ErrWaiting // to bind, or to be given the default class
	}
	if *name == "" || claim.Spec.Selector != nil {
		return nil // it asks for a PV that exists
	}
	class, err := client.Classes().Get(ctx, *name)
	if err != nil {
		return waitIfRacing(err)
	}
	if class.Provisioner != volume.DriverName {
		return kube.ErrWaiting // `adopt --classes` may yet make it ours
	}
	if claim.Annotations[selectedNodeAnnotation] == "" {
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, selectedNodeAnnotation, pod.Spec.NodeName)
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, selectedForAnnotation, string(pod.UID))
		if err := client.Claims(claim.Namespace).Update(ctx, claim); err != nil {
			return waitIfRacing(err)
		}
		klog.InfoS("Selected a pod's node for its claim", "pod", klog.KObj(pod), "claim", claim.Name,
			"node", pod.Spec.NodeName)
	}
	return kube.ErrWaiting
}

func className(claim *corev1.PersistentVolumeClaim) *string {
	if name, set := claim.Annotations[corev1.BetaStorageClassAnnotation]; set {
		return &name
	}
	return claim.Spec.StorageClassName
}

func waitIfRacing(err error) error {
	if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		return kube.ErrWaiting
	}
	return err
}
