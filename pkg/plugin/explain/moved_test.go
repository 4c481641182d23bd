package explain

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

func TestAClaimThatIsBeingMovedIsNeitherLostNorStuck(t *testing.T) {
	for _, phase := range []corev1.PersistentVolumeClaimPhase{corev1.ClaimBound, corev1.ClaimLost} {
		pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv"}}
		pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{
			Driver: volume.DriverName, VolumeHandle: string(volume.NewID(volume.NewDiskID(), "pv")),
		}
		pv.Spec.NodeAffinity = pvinfo.Affinity("a")
		claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "data"}}
		claim.Spec.VolumeName, claim.Status.Phase = "pv", phase
		pod := &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{
				Namespace: "shop", Name: "db",
			}, Status: corev1.PodStatus{Phase: corev1.PodPending},
		}
		pod.Spec.Volumes = []corev1.Volume{
			{
				VolumeSource: corev1.VolumeSource{
					PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "data"},
				},
			},
		}
		client := fake.NewSimpleClientset(claim, pod,
			&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "a"}, Spec: corev1.NodeSpec{Unschedulable: true}})
		if phase == corev1.ClaimBound {
			if err := client.Tracker().Add(pv); err != nil {
				t.Fatal(err)
			}
		}
		cluster := inventory.Cluster{Kube: client, API: kubetest.NewServer(t).Client}
		if _, err := cluster.Moves().Begin(t.Context(),
			movestore.Spec{From: "a", To: "b", Volumes: []*corev1.PersistentVolume{pv}}); err != nil {
			t.Fatal(err)
		}
		report, err := Pod(t.Context(), cluster, "shop", "db")
		if err != nil || len(report.Findings) != 1 || report.Findings[0].Reason != Moving ||
			!strings.Contains(report.Findings[0].Cause, "node a to node b") {
			t.Errorf("%s: got %+v, %v", phase, report, err)
		}
	}
}
