package explain

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

func TestSnapshotAsSource(t *testing.T) {
	const deleted = `"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"`
	for snapshot, want := range map[string]string{
		`{"status": {"readyToUse": true}}`: "",
		`{}`:                               "snapshot nightly, which is not ready. No snapshot-controller",
		`{"status": {"boundVolumeSnapshotContentName": "c"}}`: "not ready. " +
			"It is being copied",
		`{"status": {"error": {"message": "no class"}}}`: "Its status " +
			"says: no class",
		`{"status": {"error": {"message": "Failed: \"rpc error: code = Internal desc = no room\""}}}`: "Its status " +
			"says: no room",
		`{` + deleted + `}, "status": ` +
			`{"readyToUse": true}}`: "which is being deleted.",
		`{` + deleted + `, "finalizers": ["` + restoreFinalizer + `"]}, "status": {"readyToUse": true}}`: "",
	} {
		var object snapshotv1.VolumeSnapshot
		if err := json.Unmarshal([]byte(snapshot), &object); err != nil {
			t.Fatal(err)
		}
		object.Namespace, object.Name = "shop", "nightly"
		e := newExplainer(t.Context(), inventory.Cluster{API: kubetest.NewServer(t, &object).Client},
			"", "shop", "copy")

		bad := e.badSource(&corev1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "copy"},
			Spec: corev1.PersistentVolumeClaimSpec{
				DataSourceRef: &corev1.TypedObjectReference{
					APIGroup: new(snapshotGroup), Kind: "VolumeSnapshot", Name: "nightly",
				},
			},
		})
		if bad != (want != "") || len(e.report.Unchecked) > 0 || bad &&
			!strings.Contains(e.report.Findings[0].Cause+" "+strings.Join(e.report.Findings[0].Details, " "), want) {
			t.Errorf("%s: got %+v, want %q", snapshot, e.report, want)
		}
	}
}

func TestARestoreIsProgressAndItsWaitHasACause(t *testing.T) {
	const failed = `failed to provision volume with StorageClass "localpath": rpc error: code = Aborted desc = `
	for message, want := range map[string]string{
		"still copying (1Gi of 4Gi): this needs no action": "Waiting Claim data is being restored from its backup, " +
			"if it has one: 1Gi of 4Gi. []",
		"claim shop/data waits, since it may have a backup: no bucket. For a volume without that, run `kubectl`": "" +
			"SourceNotReady Claim data waits, since it may have a backup. [The driver says: no bucket]",
	} {
		claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "data"}}
		e := newExplainer(t.Context(), inventory.Cluster{Kube: fake.NewSimpleClientset(&corev1.Event{
			ObjectMeta: claim.ObjectMeta, Reason: "ProvisioningFailed", Message: failed + message,
		})}, "", "shop", "data")
		if !e.provisioningFailed(claim) {
			t.Fatalf("%q is passed over", message)
		}
		f := e.report.Findings[0]
		if got := fmt.Sprintln(f.Reason, f.Cause, f.Details); got != want+"\n" {
			t.Errorf("got %s", got)
		}
	}
}
