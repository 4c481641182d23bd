package kube

import (
	"cmp"
	"context"
	"sync"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// SnapshotContents are the cluster's VolumeSnapshotContents. Without their CRD every call fails with NotFound.
func (c *Client) SnapshotContents() Resource[*snapshotv1.VolumeSnapshotContent, *snapshotv1.VolumeSnapshotContentList] {
	return resource[snapshotv1.VolumeSnapshotContent, snapshotv1.VolumeSnapshotContentList](c.snapshot,
		"volumesnapshotcontents", "")
}

// Snapshots are a namespace's VolumeSnapshots.
func (c *Client) Snapshots(namespace string) Resource[*snapshotv1.VolumeSnapshot, *snapshotv1.VolumeSnapshotList] {
	return resource[snapshotv1.VolumeSnapshot, snapshotv1.VolumeSnapshotList](c.snapshot, "volumesnapshots", namespace)
}

// SnapshotClasses are the cluster's VolumeSnapshotClasses.
func (c *Client) SnapshotClasses() Resource[*snapshotv1.VolumeSnapshotClass, *snapshotv1.VolumeSnapshotClassList] {
	return resource[snapshotv1.VolumeSnapshotClass, snapshotv1.VolumeSnapshotClassList](c.snapshot,
		"volumesnapshotclasses", "")
}

// ContentName names the content that a snapshot is bound to, or is empty.
func ContentName(snapshot *snapshotv1.VolumeSnapshot) string {
	if snapshot.Status == nil {
		return ""
	}
	return ptr.Deref(snapshot.Status.BoundVolumeSnapshotContentName, "")
}

// StatusHandle is the snapshot that a csi-snapshotter has reported for a content, or empty.
func StatusHandle(content *snapshotv1.VolumeSnapshotContent) volume.ID {
	if content.Status == nil {
		return ""
	}
	return volume.ID(ptr.Deref(content.Status.SnapshotHandle, ""))
}

// SnapshotHandle is the snapshot that a content has or, if it was pre-provisioned, asks for. It may be empty.
func SnapshotHandle(content *snapshotv1.VolumeSnapshotContent) volume.ID {
	return cmp.Or(StatusHandle(content), volume.ID(ptr.Deref(content.Spec.Source.SnapshotHandle, "")))
}

// WaitForSnapshotCRDs returns once the cluster has them, or ctx has ended.
func (c *Client) WaitForSnapshotCRDs(ctx context.Context) {
	complain := sync.OnceFunc(func() {
		klog.ErrorS(nil, "Snapshots are on, but the cluster lacks their CRDs: "+
			"install those and a snapshot-controller. All else works meanwhile")
	})
	_ = wait.PollUntilContextCancel(ctx, 10*time.Second, true, func(ctx context.Context) (bool, error) {
		ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
		defer cancel()
		_, err := c.SnapshotContents().List(ctx, metav1.ListOptions{Limit: 1})
		if apierrors.IsNotFound(err) {
			complain()
			return false, nil
		}
		return true, nil // the watch reports any other error, and waits it out
	})
}

// Kubernetes' own keys on a VolumeSnapshotContent.
const (
	// ManagedByLabel must equal the NODE_NAME of a csi-snapshotter for that to see the content.
	ManagedByLabel = "snapshot.storage.kubernetes.io/managed-by"
	// BeingDeletedAnnotation is set by the snapshot-controller once no claim is being restored from the content.
	BeingDeletedAnnotation = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted"
)
