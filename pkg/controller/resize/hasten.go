package resize

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const growingAnnotation = volume.DriverName + "/growing"

// Hasten annotates the pods of each claim that waits for its node to grow it, until ctx ends.
// A kubelet looks at a pod's volumes when the pod changes, and otherwise about once a minute.
func Hasten(ctx context.Context, client *kube.Client) {
	client.Claims(kube.AllNamespaces).Run(ctx, kube.Reconciler[*corev1.PersistentVolumeClaim]{
		Job: "hasten growth",
		Reconcile: func(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
			return hasten(ctx, client, claim)
		},
	})
}

func hasten(ctx context.Context, client *kube.Client, claim *corev1.PersistentVolumeClaim) error {
	if !waitsForNode(claim) {
		return nil
	}
	pv, err := client.Volumes().Get(ctx, claim.Spec.VolumeName)
	if err != nil || pvinfo.ID(pv) == "" {
		return unlessGone(err)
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
		if uses(&pod, claim.Name) && pod.Annotations[growingAnnotation] != mark {
			klog.InfoS("Waking a kubelet to grow a volume", "claim", klog.KObj(claim), "pod", pod.Name)
			// Through the status, since the right to patch a pod itself is the right to change its images.
			err = errors.Join(err, unlessGone(pods.Annotate(ctx, pod.Name, growingAnnotation, mark, "status")))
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

func uses(pod *corev1.Pod, claim string) bool {
	return slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
		if v.Ephemeral != nil {
			return pod.Name+"-"+v.Name == claim
		}
		return v.PersistentVolumeClaim != nil && v.PersistentVolumeClaim.ClaimName == claim
	})
}

func unlessGone(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
