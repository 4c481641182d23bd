package move

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// withShare is a cluster whose pod has these claims. Node a has the share of "media", and node b has lost it.
func (b *bench) withShare(claims ...string) (o placement.Objects) {
	share, media := volume.NewShareID(), b.pvs["log"].DeepCopy()
	media.Name, media.Spec.CSI.VolumeHandle = "media", string(volume.SharedID(share, "media"))
	media.Spec.ClaimRef.Name = "media"
	o.PVs, o.Pods = []corev1.PersistentVolume{*b.pvs["data"], *media}, []corev1.Pod{{}}
	for _, pv := range o.PVs {
		o.PVCs = append(o.PVCs, corev1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{Name: pv.Name, UID: pv.Spec.ClaimRef.UID},
			Spec:       corev1.PersistentVolumeClaimSpec{VolumeName: pv.Name},
		})
	}
	for _, name := range claims {
		o.Pods[0].Spec.Volumes = append(o.Pods[0].Spec.Volumes, corev1.Volume{VolumeSource: corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name},
		}})
	}
	b.setReady()
	for name, state := range map[string]string{"a": nodeapi.DiskOnline, "b": nodeapi.DiskOffline} {
		meta := metav1.ObjectMeta{Name: name}
		o.Nodes = append(o.Nodes, corev1.Node{ObjectMeta: meta, Status: b.nodes["a"].Status})
		o.Drivers = append(o.Drivers, v1alpha1.LocalPathNode{ObjectMeta: meta, Status: v1alpha1.LocalPathNodeStatus{
			Shares: []v1alpha1.DiskStatus{{Path: "/nfs", ID: share, State: state}},
		}})
	}
	return o
}

func TestNoPodIsStoppedForADestinationThatHasLostItsShare(t *testing.T) {
	for claims, want := range map[string]v1alpha1.MovePhase{
		"data": v1alpha1.MoveFencing, "data media": v1alpha1.MoveUndoing,
	} {
		synctest.Test(t, func(t *testing.T) {
			b := newBench(t, "")
			objects := b.withShare(strings.Fields(claims)...)
			b.worker.Objects = func(context.Context) (placement.Objects, error) { return objects, nil }
			b.lacksShare = true
			b.say("a", func(_ string, r *v1alpha1.MoveReport) { r.Stage = v1alpha1.StageCaughtUp })
			b.say("b", func(string, *v1alpha1.MoveReport) {})
			b.want(time.Second, want)
			if reason := b.move().Status.Reason; want == v1alpha1.MoveUndoing && !strings.Contains(reason, "/nfs") {
				t.Errorf("the reason is %q", reason)
			}
		})
	}
}
