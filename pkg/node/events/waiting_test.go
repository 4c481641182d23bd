package events

import (
	"errors"
	"net/http"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

func (w *world) UnfitFor(volume.Class, string) error { return w.disk.Unfit }

func TestOnlyAClaimThatAnUnfitNodeHoldsUpIsTold(t *testing.T) {
	type scene struct {
		claim corev1.PersistentVolumeClaim
		class storagev1.StorageClass
		pod   *corev1.Pod
	}
	for name, c := range map[string]struct {
		change func(*scene)
		events int
	}{
		"its pod finds no node":      {func(*scene) {}, 1},
		"its pod is being scheduled": {func(s *scene) { s.pod.Status.Conditions = nil }, 0},
		"its pod is for other nodes": {func(s *scene) { s.pod.Spec.NodeSelector = map[string]string{"gpu": "yes"} }, 0},
		"it has no pod":              {func(s *scene) { s.pod.Spec.Volumes = nil }, 0},
		"it is another driver's":     {func(s *scene) { s.class.Provisioner = "other" }, 0},
		"it is Immediate, and old":   {func(s *scene) { s.class.VolumeBindingMode = nil }, 1},
		"it is Immediate, and new": {func(s *scene) {
			s.class.VolumeBindingMode, s.claim.CreationTimestamp = nil, metav1.NewTime(time.Now().Add(time.Hour))
		}, 0},
	} {
		pods := &corev1.PodList{Items: make([]corev1.Pod, 1)}
		s := scene{pod: &pods.Items[0], class: storagev1.StorageClass{
			Provisioner: volume.DriverName, VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer),
		}}
		s.claim.Namespace, s.claim.Name, s.claim.Spec.StorageClassName = "shop", "data", new("class")
		s.pod.Spec.Volumes = make([]corev1.Volume, 1)
		s.pod.Spec.Volumes[0].PersistentVolumeClaim = &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "data"}
		s.pod.Status.Conditions = []corev1.PodCondition{
			{Type: corev1.PodScheduled, Reason: corev1.PodReasonUnschedulable},
		}
		c.change(&s)

		w, api, node := &world{t: t}, http.NewServeMux(), &corev1.Node{}
		node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
		api.Handle("GET /apis/storage.k8s.io/v1/storageclasses/class", kubetest.Object(&s.class))
		api.Handle("GET /api/v1/namespaces/shop/pods", kubetest.Object(pods))
		api.Handle("GET /api/v1/nodes/{name}", kubetest.Object(node))
		api.HandleFunc("POST /api/v1/namespaces/{namespace}/events", w.createEvent)
		client := kubetest.Client(t, api)
		for _, node := range []string{"node1", "node2"} {
			w.disk.Unfit = &engine.UnfitError{Disk: "/disk", Node: node, Cause: "in memory"}
			err := (&Warner{client: client, node: node}).warnIfWaiting(t.Context(), w, &s.claim)
			if err != nil && !errors.Is(err, kube.ErrWaiting) {
				t.Fatal(err)
			}
		}
		if len(w.events) != c.events {
			t.Errorf("%s: got the events %v", name, w.events)
		}
	}
}
