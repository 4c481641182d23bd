package events

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// By this age of an Immediate claim, the other nodes have had their turn.
const otherNodesDelay = 20 * time.Second

// Disks is the part of the engine that knows of unfit disks.
type Disks interface {
	Disks() []engine.Disk
	UnfitFor(class volume.Class, className string) error
}

// WarnWaitingClaims tells the claims that wait for a volume why this node gives them none, until ctx ends.
// No CSI call can: an unfit node publishes no room, since any would draw pods away from nodes that are fit.
func (w *Warner) WarnWaitingClaims(ctx context.Context, disks Disks) {
	until := func(ctx context.Context, unfit bool) error {
		return wait.PollUntilContextCancel(ctx, pollInterval, true, func(context.Context) (bool, error) {
			return slices.ContainsFunc(disks.Disks(), func(d engine.Disk) bool { return d.Unfit != nil }) == unfit, nil
		})
	}
	// A fit node does not pay for a watch on every claim.
	for until(ctx, true) == nil && ctx.Err() == nil {
		watching, stop := context.WithCancel(ctx)
		go func() {
			defer stop()
			_ = until(watching, false)
		}()
		w.client.Claims(kube.AllNamespaces).Run(watching, kube.Reconciler[*corev1.PersistentVolumeClaim]{
			Job: "tell a claim of an unfit disk",
			Reconcile: func(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
				return w.warnIfWaiting(ctx, disks, claim)
			},
		})
	}
}

func (w *Warner) warnIfWaiting(ctx context.Context, disks Disks, claim *corev1.PersistentVolumeClaim) error {
	// A claim that has its node gets that node's answer from the provisioner.
	if !claims.Pending(claim) || claim.Annotations[pvinfo.SelectedNode] != "" || claims.ClassName(claim) == "" {
		return nil
	}
	class, err := w.client.Classes().Get(ctx, claims.ClassName(claim))
	if apierrors.IsNotFound(err) {
		return kube.ErrWaiting
	}
	if err != nil || class.Provisioner != volume.DriverName {
		return err
	}
	parsed, _ := volume.ParseClass(class.Parameters) // the provisioner reports a bad one
	unfit, ok := errors.AsType[*engine.UnfitError](disks.UnfitFor(parsed, class.Name))
	if !ok {
		return kube.ErrWaiting
	}
	if stuck, err := w.stuck(ctx, claim, class); err != nil || !stuck {
		return cmp.Or(err, kube.ErrWaiting)
	}
	// Nodes with one cause give it one name, so the claim gets one event. It is raised again once it has expired.
	about := kube.ClaimRef(claim.Namespace, claim.Name, claim.UID)
	warning := kube.NewWarning(about, diskUnfit, unfit.Error(), claim.UID, unfit.Disk, unfit.Cause)
	return cmp.Or(w.client.Raise(ctx, warning), kube.ErrWaiting)
}

// stuck reports whether a claim finds no node, and could have had this one.
func (w *Warner) stuck(
	ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass,
) (bool, error) {
	if ptr.Deref(class.VolumeBindingMode, "") != storagev1.VolumeBindingWaitForFirstConsumer {
		return time.Since(claim.CreationTimestamp.Time) > otherNodesDelay, nil
	}
	pods, err := w.client.Pods(claim.Namespace).List(ctx,
		metav1.ListOptions{FieldSelector: "spec.nodeName=", ResourceVersion: "0"})
	if err != nil {
		return false, err
	}
	waiting := slices.DeleteFunc(pods.Items, func(pod corev1.Pod) bool {
		return !unschedulable(&pod) || !slices.Contains(claims.Of(&pod), claim.Name)
	})
	if len(waiting) == 0 {
		return false, nil
	}
	node, err := w.client.Nodes().Get(ctx, w.node)
	if err != nil {
		return false, err
	}
	return slices.ContainsFunc(waiting, func(pod corev1.Pod) bool {
		return schedule.NodeObstacle(&pod, node) == ""
	}), nil
}

func unschedulable(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(condition corev1.PodCondition) bool {
		return condition.Type == corev1.PodScheduled && condition.Reason == corev1.PodReasonUnschedulable
	})
}
