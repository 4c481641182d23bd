package resize

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
)

// WakeKubelets annotates the pods of each claim that waits for its node to grow it, until ctx ends.
// A kubelet looks at a pod's volumes when the pod changes, and otherwise about once a minute.
func WakeKubelets(ctx context.Context, client *kube.Client) {
	client.Claims(kube.AllNamespaces).Run(ctx, kube.Reconciler[*corev1.PersistentVolumeClaim]{
		Job: "wake a kubelet to grow a volume",
		Reconcile: func(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
			return wakeKubelet(ctx, client, claim)
		},
	})
}

func wakeKubelet(ctx context.Context, client *kube.Client, claim *corev1.PersistentVolumeClaim) error {
	if !waitsForNode(claim) {
		return nil
	}
	pv, err := client.Volumes().Get(ctx, claim.Spec.VolumeName)
	if err != nil || pvinfo.ID(pv) == "" {
		return kube.IgnoreNotFound(err)
	}
	pods := client.Pods(claim.Namespace)
	placed, err := pods.List(ctx, metav1.ListOptions{
		FieldSelector: "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed",
	})
	if err != nil {
		return err
	}
	mark := claim.Name + "=" + pv.Spec.Capacity.Storage().String()
	for _, pod := range placed.Items {
		if slices.Contains(claims.Of(&pod), claim.Name) && pod.Annotations[v1alpha1.GrowingAnnotation] != mark {
			klog.InfoS("Waking a kubelet to grow a volume", "claim", klog.KObj(claim), "pod", pod.Name)
			// Through the status, since the right to patch a pod itself is the right to change its images.
			err = errors.Join(err,
				kube.IgnoreNotFound(pods.Annotate(ctx, pod.Name, v1alpha1.GrowingAnnotation, mark, "status")))
		}
	}
	return err
}

func waitsForNode(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Spec.VolumeName != "" &&
		slices.ContainsFunc(claim.Status.Conditions, func(c corev1.PersistentVolumeClaimCondition) bool {
			return c.Type == corev1.PersistentVolumeClaimFileSystemResizePending && c.Status == corev1.ConditionTrue
		})
}
