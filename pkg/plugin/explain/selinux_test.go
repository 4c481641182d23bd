package explain

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

func TestSELinuxIsBlamedOnlyWhileItStandsInTheWay(t *testing.T) {
	const readOnly = `relabel "/pods/1/volumes/kubernetes.io~csi/pv/mount" failed: read-only file system`
	const conflict = volume.EventSELinuxConflict
	differ := []Reason{SELinuxConflict}
	for name, c := range map[string]struct {
		levels         []string
		event, waiting string
		want           []Reason
	}{
		"random levels":        {levels: []string{"", ""}, event: conflict, want: differ},
		"different levels":     {levels: []string{"s0:c1,c2", "s0:c3,c4"}, event: conflict, want: differ},
		"no SELinux":           {levels: []string{"", ""}},
		"mended since":         {levels: []string{"s0:c1,c2", "s0:c1,c2"}, event: conflict},
		"one pod is left":      {levels: []string{""}, event: conflict},
		"the driver's relabel": {levels: []string{""}, event: volume.EventRelabelFailed, want: []Reason{RelabelFailed}},
		"the runtime's":        {levels: []string{""}, waiting: readOnly, want: []Reason{RelabelFailed}},
	} {
		claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "data", UID: "1"}}
		claim.Spec.VolumeName = "pv"
		objects := []runtime.Object{claim, &corev1.Event{
			ObjectMeta: claim.ObjectMeta, InvolvedObject: corev1.ObjectReference{UID: claim.UID},
			Reason: c.event, Message: "trouble",
		}}
		for i, level := range c.levels {
			objects = append(objects, &corev1.Pod{
				ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "ab"[i : i+1]},
				Spec: corev1.PodSpec{
					SecurityContext: &corev1.PodSecurityContext{SELinuxOptions: &corev1.SELinuxOptions{Level: level}},
					Containers:      []corev1.Container{{}},
					Volumes: []corev1.Volume{{VolumeSource: corev1.VolumeSource{
						PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "data"},
					}}},
				},
				Status: corev1.PodStatus{Phase: corev1.PodRunning, ContainerStatuses: []corev1.ContainerStatus{
					{State: corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Message: c.waiting}}},
				}},
			})
		}
		e := newExplainer(t.Context(), inventory.Cluster{
			API: kubetest.NewServer(t).Client, Kube: fake.NewSimpleClientset(objects...),
		}, "Pod", "shop", "a")
		e.report.Volumes = []Chain{{Claim: "data", Mounts: []Mount{{Pod: "a"}}}}
		e.selinux()
		var got []Reason
		for _, f := range e.report.Findings {
			got = append(got, f.Reason)
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
