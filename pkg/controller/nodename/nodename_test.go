package nodename

import (
	"errors"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

type objects struct {
	pod   corev1.Pod
	claim corev1.PersistentVolumeClaim
	class storagev1.StorageClass
}

func newObjects() *objects {
	o := &objects{}
	o.class.Name, o.class.Provisioner = "local", volume.DriverName
	o.claim.Namespace, o.claim.Name, o.claim.Spec.StorageClassName = "shop", "db-data", new("local")
	o.pod.Namespace, o.pod.Name, o.pod.UID, o.pod.Spec.NodeName = "shop", "db", "pod-uid", "node1"
	o.pod.Spec.Volumes = []corev1.Volume{{Name: "data"}, {Name: "no-claim"}}
	o.pod.Spec.Volumes[0].PersistentVolumeClaim = &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "db-data"}
	return o
}

func TestWhichClaimsGetThePodsNode(t *testing.T) {
	ephemeral := func(o *objects) {
		o.pod.Spec.Volumes[0].VolumeSource = corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}
	}
	for name, c := range map[string]struct {
		change func(*objects)
		node   string
		err    error
	}{
		"pending":          {func(*objects) {}, "node1", kube.ErrWaiting},
		"bound":            {func(o *objects) { o.claim.Status.Phase = corev1.ClaimBound }, "", nil},
		"about to bind":    {func(o *objects) { o.claim.Spec.VolumeName = "pv" }, "", kube.ErrWaiting},
		"not made yet":     {func(o *objects) { o.claim.Name = "other" }, "", kube.ErrWaiting},
		"no class yet":     {func(o *objects) { o.claim.Spec.StorageClassName = nil }, "", kube.ErrWaiting},
		"for a static PV":  {func(o *objects) { o.claim.Spec.StorageClassName = new("") }, "", nil},
		"another driver's": {func(o *objects) { o.class.Provisioner = "other" }, "", kube.ErrWaiting},
		"its pod is going": {func(o *objects) { o.pod.DeletionTimestamp = new(metav1.Now()) }, "", nil},
		"an earlier pod's": {ephemeral, "", kube.ErrWaiting},
		"ephemeral": {func(o *objects) {
			ephemeral(o)
			o.claim.OwnerReferences = []metav1.OwnerReference{{UID: o.pod.UID, Controller: new(true)}}
		}, "node1", kube.ErrWaiting},
		"selected already": {func(o *objects) {
			o.claim.Annotations = map[string]string{pvinfo.SelectedNode: "node2"}
		}, "node2", kube.ErrWaiting},
	} {
		o := newObjects()
		c.change(o)
		client := kubetest.NewServer(t, &o.pod, &o.claim, &o.class).Client
		err := reconcile(t.Context(), client, &o.pod)
		claim, readErr := client.Claims("shop").Get(t.Context(), o.claim.Name)
		if node := claim.Annotations[pvinfo.SelectedNode]; readErr != nil || !errors.Is(err, c.err) || node != c.node {
			t.Errorf("%s: got node %q, with errors %v and %v", name, node, err, readErr)
		}
	}
}

func TestTheKubeletIsWokenOnlyForAPodThatWaited(t *testing.T) {
	for selectedFor, want := range map[string]string{"pod-uid": "true", "another": ""} {
		o := newObjects()
		o.claim.Status.Phase = corev1.ClaimBound
		o.claim.Annotations = map[string]string{v1alpha1.SelectedForAnnotation: selectedFor}
		client := kubetest.NewServer(t, &o.pod, &o.claim, &o.class).Client
		err := reconcile(t.Context(), client, &o.pod)
		pod, readErr := client.Pods("shop").Get(t.Context(), "db")
		if got := pod.Annotations[v1alpha1.ClaimsBoundAnnotation]; errors.Join(err, readErr) != nil || got != want {
			t.Errorf("selected for %s: got %q, with errors %v and %v", selectedFor, got, err, readErr)
		}
	}
}
