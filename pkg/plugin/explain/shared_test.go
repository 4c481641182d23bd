package explain

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

// sharedSite is nodes a and b with the share /nfs, and a claim on it that a pod on b uses.
type sharedSite struct {
	said  map[string]*nodeapi.Shared
	b     *corev1.Node
	class *storagev1.StorageClass
	pv    *corev1.PersistentVolume
	claim *corev1.PersistentVolumeClaim
	pod   *corev1.Pod
}

func readyNode(name string) *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Status: corev1.NodeStatus{
		Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}},
	}}
}

func newSharedSite() *sharedSite {
	id, meta := volume.SharedID(volume.NewShareID(), "pv"), metav1.ObjectMeta{Namespace: "shop", Name: "data"}
	s := &sharedSite{
		said: map[string]*nodeapi.Shared{}, b: readyNode("b"), pod: &corev1.Pod{ObjectMeta: meta},
		class: &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "nfs"}, Provisioner: volume.DriverName},
		pv:    &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv"}},
		claim: &corev1.PersistentVolumeClaim{ObjectMeta: meta},
	}
	for _, node := range []string{"a", "b"} {
		s.said[node] = &nodeapi.Shared{
			Shares: []nodeapi.Share{{Disk: nodeapi.Disk{Path: "/nfs", State: nodeapi.DiskOnline, Free: 1}}},
			Volumes: []nodeapi.SharedVolume{
				{Volume: nodeapi.Volume{ID: id, Path: "/nfs/pv"}, MountedOn: []string{"b"}},
			},
		}
	}
	s.pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{
		Driver: volume.DriverName, VolumeHandle: string(id), VolumeAttributes: map[string]string{"path": "/nfs/pv"},
	}
	s.pv.Spec.ClaimRef, s.pv.Status.Phase = &corev1.ObjectReference{Namespace: "shop", Name: "data"}, corev1.VolumeBound
	s.claim.Spec.VolumeName, s.claim.Spec.StorageClassName, s.claim.Status.Phase = "pv", new("nfs"), corev1.ClaimBound
	s.pod.Spec.NodeName, s.pod.Status.Phase = "b", corev1.PodRunning
	s.pod.Spec.Volumes = []corev1.Volume{{VolumeSource: corev1.VolumeSource{
		PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "data"},
	}}}
	return s
}

func (s *sharedSite) Drivers(context.Context) (map[string]*corev1.Pod, error) {
	pod := &corev1.Pod{Status: corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{
		{Name: nodeexec.Container, State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}},
	}}}
	return map[string]*corev1.Pod{"a": pod, "b": pod}, nil
}

func (s *sharedSite) Run(_ context.Context, node string, _, answer any, args ...string) error {
	if args[0] != "shared" {
		return nil // it has no disks
	}
	text, err := json.Marshal(s.said[node])
	return errors.Join(err, json.Unmarshal(text, answer))
}

func (s *sharedSite) offline(why string, nodes ...string) {
	for _, node := range nodes {
		s.said[node] = &nodeapi.Shared{
			Shares: []nodeapi.Share{
				{Disk: nodeapi.Disk{Path: "/nfs", State: nodeapi.DiskOffline, Problems: []string{why}}},
			},
		}
	}
}

func (s *sharedSite) unbind() {
	s.claim.Spec.VolumeName, s.claim.Status.Phase = "", corev1.ClaimPending
}

func (s *sharedSite) cutOff() { s.b.Status.Conditions[0].Status = corev1.ConditionUnknown }

func (s *sharedSite) release() { s.pv.Status.Phase = corev1.VolumeReleased }

func TestSharedClaims(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*sharedSite)
		want   string // a pattern for all findings
	}{
		"all is well":            {func(*sharedSite) {}, ``},
		"a node that has no pod": {func(s *sharedSite) { s.offline("not mounted", "a") }, ``},
		"the pod's node lacks it": {
			func(s *sharedSite) { s.offline("not mounted", "b") }, `ShareOffline .* \[b: not mounted] .*`,
		},
		"the server hangs": {
			func(s *sharedSite) { s.offline("hangs", "a", "b") }, `ShareOffline .* \[a: hangs b: hangs] .*`,
		},
		"the pod's node is cut off": {(*sharedSite).cutOff, `NodeNotReady .*safe on the share.*taint node b .*`},
		"a deletion waits for it": {
			func(s *sharedSite) { s.cutOff(); s.release() }, `NodeNotReady .*not deleted.*taint node b .*`,
		},
		"a pod that is not scheduled": {func(s *sharedSite) {
			s.pod.Spec.NodeName, s.pod.Status.Phase = "", corev1.PodPending
			s.pod.Status.Conditions = []corev1.PodCondition{
				{Type: corev1.PodScheduled, Status: "False", Message: "affinity"},
			}
		}, `NotScheduled .* Mend what that names, in the pod or on a node. `},
		"a new claim": {(*sharedSite).unbind, `Waiting .*`},
		"one that is not shared": {
			func(s *sharedSite) { s.unbind(); s.offline("not shared", "a", "b") }, `ShareOffline .*a: not shared.*`,
		},
		"a class with a hard size": {
			func(s *sharedSite) { s.unbind(); s.class.Parameters = map[string]string{"sizeLimit": "hard"} },
			`BadClass .*sizeLimit: hard.*`,
		},
	} {
		s := newSharedSite()
		c.change(s)
		client := fake.NewSimpleClientset(readyNode("a"), s.b, s.class, s.pv, s.claim, s.pod, &corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Namespace: v1alpha1.Namespace, Name: inventory.ConfigMapName},
			Data:       map[string]string{inventory.ConfigKey: `{"sharedFileSystemPath": "/nfs"}`},
		})
		cluster := inventory.Cluster{Kube: client, API: kubetest.NewServer(t).Client, Nodes: s, Timeout: time.Minute}
		report, err := Claim(t.Context(), cluster, "shop", "data")
		if s.pv.Status.Phase == corev1.VolumeReleased {
			report, err = PV(t.Context(), cluster, "pv")
		}
		if err != nil {
			t.Fatal(err)
		}
		var got strings.Builder
		for _, f := range report.Findings {
			fmt.Fprintf(&got, "%s %s %s %s %s\n", f.Reason, f.Cause, f.Details, f.Remedy, f.Command)
		}
		if !regexp.MustCompile(`^` + c.want + `\n?$`).MatchString(got.String()) {
			t.Errorf("%s: got %q, want %q", name, &got, c.want)
		}
	}
}
