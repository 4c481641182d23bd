package snapshot

import (
	"context"
	"errors"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/node/records"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// record copies into a snapshot's record what it takes to make its content and VolumeSnapshot again.
func (r *round) record(ctx context.Context, content *snapshotv1.VolumeSnapshotContent) error {
	id, ref := kube.SnapshotHandle(content), content.Spec.VolumeSnapshotRef
	found, err := r.Engine.GetSnapshot(id)
	if err != nil || ref.UID == "" {
		r.recorded.Delete(ref.UID)
		return nil //nolint:nilerr // it has no record yet or any more, or the next round comes with its disk
	}
	binding := volume.SnapshotBinding{
		Namespace: ref.Namespace, Name: ref.Name, Content: content.Name,
		Class: ptr.Deref(content.Spec.VolumeSnapshotClassName, ""), DeletionPolicy: string(content.Spec.DeletionPolicy),
		Released: metav1.HasAnnotation(content.ObjectMeta, kube.BeingDeletedAnnotation),
	}
	if binding.Released {
		r.recorded.Delete(ref.UID)
		if content.Spec.DeletionPolicy == snapshotv1.VolumeSnapshotContentDelete {
			return nil // its record is about to go
		}
	} else {
		r.recorded.Store(ref.UID, nil)
	}
	snapshot, err := r.Client.Snapshots(ref.Namespace).Get(ctx, ref.Name)
	switch {
	case err == nil && snapshot.UID == ref.UID:
		binding.Labels, binding.Annotations = snapshot.Labels, records.LastingAnnotations(snapshot)
	case kube.IgnoreNotFound(err) != nil:
		return err
	case found.SnapshotBinding != nil:
		binding.Labels, binding.Annotations = found.SnapshotBinding.Labels, found.SnapshotBinding.Annotations
	}
	if err := r.Engine.BindSnapshot(id, &binding); !errors.Is(err, volume.ErrNotFound) {
		return err
	}
	return nil
}

// snapshotChanged records a change to a VolumeSnapshot whose content is this node's.
func (r *round) snapshotChanged(ctx context.Context, snapshot *snapshotv1.VolumeSnapshot) error {
	name := kube.ContentName(snapshot)
	if _, own := r.recorded.Load(snapshot.UID); !own || name == "" {
		return nil // one that is not bound yet changes again when it is
	}
	content, err := r.Client.SnapshotContents().Get(ctx, name)
	if err != nil || content.Spec.VolumeSnapshotRef.UID != snapshot.UID {
		return kube.IgnoreNotFound(err)
	}
	return r.record(ctx, content)
}
