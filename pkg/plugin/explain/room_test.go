package explain

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// oneDisk is a node with this disk, or one that fails to answer.
type oneDisk struct {
	disk nodeapi.Disk
	err  error
}

func (oneDisk) Drivers(context.Context) (map[string]*corev1.Pod, error) { return nil, nil }

func (o oneDisk) Run(_ context.Context, node string, _, answer any, _ ...string) error {
	if o.err != nil {
		return fmt.Errorf("node %s: %w", node, o.err)
	}
	text, err := json.Marshal([]nodeapi.Disk{o.disk})
	return errors.Join(err, json.Unmarshal(text, answer))
}

func TestWhyANodeCannotTakeAClaimDoesNotDependOnItsWording(t *testing.T) {
	for want, node := range map[Reason]oneDisk{
		Waiting:          {disk: nodeapi.Disk{State: nodeapi.DiskOnline, Free: 1}},
		NoRoom:           {disk: nodeapi.Disk{State: nodeapi.DiskOnline}},
		DiskUnfit:        {disk: nodeapi.Disk{State: nodeapi.DiskUnfit, Unfit: "any words"}},
		DriverNotRunning: {err: fmt.Errorf("any words: %w", nodeexec.ErrNoDriver)},
	} {
		claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "data"}}
		claim.Spec.StorageClassName = new("ours")
		client := fake.NewSimpleClientset(claim, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "a"}},
			&storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "ours"}, Provisioner: volume.DriverName})
		cluster := inventory.Cluster{Kube: client, Nodes: node, Timeout: time.Minute}
		report, err := Claim(t.Context(), cluster, "shop", "data")
		if err != nil || len(report.Findings) != 1 || report.Findings[0].Reason != want {
			t.Errorf("got %+v, %v, want %s", report, err, want)
		}
	}
}
