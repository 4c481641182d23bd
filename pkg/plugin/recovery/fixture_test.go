package recovery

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
	"k8s.io/client-go/kubernetes/fake"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

// site is a cluster with the Ready nodes a and b. Its claims are in namespace shop.
type site struct {
	t       *testing.T
	objects []runtime.Object
	held    map[string][]*nodeapi.Volume // by the nodes that answer
	shared  nodeapi.Shared
	moving  []*corev1.PersistentVolume
	taken   volume.ID // by the last "assign"
}

func newSite(t *testing.T) *site {
	s := &site{t: t, held: map[string][]*nodeapi.Volume{"a": nil, "b": nil}}
	s.node("a", corev1.ConditionTrue)
	s.node("b", corev1.ConditionTrue)
	return s
}

func (s *site) node(name string, ready corev1.ConditionStatus) {
	s.objects = append(s.objects, &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{
			Name: name, Labels: map[string]string{volume.TopologyKey: volume.TopologyValue(name)},
		},
		Status: corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: ready}}},
	})
}

func newVolume(name, claim string) *nodeapi.Volume {
	return &nodeapi.Volume{
		ID: volume.NewID(volume.NewDiskID(), name), Name: name, Path: "/disk/" + name, Size: 1 << 20,
		Backend: volume.Dir,
		Claim:   volume.Claim{Namespace: "shop", Name: claim},
	}
}

// put gives a node a volume, and the caller that node's own copy of it.
func (s *site) put(node string, v *nodeapi.Volume) *nodeapi.Volume {
	v = new(*v)
	s.held[node] = append(s.held[node], v)
	return v
}

func size(bytes int64) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(bytes, resource.BinarySI)}
}

func (s *site) claim(name, pv string, phase corev1.PersistentVolumeClaimPhase) *corev1.PersistentVolumeClaim {
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, UID: types.UID("uid-" + name + pv)},
		Spec: corev1.PersistentVolumeClaimSpec{
			VolumeName: pv, Resources: corev1.VolumeResourceRequirements{Requests: size(1 << 20)},
		},
		Status: corev1.PersistentVolumeClaimStatus{Phase: phase, Capacity: size(1 << 20)},
	}
	s.objects = append(s.objects, claim)
	return claim
}

func (s *site) released(v *nodeapi.Volume, node string) *corev1.PersistentVolume {
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{
		Name: v.Name, UID: types.UID(v.ID),
	}, Spec: corev1.PersistentVolumeSpec{
		Capacity: size(v.Size), NodeAffinity: pvinfo.Affinity(node),
		PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete,
		ClaimRef: &corev1.ObjectReference{
			Namespace: "shop", Name: v.Claim.Name, UID: types.UID("uid-" + v.Claim.Name + v.Name),
		},
	}}
	pv.Spec.CSI, pv.Status.Phase = &corev1.CSIPersistentVolumeSource{
		Driver: volume.DriverName, VolumeHandle: string(v.ID),
	}, corev1.VolumeReleased
	s.objects = append(s.objects, pv)
	return pv
}

func (s *site) bound(v *nodeapi.Volume, node string) (*corev1.PersistentVolume, *corev1.PersistentVolumeClaim) {
	pv := s.released(v, node)
	pv.Status.Phase = corev1.VolumeBound
	return pv, s.claim(v.Claim.Name, v.Name, corev1.ClaimBound)
}

func (s *site) pod(name, claim, node string, phase corev1.PodPhase) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: "shop", Name: name, OwnerReferences: []metav1.OwnerReference{{Controller: new(true)}},
		},
	}
	pod.Spec.Volumes = []corev1.Volume{
		{
			VolumeSource: corev1.VolumeSource{
				PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim},
			},
		},
	}
	pod.Spec.NodeName, pod.Status.Phase = node, phase
	s.objects = append(s.objects, pod)
	return pod
}

func (s *site) Drivers(context.Context) (map[string]*corev1.Pod, error) { return nil, nil }

func (s *site) Run(_ context.Context, node string, _, answer any, args ...string) error {
	held, answers := s.held[node]
	if !answers {
		return errors.New("no answer")
	}
	if args[0] == "assign" {
		s.taken = volume.ID(args[1])
		return nil
	}
	var found nodeapi.Inventory
	for _, v := range held {
		switch v.Moving {
		case "", volume.Fenced:
			found.Volumes = append(found.Volumes, *v)
		case volume.Standby:
			found.Standbys = append(found.Standbys, *v)
		default:
			found.Arriving = append(found.Arriving, *v)
		}
	}
	text, _ := json.Marshal(map[string]any{
		"volumes": found, "disks": []nodeapi.Disk{{State: nodeapi.DiskOnline}}, "shared": s.shared,
	}[args[0]])
	return json.Unmarshal(text, answer)
}

func (s *site) cluster() (inventory.Cluster, *fake.Clientset) {
	client := fake.NewSimpleClientset(s.objects...)
	c := inventory.Cluster{Kube: client, API: kubetest.NewServer(s.t).Client, Nodes: s, Timeout: time.Minute}
	if len(s.moving) > 0 {
		if _, err := c.Moves().Begin(s.t.Context(),
			movestore.Spec{From: "a", To: "b", Volumes: s.moving}); err != nil {
			s.t.Fatal(err)
		}
	}
	return c, client
}

// plan gives a line for each item.
func (s *site) plan(names ...string) string {
	c, _ := s.cluster()
	p, err := PlanRecovery(s.t.Context(), c, Request{Namespace: "shop", Names: names})
	if err != nil {
		return "error: " + err.Error()
	}
	var lines []string
	for _, item := range p.Items {
		lines = append(lines,
			fmt.Sprintf("%s %s %v %s %s", item.Name, item.Action, item.Pods, item.Reason, item.Commands))
	}
	return strings.Join(slices.Concat(lines, p.Warnings), "\n")
}
