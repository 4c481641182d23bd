package explain

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func TestBackupsThatFailOrAreLateAreReportedAndBlockNoPod(t *testing.T) {
	for want, s := range map[string]*nodeapi.Scheduled{
		"[]": {}, "BackupLate": {Late: true}, "says: wrong password": {Late: true, Problem: "wrong password"},
	} {
		e := newExplainer(t.Context(), inventory.Cluster{}, "", "shop", "data")
		e.scheduled(&Chain{Claim: "data"}, volume.Backups, s, BackupFailed, BackupLate)
		if got := fmt.Sprint(e.report.Findings); !strings.Contains(got, want) || e.blocked() {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestARestoreThatLacksItsSecretIsNotTakenForAnOldEvent(t *testing.T) {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "data", UID: "u"}}
	client := fake.NewClientset(&corev1.Event{
		ObjectMeta: claim.ObjectMeta, InvolvedObject: corev1.ObjectReference{UID: "u"}, Reason: "ProvisioningFailed",
		Message: `restore: secrets "localpath-backup" not found`,
	})
	if !newExplainer(t.Context(), inventory.Cluster{Kube: client}, "", "shop", "data").provisioningFailed(claim) {
		t.Error("nothing was found")
	}
}
