package moveplan

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

// world is nodes a, b and c, with 100, 100 and 90 bytes of room, and namespace shop.
type world struct {
	t       *testing.T
	objects []runtime.Object
	nodes   map[string]*corev1.Node
	held    map[string]*nodeapi.Inventory
	room    map[string]int64 // a node that has no entry does not answer
	api     *kubetest.Server
}

func newWorld(t *testing.T) *world {
	w := &world{
		t: t, nodes: map[string]*corev1.Node{}, held: map[string]*nodeapi.Inventory{}, room: map[string]int64{
			"a": 100, "b": 100, "c": 90,
		},
	}
	for name := range w.room {
		node := &corev1.Node{
			ObjectMeta: metav1.ObjectMeta{
				Name: name, Labels: map[string]string{volume.TopologyKey: name, "host": name},
			},
		}
		node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
		node.Status.Allocatable = corev1.ResourceList{corev1.ResourcePods: resource.MustParse("110")}
		w.objects, w.nodes[name], w.held[name] = append(w.objects, node), node, &nodeapi.Inventory{}
	}
	return w
}

func (w *world) Drivers(context.Context) (map[string]*corev1.Pod, error) { return nil, nil }

func (w *world) Run(_ context.Context, node string, stdin, answer any, _ ...string) error {
	room, answers := w.room[node]
	if !answers {
		return errors.New("the driver is not running there")
	}
	var said any = w.held[node]
	if kinds, asked := stdin.([]nodeapi.VolumeKind); asked {
		said = slices.Repeat([]nodeapi.KindCapacity{{Disks: []nodeapi.DiskCapacity{{Disk: "/disk", Room: room}}}},
			len(kinds))
	}
	text, err := json.Marshal(said)
	return errors.Join(err, json.Unmarshal(text, answer))
}

func meta(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: "shop", Name: name, UID: types.UID(name)}
}

func ownedBy(kind, name string) []metav1.OwnerReference {
	return []metav1.OwnerReference{{Kind: kind, Name: name, Controller: new(true)}}
}

// claim makes a bound, soft claim of size 60. Its record is the last of its node's.
func (w *world) claim(name, node string, used int64) (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume) {
	claim, id := &corev1.PersistentVolumeClaim{ObjectMeta: meta(name)}, volume.NewID(volume.NewDiskID(), "pv-"+name)
	pv := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: "pv-" + name}, Status: corev1.PersistentVolumeStatus{
			Phase: corev1.VolumeBound,
		},
	}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: volume.DriverName, VolumeHandle: string(id)}
	pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: "shop", Name: name, UID: claim.UID}
	pv.Spec.NodeAffinity, claim.Spec.VolumeName = pvinfo.Affinity(node), pv.Name
	w.held[node].Volumes = append(w.held[node].Volumes,
		nodeapi.Volume{ID: id, Name: pv.Name, Backend: volume.Dir, Size: 60, Used: used})
	w.objects = append(w.objects, claim, pv)
	return claim, pv
}

// pod makes one of a ReplicaSet, and any of its claims that are new, on node a.
func (w *world) pod(name string, claims ...string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: meta(name), Spec: corev1.PodSpec{NodeName: "a"}}
	pod.OwnerReferences, pod.Labels = ownedBy("ReplicaSet", name), map[string]string{"name": name}
	for _, claim := range claims {
		if !slices.ContainsFunc(w.objects, func(o runtime.Object) bool {
			known, is := o.(*corev1.PersistentVolumeClaim)
			return is && known.Name == claim
		}) {
			w.claim(claim, "a", 1)
		}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{VolumeSource: corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim},
		}})
	}
	w.objects = append(w.objects, pod)
	return pod
}

// cluster takes the objects as they are at its first call.
func (w *world) cluster() inventory.Cluster {
	if w.api == nil {
		w.api = kubetest.NewServer(w.t, w.objects...)
	}
	return inventory.Cluster{
		Kube: kubernetes.NewForConfigOrDie(w.api.Config), API: w.api.Client, Nodes: w, Timeout: time.Minute,
	}
}

func toNode(node string, claims ...string) placement.Request {
	r := placement.Request{To: node}
	for _, name := range claims {
		r.Claims = append(r.Claims, volume.Claim{Namespace: "shop", Name: name})
	}
	return r
}

// wants checks a plan's steps, each as in "planned a>b x y", and that these words are among all that it says.
func (w *world) wants(r placement.Request, steps string, words ...string) *placement.Plan {
	w.t.Helper()
	plan, err := Make(w.t.Context(), w.cluster(), r)
	got, said := []string{"error"}, fmt.Sprint(err)
	if err == nil {
		got, said = nil, fmt.Sprint(plan.Notes)
		for _, step := range plan.Steps {
			got = append(got, fmt.Sprintf("%s %s>%s %s", step.State, step.From, step.To,
				strings.NewReplacer("shop/", "", "[", "", "]", "").Replace(fmt.Sprint(step.Volumes))))
			said += fmt.Sprint(step.Pods, step.Reasons, step.Warnings)
		}
	}
	if strings.Join(got, "; ") != steps || slices.ContainsFunc(words, func(word string) bool {
		return !strings.Contains(said, word)
	}) {
		w.t.Errorf("got %q, which says %s; want %q with %q", got, said, steps, words)
	}
	return plan
}

func rule(name string) []corev1.PodAffinityTerm {
	return []corev1.PodAffinityTerm{
		{TopologyKey: "host", LabelSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"name": name}}},
	}
}

func avoids(name string) *corev1.Affinity {
	return &corev1.Affinity{
		PodAntiAffinity: &corev1.PodAntiAffinity{RequiredDuringSchedulingIgnoredDuringExecution: rule(name)},
	}
}

func seeks(name string) *corev1.Affinity {
	return &corev1.Affinity{
		PodAffinity: &corev1.PodAffinity{RequiredDuringSchedulingIgnoredDuringExecution: rule(name)},
	}
}
