package inventory

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const contentsResource = "volumesnapshotcontents"

// Content has what is read of a VolumeSnapshotContent.
type Content struct {
	metav1.ObjectMeta `json:"metadata"`

	Spec struct {
		Driver   string
		Snapshot corev1.ObjectReference `json:"volumeSnapshotRef"`
		Source   struct{ VolumeHandle, SnapshotHandle volume.ID }
	}
	Status struct{ SnapshotHandle volume.ID }
}

// ID is the content's snapshot or, until that is taken, its volume.
func (c *Content) ID() volume.ID {
	return cmp.Or(c.Status.SnapshotHandle, c.Spec.Source.SnapshotHandle, c.Spec.Source.VolumeHandle)
}

func snapshotAPI(request *rest.Request, resource string) *rest.Request {
	return request.AbsPath("/apis/snapshot.storage.k8s.io/v1").Resource(resource).SetHeader("Accept",
		"application/json")
}

// Contents lists the driver's VolumeSnapshotContents. A cluster without their CRD has none.
func (c Cluster) Contents(ctx context.Context) (ours []Content, err error) {
	text, err := snapshotAPI(c.Kube.CoreV1().RESTClient().Get(), contentsResource).DoRaw(ctx)
	if err != nil {
		return nil, ignoreNotFound(err)
	}
	var list struct{ Items []Content }
	err = json.Unmarshal(text, &list)
	for _, content := range list.Items {
		if content.Spec.Driver == volume.DriverName {
			ours = append(ours, content)
		}
	}
	return ours, err
}

// AbandonContent deletes a content and its VolumeSnapshot, without its node and without having its data erased.
func (c Cluster) AbandonContent(ctx context.Context, content *Content) error {
	client, ref := c.Kube.CoreV1().RESTClient(), content.Spec.Snapshot
	patch := func(text string) error {
		return snapshotAPI(client.Patch(types.MergePatchType), contentsResource).Name(content.Name).Body([]byte(text)).
			Do(ctx).Error()
	}
	if err := patch(`{"spec": {"deletionPolicy": "Retain"}}`); err != nil {
		return ignoreNotFound(err)
	}
	if ref.UID != "" {
		sameSnapshot := fmt.Appendf(nil, `{"preconditions": {"uid": %q}}`, ref.UID)
		err := snapshotAPI(client.Delete(), snapshotsResource).Namespace(ref.Namespace).Name(ref.Name).
			SetHeader("Content-Type", "application/json").Body(sameSnapshot).Do(ctx).Error()
		if ignoreNotFound(err) != nil && !apierrors.IsConflict(err) {
			return err
		}
	}
	if err := snapshotAPI(client.Delete(), contentsResource).Name(content.Name).Do(ctx).Error(); err != nil {
		return ignoreNotFound(err)
	}
	return ignoreNotFound(patch(`{"metadata": {"finalizers": null}}`))
}

func ignoreNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

const snapshotsResource = "volumesnapshots"

// SnapshotNameTaken reports whether a VolumeSnapshot of the recorded name exists, and asks for other than the recorded
// content.
func (c Cluster) SnapshotNameTaken(ctx context.Context, b *volume.SnapshotBinding) (bool, error) {
	text, err := snapshotAPI(c.Kube.CoreV1().RESTClient().Get(), snapshotsResource).
		Namespace(b.Namespace).Name(b.Name).DoRaw(ctx)
	if err != nil {
		return false, ignoreNotFound(err)
	}
	var snapshot struct {
		Spec struct {
			Source struct{ VolumeSnapshotContentName string }
		}
	}
	err = json.Unmarshal(text, &snapshot)
	return snapshot.Spec.Source.VolumeSnapshotContentName != b.Content, err
}

// MakeSnapshot makes the content and the VolumeSnapshot that a snapshot's record describes. It can be repeated.
func (c Cluster) MakeSnapshot(ctx context.Context, v Record) error {
	b, mode := v.SnapshotBinding, corev1.PersistentVolumeFilesystem
	if v.Block {
		mode = corev1.PersistentVolumeBlock
	}
	content := map[string]any{
		"driver": volume.DriverName, "deletionPolicy": b.DeletionPolicy, "sourceVolumeMode": mode,
		"source":            map[string]any{"snapshotHandle": v.ID},
		"volumeSnapshotRef": corev1.ObjectReference{Namespace: b.Namespace, Name: b.Name},
	}
	snapshot := map[string]any{"source": map[string]any{"volumeSnapshotContentName": b.Content}}
	if b.Class != "" {
		content["volumeSnapshotClassName"], snapshot["volumeSnapshotClassName"] = b.Class, b.Class
	}
	err := c.create(ctx, contentsResource, "VolumeSnapshotContent", metav1.ObjectMeta{Name: b.Content}, content)
	if err != nil {
		return err
	}
	meta := metav1.ObjectMeta{Namespace: b.Namespace, Name: b.Name, Labels: b.Labels, Annotations: b.Annotations}
	if err := c.create(ctx, snapshotsResource, "VolumeSnapshot", meta, snapshot); err != nil {
		return err
	}
	taken, err := c.SnapshotNameTaken(ctx, b)
	if taken && err == nil {
		return errors.New("another VolumeSnapshot has taken its name: run this again when that one is gone")
	}
	return err
}

// create adds an object of the snapshot API, unless it exists.
func (c Cluster) create(ctx context.Context, resource, kind string, meta metav1.ObjectMeta, spec any) error {
	body, err := json.Marshal(map[string]any{
		"apiVersion": "snapshot.storage.k8s.io/v1", "kind": kind, "metadata": meta, "spec": spec,
	})
	if err != nil {
		return err
	}
	err = snapshotAPI(c.Kube.CoreV1().RESTClient().Post(), resource).NamespaceIfScoped(meta.Namespace,
		meta.Namespace != "").
		SetHeader("Content-Type", "application/json").Body(body).Do(ctx).Error()
	switch {
	case apierrors.IsAlreadyExists(err):
		return nil
	case apierrors.IsNotFound(err):
		return fmt.Errorf("install the snapshot CRDs and a snapshot-controller, and run this again: %w", err)
	}
	return err
}
