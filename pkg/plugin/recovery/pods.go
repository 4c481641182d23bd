package recovery

import (
	"context"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/storage/ephemeral"

	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const parallelWrites = 16

// Pod is one that is deleted.
type Pod struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// Recreated is false for one that no controller makes again.
	Recreated bool `json:"recreated"`

	object *corev1.Pod
}

func (p Pod) String() string { return p.Namespace + "/" + p.Name }

func addPod(pods []Pod, pod *corev1.Pod) []Pod {
	if slices.ContainsFunc(pods, func(p Pod) bool { return p.object == pod }) {
		return pods
	}
	return append(pods, Pod{
		Namespace: pod.Namespace, Name: pod.Name, Recreated: metav1.GetControllerOf(pod) != nil, object: pod,
	})
}

func claimsOf(pod *corev1.Pod) (claims []volume.Claim) {
	for i, v := range pod.Spec.Volumes {
		if v.PersistentVolumeClaim != nil {
			claims = append(claims, volume.Claim{Namespace: pod.Namespace, Name: v.PersistentVolumeClaim.ClaimName})
		} else if v.Ephemeral != nil {
			claims = append(claims, volume.Claim{
				Namespace: pod.Namespace, Name: ephemeral.VolumeClaimName(pod, &pod.Spec.Volumes[i]),
			})
		}
	}
	return claims
}

// deletePod does not wait for a kubelet that is away, which would never answer.
func (w *world) deletePod(ctx context.Context, pod Pod) error {
	options := sameObject(pod.object)
	if !schedule.Ready(w.node(pod.object.Spec.NodeName)) {
		options.GracePeriodSeconds = new(int64(0))
	}
	if err := unlessGone(w.cluster.Kube.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, options)); err != nil {
		return fmt.Errorf("delete pod %s: %w", pod, err)
	}
	return nil
}

func sameObject(object metav1.Object) metav1.DeleteOptions {
	return metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(object.GetUID()))}
}

// unlessGone is for a deletion under sameObject, whose conflict means that another object has the name now.
func unlessGone(err error) error {
	if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		return nil
	}
	return err
}

// each does its work for all items even if it fails for some, and gives the first failure.
func each[T any](ctx context.Context, items []T, work func(context.Context, T) error) error {
	var all errgroup.Group
	all.SetLimit(parallelWrites)
	for _, item := range items {
		all.Go(func() error { return work(ctx, item) })
	}
	return all.Wait()
}
