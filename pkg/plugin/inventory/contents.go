package inventory

import (
	"cmp"
	"context"
	"encoding/json"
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
