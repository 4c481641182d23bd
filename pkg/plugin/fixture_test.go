package plugin

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/history"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

// fixture is nodes a and b. Pod db-0 on b uses the claims data and wal, which were captured together at 1 and 2
// o'clock. At 3 only data got its point.
type fixture struct {
	*app
	t       *testing.T
	client  *fake.Clientset
	api     *kubetest.Server
	printed bytes.Buffer

	points  map[string][]volume.Point
	problem string
	damage  []string
	held    nodeapi.Inventory
	trash   []nodeapi.Trashed
	shared  nodeapi.Shared
	down    string // a node
	bare    string // a node that holds nothing
	result  nodeapi.TaskResult
	refusal string
	unused  bool   // the claims, so a Replace does not report that it waits
	cut     bool   // the connection, before the result
	prepare func() // runs while the node prepares a task's data

	asked []string // the nodes that listed points
	tasks []nodeapi.Task
}

func shop(name string) volume.Claim { return volume.Claim{Namespace: "shop", Name: name} }

func point(claim string, hour int) volume.Point {
	return volume.Point{
		ID: fmt.Sprintf("%d%x", hour, claim+"...."), Time: time.Date(2026, 3, 1, hour, 0, 0, 5e8, time.UTC),
		Claim: shop(claim), Group: []string{"data", "wal"}, Cluster: "here", Size: 1 << 30, Bytes: 512 << 20,
		Added: 12 << 20,
	}
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{t: t, api: kubetest.NewServer(t), prepare: func() {}, points: map[string][]volume.Point{
		"data": {point("data", 1), point("data", 2), point("data", 3)}, "wal": {point("wal", 1), point("wal", 2)},
	}}
	f.client = fake.NewSimpleClientset(&corev1.Namespace{
		ObjectMeta: metav1.ObjectMeta{Name: metav1.NamespaceSystem, UID: "here"},
	})
	for _, name := range []string{"a", "b"} {
		f.add(&corev1.Node{ObjectMeta: metav1.ObjectMeta{
			Name: name, Labels: map[string]string{volume.TopologyKey: name},
		}, Status: corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: "True"}}}})
	}
	f.addClaim("data", "b")
	f.addClaim("wal", "b")
	f.addPod("db-0", "b", true)
	cluster := inventory.Cluster{Kube: f.client, API: f.api.Client, Nodes: f, Timeout: time.Hour}
	f.app = &app{
		out: &f.printed, errOut: &f.printed, yes: true, kube: f.client, cluster: cluster, namespace: "shop",
		history: history.Client{Cluster: cluster, Streamer: f},
	}
	return f
}

func (f *fixture) add(object runtime.Object) {
	if err := f.client.Tracker().Add(object); err != nil {
		f.t.Error(err)
	}
}

func (f *fixture) addClaim(name, node string) {
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv-" + name}}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: volume.DriverName, VolumeHandle: "id-" + name}
	pv.Spec.NodeAffinity, pv.Status.Phase = pvinfo.Affinity(node), corev1.VolumeBound
	pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: "shop", Name: name}
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name}}
	claim.Spec.VolumeName, claim.Status.Phase = pv.Name, corev1.ClaimBound
	f.add(pv)
	f.add(claim)
}

func (f *fixture) deleteClaim(name string) {
	core, ctx := f.client.CoreV1(), f.t.Context()
	if err := errors.Join(core.PersistentVolumeClaims("shop").Delete(ctx, name, metav1.DeleteOptions{}),
		core.PersistentVolumes().Delete(ctx, "pv-"+name, metav1.DeleteOptions{})); err != nil {
		f.t.Fatal(err)
	}
}

func (f *fixture) addPod(name, node string, controlled bool) {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, UID: types.UID(name)}}
	pod.OwnerReferences, pod.Spec.NodeName = []metav1.OwnerReference{{Controller: &controlled}}, node
	for _, claim := range []string{"data", "wal"} {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{VolumeSource: corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim},
		}})
	}
	f.add(pod)
}

func (f *fixture) pods() string {
	return strings.Join(names(f.client.CoreV1().Pods("shop").List(f.t.Context(), metav1.ListOptions{})), " ")
}

func (f *fixture) Drivers(context.Context) (map[string]*corev1.Pod, error) {
	pod := &corev1.Pod{Status: corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{
		{Name: nodeexec.Container, State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}},
	}}}
	return map[string]*corev1.Pod{"a": pod, "b": pod}, nil
}

func (f *fixture) Run(_ context.Context, node string, stdin, answer any, args ...string) error {
	if node == f.down {
		return errors.New("it is down")
	}
	said := map[string]any{
		"volumes": f.held, "trash": f.trash, "disks": []nodeapi.Disk{{State: nodeapi.DiskOnline, Free: 1 << 40}},
		"offers": []nodeapi.KindCapacity{{Disks: []nodeapi.DiskCapacity{{Room: 1 << 40}}}}, "shared": f.shared,
	}[args[0]]
	if node == f.bare && args[0] == "volumes" {
		said = nodeapi.Inventory{}
	}
	if q, isQuery := stdin.(nodeapi.PointsQuery); isQuery {
		var found []nodeapi.Points
		for name, points := range f.points {
			if q.Claim.Name == "" || q.Claim.Name == name {
				found = append(found, nodeapi.Points{
					Claim: shop(name), Points: points, Problem: f.problem, Damage: f.damage,
				})
			}
		}
		said, f.asked = found, append(f.asked, node)
	}
	text, err := json.Marshal(said)
	return errors.Join(err, json.Unmarshal(text, answer))
}

func (f *fixture) Stream(_ context.Context, _ string, stdin io.Reader, stdout io.Writer, _ ...string) ([]byte, error) {
	var task nodeapi.Task
	if err := json.NewDecoder(stdin).Decode(&task); err != nil {
		return nil, err
	}
	f.tasks = append(f.tasks, task)
	lines := json.NewEncoder(stdout)
	report := func(stage string) error {
		return lines.Encode(nodeapi.TaskLine{Progress: &nodeapi.Progress{Stage: stage, Total: 512 << 20}})
	}
	err := errors.Join(report(nodeapi.Reading), report(nodeapi.Reading))
	if f.prepare(); f.refusal != "" {
		return nil, &nodeexec.RefusalError{Message: f.refusal}
	}
	if f.cut {
		return nil, io.ErrUnexpectedEOF
	}
	if task.Replace != nil && !f.unused {
		err = errors.Join(err, report(nodeapi.Waiting), report(nodeapi.Waiting))
	}
	err = errors.Join(err, lines.Encode(nodeapi.TaskLine{Result: &f.result}))
	_, _ = io.Copy(io.Discard, stdin)
	return nil, err
}

// expect checks that what was printed, followed by the error, has these texts in order.
func (f *fixture) expect(err error, texts ...string) {
	f.t.Helper()
	all := fmt.Sprintf("%serror: %v", &f.printed, err)
	f.printed.Reset()
	f.t.Log("\n" + all)
	for _, text := range texts {
		var found bool
		if _, all, found = strings.Cut(all, text); !found {
			f.t.Fatalf("%q is missing", text)
		}
	}
}

const success = "error: <nil>"
