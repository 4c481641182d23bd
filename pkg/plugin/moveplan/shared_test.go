package moveplan

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// sharedClaim makes a claim on a share that node c has, and node b has lost. It gives the report of b.
func (w *world) sharedClaim(name string) *v1alpha1.LocalPathNode {
	share := volume.NewShareID()
	_, pv := w.claim(name, "a", 1)
	w.held["a"].Volumes, pv.Spec.NodeAffinity = nil, nil
	pv.Spec.CSI.VolumeHandle = string(volume.SharedID(share, pv.Name))
	report := func(node, state string) *v1alpha1.LocalPathNode {
		driver := &v1alpha1.LocalPathNode{ObjectMeta: metav1.ObjectMeta{Name: node}}
		driver.Status.Shares = []v1alpha1.DiskStatus{{Path: "/nfs", ID: share, State: state}}
		w.objects = append(w.objects, driver)
		return driver
	}
	report("c", nodeapi.DiskOnline)
	return report("b", nodeapi.DiskOffline)
}

func TestASharedClaimNeitherMovesNorTiesPodsTogether(t *testing.T) {
	w := newWorld(t)
	w.sharedClaim("media")
	w.pod("one", "x", "media")
	w.pod("two", "y", "media")
	w.wants(toNode("c", "media"), "error", "claim shop/media is shared")
	w.wants(toNode("", "x"), "planned a>c x", "[shop/one]")
	w.wants(toNode("b", "x"), "refused a>b x", "the share of its claim media is not online there: mount it at /nfs")
	w.wants(placement.Request{From: "a"}, "planned a>c x; planned a>c y")
}

func TestAnEphemeralClaimNeedsItsShareToo(t *testing.T) {
	w := newWorld(t)
	w.sharedClaim("one-scratch")
	pod := w.pod("one", "x")
	pod.Spec.Volumes = append(pod.Spec.Volumes,
		corev1.Volume{Name: "scratch", VolumeSource: corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}})
	w.wants(toNode("b", "x"), "refused a>b x", "the share of its claim one-scratch")
}

func TestAFailoverToAStandbyWithoutTheShareTakesForce(t *testing.T) {
	w := newWorld(t)
	b := w.sharedClaim("media")
	claim, pv := w.claim("x", "a", 1)
	w.pod("one", "x", "media")
	pv.Annotations = map[string]string{v1alpha1.StandbyAnnotation: fmt.Sprintf(
		`{"volume":%q,"node":"b","token":"t","group":[%q]}`, pvinfo.ID(pv), pv.Name)}
	b.Status.Standbys = map[string]v1alpha1.StandbyReport{
		pv.Name: {Source: pvinfo.ID(pv), Token: "t", Whole: true, Quiet: true},
	}
	w.nodes["a"].Status.Conditions = nil
	r := FailoverRequest{Claim: volume.Claim{Namespace: claim.Namespace, Name: claim.Name}}
	if _, err := PlanFailover(t.Context(), w.cluster(), r); !strings.Contains(fmt.Sprint(err), "mount it at /nfs") {
		t.Errorf("got %v", err)
	}
	r.Force = true
	f, err := PlanFailover(t.Context(), w.cluster(), r)
	if err != nil || f.Step.To != "b" || !strings.Contains(fmt.Sprint(f.Step.Warnings), "claim media") {
		t.Errorf("got %+v, %v", f, err)
	}
}
