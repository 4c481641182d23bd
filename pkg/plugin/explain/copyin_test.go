package explain

import (
	"errors"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

func TestOnlyATenantGoesByTheEventOfACopy(t *testing.T) {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "data", UID: "1"}}
	claim.Spec.VolumeName, claim.Status.Phase = "pv", corev1.ClaimLost
	event := &corev1.Event{
		ObjectMeta: claim.ObjectMeta, InvolvedObject: corev1.ObjectReference{UID: "1"},
		Reason: "StoppedForCopy", Message: "It is kept Lost.",
	}
	for refused, want := range map[string]Reason{
		"persistentvolumes": StoppedForCopy, "configmaps": StoppedForCopy, "nothing": PVMissing,
	} {
		client := fake.NewSimpleClientset(claim, event)
		client.PrependReactor("list", refused, func(a clienttesting.Action) (bool, runtime.Object, error) {
			return true, nil, apierrors.NewForbidden(a.GetResource().GroupResource(), "", errors.New("no"))
		})
		cluster := inventory.Cluster{Kube: client, API: kubetest.NewServer(t).Client}
		report, err := Claim(t.Context(), cluster, "shop", "data")
		if err != nil || len(report.Findings) != 1 || report.Findings[0].Reason != want {
			t.Errorf("with %s refused: got %+v, %v", refused, report, err)
		}
	}
}

func TestTheKeptPVOfACopyIsNotThatOfADeletedClaim(t *testing.T) {
	pv := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: "pv-old", Labels: map[string]string{v1alpha1.KeptForLabel: "1"}},
	}
	pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: "shop", Name: "data", UID: "kept-1"}
	pv.Spec.PersistentVolumeReclaimPolicy, pv.Status.Phase = corev1.PersistentVolumeReclaimRetain, corev1.VolumeReleased
	report, err := PV(t.Context(), inventory.Cluster{Kube: fake.NewSimpleClientset(pv)}, pv.Name)
	if err != nil || len(report.Findings) != 1 ||
		!strings.HasSuffix(report.Findings[0].Command, "adopt --copy data --release -n shop") {
		t.Errorf("got %+v, %v", report, err)
	}
}
