// Package snapshot does for the cluster what the stock snapshot sidecars leave undone: it makes the driver's class, and
// lets a deleted VolumeSnapshot go while its disk is away.
package snapshot

import (
	"context"
	"slices"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// This keeps a VolumeSnapshot until its content has gone.
	boundFinalizer = "snapshot.storage.kubernetes.io/volumesnapshot-bound-protection"
	// This keeps a content until a csi-snapshotter has had its data erased.
	contentFinalizer = "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection"
	// csi-provisioner puts this on a VolumeSnapshot for a restore, and leaves it there if the claim is deleted first.
	sourceFinalizer = "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection"
	// A healthy node has erased a snapshot long before this.
	releaseDelay = 10 * time.Second
)

// Release lets a deleted VolumeSnapshot go when its node or disk is away, so that it holds up no namespace.
// The content stays, as the PV of a deleted claim does, and has the data erased if the disk comes back.
func Release(ctx context.Context, client *kube.Client) {
	client.WaitForSnapshotCRDs(ctx)
	client.SnapshotContents().Run(ctx, kube.Reconciler[*snapshotv1.VolumeSnapshotContent]{
		Job: "release snapshots",
		Reconcile: func(ctx context.Context, content *snapshotv1.VolumeSnapshotContent) error {
			return release(ctx, client, content)
		},
	})
}

func release(ctx context.Context, client *kube.Client, content *snapshotv1.VolumeSnapshotContent) error {
	if content.Spec.Driver != volume.DriverName || content.DeletionTimestamp == nil ||
		!metav1.HasAnnotation(content.ObjectMeta, kube.BeingDeletedAnnotation) {
		return nil
	}
	if time.Since(content.DeletionTimestamp.Time) < releaseDelay {
		return kube.ErrWaiting
	}
	if slices.Contains(content.Finalizers, contentFinalizer) && neverBegun(content) {
		return client.SnapshotContents().RemoveFinalizer(ctx, content, contentFinalizer)
	}
	bound := content.Spec.VolumeSnapshotRef
	snapshots := client.Snapshots(bound.Namespace)
	snapshot, err := snapshots.Get(ctx, bound.Name)
	if err != nil || snapshot.UID != bound.UID || !heldBy(snapshot, boundFinalizer) {
		return kube.IgnoreNotFound(err)
	}
	klog.InfoS("Letting a deleted snapshot go while its content waits for its disk", "snapshot", klog.KObj(snapshot),
		"content", content.Name)
	return snapshots.RemoveFinalizer(ctx, snapshot, boundFinalizer)
}

// heldBy reports whether a snapshot has been deleted, and waits for a finalizer.
func heldBy(snapshot *snapshotv1.VolumeSnapshot, finalizer string) bool {
	return snapshot.DeletionTimestamp != nil && slices.Contains(snapshot.Finalizers, finalizer)
}

// neverBegun is true of a content that no csi-snapshotter has seen, and so has no data to erase.
func neverBegun(content *snapshotv1.VolumeSnapshotContent) bool {
	return content.Labels[kube.ManagedByLabel] == "" && kube.SnapshotHandle(content) == ""
}

// Unprotect lets a deleted VolumeSnapshot go once no claim is being restored from it. csi-provisioner has a sweep
// for that, but runs it only if the CRDs were there when it started.
func Unprotect(ctx context.Context, client *kube.Client) {
	client.WaitForSnapshotCRDs(ctx)
	client.Snapshots(kube.AllNamespaces).Run(ctx, kube.Reconciler[*snapshotv1.VolumeSnapshot]{
		Job: "unprotect snapshots",
		Reconcile: func(ctx context.Context, snapshot *snapshotv1.VolumeSnapshot) error {
			return unprotect(ctx, client, snapshot)
		},
	})
}

func unprotect(ctx context.Context, client *kube.Client, snapshot *snapshotv1.VolumeSnapshot) error {
	if !heldBy(snapshot, sourceFinalizer) {
		return nil
	}
	// Once its content has gone, nothing can be restored from a snapshot, whatever its driver was.
	if name := kube.ContentName(snapshot); name != "" {
		content, err := client.SnapshotContents().Get(ctx, name)
		if !apierrors.IsNotFound(err) && (err != nil || content.Spec.Driver != volume.DriverName) {
			return err
		}
	}
	claims, err := client.Claims(snapshot.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	if slices.ContainsFunc(claims.Items, func(claim corev1.PersistentVolumeClaim) bool {
		source := claim.Spec.DataSource
		return claim.Status.Phase == corev1.ClaimPending && source != nil && source.Kind == "VolumeSnapshot" &&
			source.Name == snapshot.Name
	}) {
		return kube.ErrWaiting
	}
	klog.InfoS("Letting a deleted snapshot go, as no claim is being restored from it", "snapshot", klog.KObj(snapshot))
	err = client.Snapshots(snapshot.Namespace).RemoveFinalizer(ctx, snapshot, sourceFinalizer)
	if kube.IsStale(err) {
		return nil // the watch brings that change
	}
	return err
}
