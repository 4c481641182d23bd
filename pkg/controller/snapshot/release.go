// Package snapshot does for the cluster what the stock snapshot sidecars leave undone: it makes the driver's class, and
// lets a deleted VolumeSnapshot go while its disk is away.
package snapshot

import (
	"context"
	"slices"
	"time"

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
	// A node that is well has erased a snapshot long before this.
	releaseAfter = 10 * time.Second
)

// Release lets a deleted VolumeSnapshot go when its node or disk is away, so that it holds up no namespace.
// The content stays, as the PV of a deleted claim does, and has the data erased if the disk comes back.
func Release(ctx context.Context, client *kube.Client) {
	client.WaitForSnapshotCRDs(ctx)
	client.SnapshotContents().Run(ctx, kube.Reconciler[*kube.VolumeSnapshotContent]{
		Job: "release snapshots",
		Reconcile: func(ctx context.Context, content *kube.VolumeSnapshotContent) error {
			return release(ctx, client, content)
		},
	})
}

func release(ctx context.Context, client *kube.Client, content *kube.VolumeSnapshotContent) error {
	if content.Spec.Driver != volume.DriverName || content.DeletionTimestamp == nil ||
		!metav1.HasAnnotation(content.ObjectMeta, kube.BeingDeletedAnnotation) {
		return nil
	}
	if time.Since(content.DeletionTimestamp.Time) < releaseAfter {
		return kube.ErrWaiting
	}
	if at := slices.Index(content.Finalizers, contentFinalizer); at >= 0 && neverBegun(content) {
		return client.SnapshotContents().SetFinalizers(ctx, content,
			slices.Delete(slices.Clone(content.Finalizers), at, at+1))
	}
	bound := content.Spec.Snapshot
	snapshots := client.Snapshots(bound.Namespace)
	snapshot, err := snapshots.Get(ctx, bound.Name)
	if apierrors.IsNotFound(err) {
		return nil
	}
	at := slices.Index(snapshot.Finalizers, boundFinalizer)
	if err != nil || snapshot.UID != bound.UID || snapshot.DeletionTimestamp == nil || at < 0 {
		return err
	}
	klog.InfoS("Letting a deleted snapshot go while its content waits for its disk", "snapshot", klog.KObj(snapshot),
		"content", content.Name)
	return snapshots.SetFinalizers(ctx, snapshot, slices.Delete(snapshot.Finalizers, at, at+1))
}

// neverBegun is true of a content that no csi-snapshotter has seen, and so has no data to erase.
func neverBegun(content *kube.VolumeSnapshotContent) bool {
	return content.Labels[kube.ManagedByLabel] == "" && content.Status.SnapshotHandle == "" &&
		content.Spec.Source.SnapshotHandle == ""
}
