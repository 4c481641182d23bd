package snapshot

import (
	"cmp"
	"context"
	"errors"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/node/records"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// record copies into a snapshot's record what it takes to make its content and VolumeSnapshot again.
func (r *round) record(ctx context.Context, content *kube.VolumeSnapshotContent) error {
	id, ref := volume.ID(cmp.Or(content.Status.SnapshotHandle, content.Spec.Source.SnapshotHandle)),
		content.Spec.Snapshot
	found, err := r.Engine.GetSnapshot(id)
	if err != nil || ref.UID == "" {
		r.recorded.Delete(ref.UID)
		return nil //nolint:nilerr // it has no record yet or any more, or the next round comes with its disk
	}
	binding := volume.SnapshotBinding{
		Namespace: ref.Namespace, Name: ref.Name, Content: content.Name, Class: content.Spec.Class,
		DeletionPolicy: content.Spec.DeletionPolicy, Released: metav1.HasAnnotation(content.ObjectMeta,
			kube.BeingDeletedAnnotation),
	}
	if !binding.Released {
		r.recorded.Store(ref.UID, nil)
	} else if r.recorded.Delete(ref.UID); binding.DeletionPolicy == "Delete" {
		return nil // its record is about to go
	}
	snapshot, err := r.Client.Snapshots(ref.Namespace).Get(ctx, ref.Name)
	switch {
	case err == nil && snapshot.UID == ref.UID:
		binding.Labels, binding.Annotations = snapshot.Labels, records.LastingAnnotations(snapshot)
	case err != nil && !apierrors.IsNotFound(err):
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
func (r *round) snapshotChanged(ctx context.Context, snapshot *kube.VolumeSnapshot) error {
	if _, own := r.recorded.Load(snapshot.UID); !own {
		return nil
	}
	if snapshot.Status.Content == "" {
		return nil // it changes again when it is bound
	}
	content, err := r.Client.SnapshotContents().Get(ctx, snapshot.Status.Content)
	if apierrors.IsNotFound(err) {
		return nil
	}
	if err != nil || content.Spec.Snapshot.UID != snapshot.UID {
		return err
	}
	return r.record(ctx, content)
}
