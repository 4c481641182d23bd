package inventory

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const contentsResource, snapshotsResource = "volumesnapshotcontents", "volumesnapshots"

// ContentID is a content's snapshot or, until that is taken, its volume.
func ContentID(c *snapshotv1.VolumeSnapshotContent) volume.ID {
	return cmp.Or(kube.SnapshotHandle(c), volume.ID(ptr.Deref(c.Spec.Source.VolumeHandle, "")))
}

func snapshotAPI(request *rest.Request, resource string) *rest.Request {
	return request.AbsPath("/apis/snapshot.storage.k8s.io/v1").Resource(resource).
		SetHeader("Accept", "application/json")
}

// Contents lists the driver's VolumeSnapshotContents. A cluster without their CRD has none.
func (c Cluster) Contents(ctx context.Context) ([]snapshotv1.VolumeSnapshotContent, error) {
	list, err := c.API.SnapshotContents().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, kube.IgnoreNotFound(err)
	}
	return slices.DeleteFunc(list.Items, func(content snapshotv1.VolumeSnapshotContent) bool {
		return content.Spec.Driver != volume.DriverName
	}), nil
}

// AbandonContent deletes a content and its VolumeSnapshot, without its node and without having its data erased.
func (c Cluster) AbandonContent(ctx context.Context, content *snapshotv1.VolumeSnapshotContent) error {
	client, ref := c.Kube.CoreV1().RESTClient(), content.Spec.VolumeSnapshotRef
	patch := func(text string) error {
		return snapshotAPI(client.Patch(types.MergePatchType), contentsResource).Name(content.Name).Body([]byte(text)).
			Do(ctx).Error()
	}
	if err := patch(`{"spec": {"deletionPolicy": "Retain"}}`); err != nil {
		return kube.IgnoreNotFound(err)
	}
	if ref.UID != "" {
		sameSnapshot := fmt.Appendf(nil, `{"preconditions": {"uid": %q}}`, ref.UID)
		err := snapshotAPI(client.Delete(), snapshotsResource).Namespace(ref.Namespace).Name(ref.Name).
			SetHeader("Content-Type", "application/json").Body(sameSnapshot).Do(ctx).Error()
		if kube.IgnoreNotFound(err) != nil && !apierrors.IsConflict(err) {
			return err
		}
	}
	if err := snapshotAPI(client.Delete(), contentsResource).Name(content.Name).Do(ctx).Error(); err != nil {
		return kube.IgnoreNotFound(err)
	}
	return kube.IgnoreNotFound(patch(`{"metadata": {"finalizers": null}}`))
}

// SnapshotNameTaken reports whether a VolumeSnapshot of the recorded name exists, and asks for other than the recorded
// content.
func (c Cluster) SnapshotNameTaken(ctx context.Context, b *volume.SnapshotBinding) (bool, error) {
	snapshot, err := c.API.Snapshots(b.Namespace).Get(ctx, b.Name)
	if err != nil {
		return false, kube.IgnoreNotFound(err)
	}
	return ptr.Deref(snapshot.Spec.Source.VolumeSnapshotContentName, "") != b.Content, nil
}

// MakeSnapshot makes the content and the VolumeSnapshot that a snapshot's record describes. It can be repeated.
func (c Cluster) MakeSnapshot(ctx context.Context, v Record) error {
	b, mode := v.SnapshotBinding, corev1.PersistentVolumeFilesystem
	if v.Block {
		mode = corev1.PersistentVolumeBlock
	}
	content := &snapshotv1.VolumeSnapshotContent{
		ObjectMeta: metav1.ObjectMeta{Name: b.Content},
		Spec: snapshotv1.VolumeSnapshotContentSpec{
			Driver: volume.DriverName, DeletionPolicy: snapshotv1.DeletionPolicy(b.DeletionPolicy),
			Source: snapshotv1.VolumeSnapshotContentSource{SnapshotHandle: new(string(v.ID))}, SourceVolumeMode: &mode,
			VolumeSnapshotRef: corev1.ObjectReference{Namespace: b.Namespace, Name: b.Name},
		},
	}
	snapshot := &snapshotv1.VolumeSnapshot{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: b.Namespace, Name: b.Name, Labels: b.Labels, Annotations: b.Annotations,
		},
		Spec: snapshotv1.VolumeSnapshotSpec{
			Source: snapshotv1.VolumeSnapshotSource{VolumeSnapshotContentName: &b.Content},
		},
	}
	if b.Class != "" {
		content.Spec.VolumeSnapshotClassName, snapshot.Spec.VolumeSnapshotClassName = &b.Class, &b.Class
	}
	err := kube.IgnoreExists(c.API.SnapshotContents().Create(ctx, content))
	if err == nil {
		err = kube.IgnoreExists(c.API.Snapshots(b.Namespace).Create(ctx, snapshot))
	}
	if apierrors.IsNotFound(err) {
		return fmt.Errorf("install the snapshot CRDs and a snapshot-controller, and run this again: %w", err)
	}
	if err != nil {
		return err
	}
	taken, err := c.SnapshotNameTaken(ctx, b)
	if taken && err == nil {
		return errors.New("another VolumeSnapshot has taken its name: run this again when that one is gone")
	}
	return err
}
