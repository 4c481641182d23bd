package lookup

import (
	"encoding/json"
	"maps"
	"net/http"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestAPodHasALevelOnlyIfAllItsContainersDo(t *testing.T) {
	var pods corev1.PodList
	testenv.Must(t, yaml.UnmarshalStrict([]byte(`items:
- {metadata: {uid: none}, spec: {containers: [{}]}}
- {metadata: {uid: pod}, spec: {securityContext: &level {seLinuxOptions: {level: "s0:c1,c2"}}, containers: [{}, {}]}}
- {metadata: {uid: each}, spec: {containers: [{securityContext: *level}]}}
- {metadata: {uid: some}, spec: {initContainers: [{}], containers: [{securityContext: *level}]}}
- {metadata: {uid: overridden},
   spec: {securityContext: *level, containers: [{securityContext: {seLinuxOptions: {type: spc_t}}}]}}
`), &pods))
	got, err := Cluster{Client: kubetest.Client(t, kubetest.Object(&pods)), Node: "node1"}.PodLevels(t.Context())
	want := map[string]string{"none": "", "pod": "s0:c1,c2", "each": "s0:c1,c2", "some": "", "overridden": ""}
	if err != nil || !maps.Equal(got, want) {
		t.Errorf("got %q, want %q: %v", got, want, err)
	}
}

func TestWarnClaimReachesTheClaimThatThePVNames(t *testing.T) {
	v := &volume.Volume{Name: "pv", ID: "id"}
	var pv corev1.PersistentVolume
	testenv.Must(t, yaml.UnmarshalStrict([]byte(`{status: {phase: Bound},
  spec: {csi: {driver: localpath.csi, volumeHandle: id}, claimRef: {namespace: shop, name: data, uid: "7"}}}`), &pv))
	events := make(chan corev1.Event, 1)
	api := http.NewServeMux()
	api.Handle("GET /api/v1/persistentvolumes/pv", kubetest.Object(&pv))
	api.HandleFunc("POST /api/v1/namespaces/shop/events", func(w http.ResponseWriter, r *http.Request) {
		var event corev1.Event
		_ = json.NewDecoder(r.Body).Decode(&event)
		events <- event
		kubetest.Object(&event)(w, r)
	})
	cluster := Cluster{Client: kubetest.Client(t, api)}
	testenv.Must(t, cluster.WarnClaim(t.Context(), v, volume.EventSELinuxConflict, "text"))
	if event := <-events; event.InvolvedObject.UID != "7" || event.Reason != volume.EventSELinuxConflict {
		t.Errorf("the event is %+v", event)
	}
}

func TestRunning(t *testing.T) {
	api := http.NewServeMux()
	for name, status := range map[string]corev1.ConditionStatus{
		"ready": corev1.ConditionTrue, "silent": corev1.ConditionUnknown,
	} {
		api.Handle("GET /api/v1/nodes/"+name, kubetest.Object(&corev1.Node{
			Status: corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: status}}},
		}))
	}
	api.HandleFunc("GET /api/v1/nodes/unknown", func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusServiceUnavailable)
	})
	pvs := &corev1.PersistentVolumeList{Items: []corev1.PersistentVolume{{}}}
	pvs.Items[0].Spec.NodeAffinity = pvinfo.Affinity("deleted-with-pvs")
	api.Handle("GET /api/v1/persistentvolumes", kubetest.Object(pvs))
	running := Running(kubetest.Client(t, api))
	for name, want := range map[string]bool{
		"ready": true, "unknown": true, "silent": true, "deleted-with-pvs": true, "deleted": false, "no/name": false,
	} {
		if got := running(name); got != want {
			t.Errorf("%s: got %v, want %v", name, got, want)
		}
	}
}
