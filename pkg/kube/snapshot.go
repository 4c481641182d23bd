package kube

import (
	"context"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
)

var snapshotVersion = schema.GroupVersion{Group: "snapshot.storage.k8s.io", Version: "v1"}

// VolumeSnapshotContent has only the fields that the driver reads, so it may be patched and never updated.
type VolumeSnapshotContent struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`

	Spec struct {
		Driver   string                 `json:"driver"`
		Snapshot corev1.ObjectReference `json:"volumeSnapshotRef"`
		Source   struct {
			VolumeHandle   string `json:"volumeHandle"`
			SnapshotHandle string `json:"snapshotHandle"`
		} `json:"source"`
		Class          string `json:"volumeSnapshotClassName"`
		DeletionPolicy string `json:"deletionPolicy"`
	} `json:"spec"`
	Status struct {
		SnapshotHandle string `json:"snapshotHandle"`
		Error          struct {
			Message string `json:"message"`
		} `json:"error"`
	} `json:"status"`
}

// VolumeSnapshotContentList is a list of them.
type VolumeSnapshotContentList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`

	Items []VolumeSnapshotContent `json:"items"`
}

// DeepCopyObject makes it a runtime.Object.
func (c *VolumeSnapshotContent) DeepCopyObject() runtime.Object {
	copied := *c
	c.DeepCopyInto(&copied.ObjectMeta)
	return &copied
}

// DeepCopyObject makes it a runtime.Object.
func (l *VolumeSnapshotContentList) DeepCopyObject() runtime.Object {
	copied := &VolumeSnapshotContentList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy(), Items: slices.Clone(l.Items)}
	for i := range l.Items {
		l.Items[i].DeepCopyInto(&copied.Items[i].ObjectMeta)
	}
	return copied
}

// SnapshotContents are the cluster's VolumeSnapshotContents. Without their CRD every call fails with NotFound.
func (c *Client) SnapshotContents() Resource[*VolumeSnapshotContent, *VolumeSnapshotContentList] {
	return resource[VolumeSnapshotContent, VolumeSnapshotContentList](c.snapshot, "volumesnapshotcontents", "")
}

// VolumeSnapshot has only the fields that the driver reads, so it may be patched and never updated.
type VolumeSnapshot struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`

	Status struct {
		Content string `json:"boundVolumeSnapshotContentName"`
	} `json:"status"`
}

// DeepCopyObject makes it a runtime.Object.
func (s *VolumeSnapshot) DeepCopyObject() runtime.Object {
	return &VolumeSnapshot{TypeMeta: s.TypeMeta, ObjectMeta: *s.DeepCopy(), Status: s.Status}
}

// VolumeSnapshotList is a list of them.
type VolumeSnapshotList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`

	Items []VolumeSnapshot `json:"items"`
}

// DeepCopyObject makes it a runtime.Object.
func (l *VolumeSnapshotList) DeepCopyObject() runtime.Object {
	copied := &VolumeSnapshotList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy(), Items: slices.Clone(l.Items)}
	for i := range l.Items {
		l.Items[i].DeepCopyInto(&copied.Items[i].ObjectMeta)
	}
	return copied
}

// Snapshots are a namespace's VolumeSnapshots.
func (c *Client) Snapshots(namespace string) Resource[*VolumeSnapshot, *VolumeSnapshotList] {
	return resource[VolumeSnapshot, VolumeSnapshotList](c.snapshot, "volumesnapshots", namespace)
}

// VolumeSnapshotClass has no parameters here, so it may be created and never updated.
type VolumeSnapshotClass struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`

	Driver         string `json:"driver"`
	DeletionPolicy string `json:"deletionPolicy"`
}

// VolumeSnapshotClassList is a list of them.
type VolumeSnapshotClassList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`

	Items []VolumeSnapshotClass `json:"items"`
}

// DeepCopyObject makes it a runtime.Object.
func (c *VolumeSnapshotClass) DeepCopyObject() runtime.Object {
	copied := *c
	c.DeepCopyInto(&copied.ObjectMeta)
	return &copied
}

// DeepCopyObject makes it a runtime.Object.
func (l *VolumeSnapshotClassList) DeepCopyObject() runtime.Object {
	copied := &VolumeSnapshotClassList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy(), Items: slices.Clone(l.Items)}
	for i := range l.Items {
		l.Items[i].DeepCopyInto(&copied.Items[i].ObjectMeta)
	}
	return copied
}

// SnapshotClasses are the cluster's VolumeSnapshotClasses.
func (c *Client) SnapshotClasses() Resource[*VolumeSnapshotClass, *VolumeSnapshotClassList] {
	return resource[VolumeSnapshotClass, VolumeSnapshotClassList](c.snapshot, "volumesnapshotclasses", "")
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
