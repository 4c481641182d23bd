package snapshot

import (
	"errors"
	"io"
	"net/http"
	"testing"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

func TestWhichSnapshotsAreReleased(t *testing.T) {
	type (
		content  = snapshotv1.VolumeSnapshotContent
		snapshot = snapshotv1.VolumeSnapshot
	)
	long, notYet := metav1.NewTime(time.Now().Add(-time.Hour)), metav1.NewTime(time.Now().Add(time.Hour))
	for name, c := range map[string]struct {
		change func(*content, *snapshot)
		patch  string
		err    error
	}{
		"stuck": {
			func(*content, *snapshot) {}, `{"metadata":{"finalizers":["backup"],"resourceVersion":"3"}}`, nil,
		},
		"never begun": {func(c *content, _ *snapshot) {
			c.Labels, c.Status = nil, nil
		}, `{"metadata":{"finalizers":[],"resourceVersion":"7"}}`, nil},
		"perhaps begun": {func(c *content, _ *snapshot) {
			c.Status.SnapshotHandle = nil
		}, `{"metadata":{"finalizers":["backup"],"resourceVersion":"3"}}`, nil},
		"just deleted": {func(c *content, _ *snapshot) {
			c.DeletionTimestamp = &notYet
		}, "", kube.ErrWaiting},
		"retained":                  {func(c *content, _ *snapshot) { c.DeletionTimestamp = nil }, "", nil},
		"still being restored from": {func(c *content, _ *snapshot) { c.Annotations = nil }, "", nil},
		"another driver's":          {func(c *content, _ *snapshot) { c.Spec.Driver = "other.csi" }, "", nil},
		"gone": {func(c *content, _ *snapshot) {
			c.Spec.VolumeSnapshotRef.Name = "gone"
		}, "", nil},
		"a later one of that name": {func(_ *content, s *snapshot) { s.UID = "later" }, "", nil},
		"not deleted":              {func(_ *content, s *snapshot) { s.DeletionTimestamp = nil }, "", nil},
		"released already":         {func(_ *content, s *snapshot) { s.Finalizers = []string{"backup"} }, "", nil},
	} {
		stuck := newContent()
		stuck.DeletionTimestamp, stuck.Annotations = &long, map[string]string{kube.BeingDeletedAnnotation: "yes"}
		stuck.Finalizers = []string{contentFinalizer}
		held := &snapshot{ObjectMeta: metav1.ObjectMeta{
			Name: "nightly", UID: "snapshot-uid", ResourceVersion: "3", DeletionTimestamp: &long, Finalizers: []string{
				boundFinalizer, "backup",
			},
		}}
		c.change(stuck, held)
		const path = " /apis/snapshot.storage.k8s.io/v1/namespaces/shop/volumesnapshots/nightly"
		var patch []byte
		api := http.NewServeMux()
		api.Handle("GET"+path, kubetest.Object(held))
		api.HandleFunc("PATCH /", func(_ http.ResponseWriter, r *http.Request) { patch, _ = io.ReadAll(r.Body) })
		api.Handle("GET /", http.NotFoundHandler())

		if err := release(t.Context(), kubetest.Client(t, api), stuck); !errors.Is(err, c.err) ||
			string(patch) != c.patch {
			t.Errorf("%s: sent %q with error %v, want %q and %v", name, patch, err, c.patch, c.err)
		}
	}
}

func newContent() *snapshotv1.VolumeSnapshotContent {
	c := &snapshotv1.VolumeSnapshotContent{}
	c.Name, c.UID, c.ResourceVersion = "content", "uid", "7"
	c.Labels = map[string]string{kube.ManagedByLabel: "sidecar"}
	c.Spec.Driver, c.Status = volume.DriverName, &snapshotv1.VolumeSnapshotContentStatus{
		SnapshotHandle: new("snapshot"),
	}
	c.Spec.VolumeSnapshotRef = corev1.ObjectReference{Namespace: "shop", Name: "nightly", UID: "snapshot-uid"}
	return c
}
