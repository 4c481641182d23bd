package snapshot

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// csi-provisioner puts this on a VolumeSnapshot for a restore, and leaves it there if the claim is deleted first.
const sourceFinalizer = "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection"

// Unprotect lets a deleted VolumeSnapshot go once no claim is being restored from it. csi-provisioner has a sweep
// for that, but runs it only if the CRDs were there when it started.
func Unprotect(ctx context.Context, client *kube.Client) {
	client.WaitForSnapshotCRDs(ctx)
	client.Snapshots(kube.AllNamespaces).Run(ctx, kube.Reconciler[*kube.VolumeSnapshot]{
		Job: "unprotect snapshots",
		Reconcile: func(ctx context.Context, snapshot *kube.VolumeSnapshot) error {
			return unprotect(ctx, client, snapshot)
		},
	})
}

func unprotect(ctx context.Context, client *kube.Client, snapshot *kube.VolumeSnapshot) error {
	at := slices.Index(snapshot.Finalizers, sourceFinalizer)
	if snapshot.DeletionTimestamp == nil || at < 0 {
		return nil
	}
	// Once its content has gone, nothing can be restored from a snapshot, whatever its driver was.
	if name := snapshot.Status.Content; name != "" {
		content, err := client.SnapshotContents().Get(ctx, name)
		if !apierrors.IsNotFound(err) && (err != nil || content.Spec.Driver != volume.DriverName) {
			return err
		}
	}
	claims, err := client.Claims(snapshot.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	if slices.ContainsFunc(claims.Items, func(c corev1.PersistentVolumeClaim) bool {
		return restores(&c, snapshot.Name)
	}) {
		return kube.ErrWaiting
	}
	klog.InfoS("Letting a deleted snapshot go, as no claim is being restored from it", "snapshot", klog.KObj(snapshot))
	rest := slices.Delete(slices.Clone(snapshot.Finalizers), at, at+1)
	err = client.Snapshots(snapshot.Namespace).SetFinalizers(ctx, snapshot, rest)
	if apierrors.IsConflict(err) || apierrors.IsNotFound(err) {
		return nil // the watch brings that change
	}
	return err
}

func restores(claim *corev1.PersistentVolumeClaim, snapshot string) bool {
	source := claim.Spec.DataSource
	return claim.Status.Phase == corev1.ClaimPending && source != nil && source.Kind == "VolumeSnapshot" &&
		source.Name == snapshot
}
