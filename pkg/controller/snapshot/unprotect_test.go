package snapshot

import (
	"errors"
	"io"
	"net/http"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

func TestWhichSnapshotsAreUnprotected(t *testing.T) {
	type objects struct {
		snapshot *snapshotv1.VolumeSnapshot
		content  *snapshotv1.VolumeSnapshotContent
		claim    *corev1.PersistentVolumeClaim
	}
	const freed = `{"metadata":{"finalizers":["backup"],"resourceVersion":"3"}}`
	for name, c := range map[string]struct {
		change func(objects)
		patch  string
		err    error
	}{
		"restored":       {func(objects) {}, freed, nil},
		"being restored": {func(o objects) { o.claim.Status.Phase = corev1.ClaimPending }, "", kube.ErrWaiting},
		"another's claim": {func(o objects) {
			o.claim.Status.Phase, o.claim.Spec.DataSource.Name = corev1.ClaimPending, "x"
		}, freed, nil},
		"content gone": {func(o objects) {
			o.snapshot.Status.BoundVolumeSnapshotContentName = new("gone")
		}, freed, nil},
		"not deleted":      {func(o objects) { o.snapshot.DeletionTimestamp = nil }, "", nil},
		"another driver's": {func(o objects) { o.content.Spec.Driver = "other.csi" }, "", nil},
	} {
		claims := &corev1.PersistentVolumeClaimList{Items: make([]corev1.PersistentVolumeClaim, 1)}
		o := objects{&snapshotv1.VolumeSnapshot{}, newContent(), &claims.Items[0]}
		o.snapshot.ObjectMeta = metav1.ObjectMeta{
			Namespace: "shop", Name: "nightly", ResourceVersion: "3",
			DeletionTimestamp: new(metav1.Now()), Finalizers: []string{sourceFinalizer, "backup"},
		}
		o.snapshot.Status = &snapshotv1.VolumeSnapshotStatus{BoundVolumeSnapshotContentName: new("content")}
		o.claim.Spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "VolumeSnapshot", Name: "nightly"}
		o.claim.Status.Phase = corev1.ClaimBound
		c.change(o)
		var patch []byte
		api := http.NewServeMux()
		api.Handle("GET /apis/snapshot.storage.k8s.io/v1/volumesnapshotcontents/content", kubetest.Object(o.content))
		api.Handle("GET /api/v1/namespaces/shop/persistentvolumeclaims", kubetest.Object(claims))
		api.HandleFunc("PATCH /", func(_ http.ResponseWriter, r *http.Request) { patch, _ = io.ReadAll(r.Body) })
		api.Handle("GET /", http.NotFoundHandler())

		if err := unprotect(t.Context(), kubetest.Client(t, api), o.snapshot); !errors.Is(err, c.err) ||
			string(patch) != c.patch {
			t.Errorf("%s: sent %q with error %v, want %q and %v", name, patch, err, c.patch, c.err)
		}
	}
}
