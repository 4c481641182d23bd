package autoscale

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	hostname     = corev1.LabelHostname
	instanceType = corev1.LabelInstanceTypeStable
	pool         = "cloud.google.com/gke-nodepool"
	unlimited    = volume.Unlimited
)

var now = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

func aged(name string, age time.Duration) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: name, CreationTimestamp: metav1.NewTime(now.Add(-age))}
}

// withWaitingClaim is a cluster with one old node, which is full.
func withWaitingClaim() *clusterState {
	s := &clusterState{
		now: now,
		classes: []*storagev1.StorageClass{{
			ObjectMeta: aged("hard", 0), Provisioner: volume.DriverName,
			VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer),
		}},
		claims: []*corev1.PersistentVolumeClaim{{ObjectMeta: aged("data", time.Minute)}},
	}
	s.claims[0].Spec.StorageClassName = new("hard")
	s.addNode("old", 48*time.Hour, 0, labels.Set{instanceType: "small"})
	return s
}

// addNode takes a negative room for a node that has published none.
func (s *clusterState) addNode(name string, age time.Duration, room int64, set labels.Set) {
	node := &corev1.Node{ObjectMeta: aged(name, age)}
	node.Labels = labels.Merge(set, labels.Set{hostname: name})
	s.nodes = append(s.nodes, trimNode(node))
	if room >= 0 {
		published := newCapacity("hard", room, nil)
		published.NodeTopology.MatchLabels = labels.Set{volume.TopologyKey: name}
		s.capacities = append(s.capacities, published)
	}
}

func (s *clusterState) addVolume(node string) {
	pv := &corev1.PersistentVolume{}
	pv.Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{
		NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchExpressions: []corev1.NodeSelectorRequirement{
			{Key: volume.TopologyKey, Operator: corev1.NodeSelectorOpIn, Values: []string{node}},
		}}},
	}}
	s.volumes = append(s.volumes, trimVolume(pv))
}

func TestRoomOfTemplates(t *testing.T) {
	s := withWaitingClaim()
	s.addNode("empty", time.Minute, 100, labels.Set{instanceType: "medium"})
	s.addNode("emptier", time.Minute, 120, labels.Set{instanceType: "medium"})
	s.addNode("starting", time.Minute, -1, labels.Set{instanceType: "large", pool: "web"})
	s.addNode("filled", time.Minute, 3, labels.Set{instanceType: "large", pool: "db"})
	s.addVolume("filled")
	s.addNode("bare", time.Minute, 50, nil)
	s.addNode("excluded", 20*time.Minute, -1, labels.Set{instanceType: "gpu"})
	s.addNode("full", 20*time.Minute, -1, labels.Set{instanceType: "tiny", volume.TopologyKey: "full"})

	for name, c := range map[string]struct {
		node labels.Set
		want int64
	}{
		"a copy of a full node": {
			labels.Set{hostname: "t", instanceType: "small", volume.TopologyKey: "old"}, unlimited,
		},
		"a group with no node":           {labels.Set{hostname: "t", instanceType: "huge"}, unlimited},
		"a group with empty new nodes":   {labels.Set{hostname: "t", instanceType: "medium"}, 120},
		"a group whose driver is absent": {labels.Set{hostname: "t", instanceType: "large", pool: "web"}, 0},
		"a group whose new node is used": {labels.Set{hostname: "t", instanceType: "large", pool: "db"}, unlimited},
		"a group with an excluded node":  {labels.Set{hostname: "t", instanceType: "gpu"}, unlimited},
		"a group whose node has no room": {labels.Set{hostname: "t", instanceType: "tiny"}, 0},
		"nodes with no group":            {labels.Set{hostname: "t"}, 50},
		"a real node that is full":       {s.nodes[0].Labels, 0},
		"a real node with no driver":     {s.nodes[3].Labels, 0},
		"a real node with no hostname":   {labels.Set{instanceType: "huge"}, 0},
	} {
		var got int64
		for _, capacity := range s.templateCapacities() {
			selector, err := metav1.LabelSelectorAsSelector(capacity.NodeTopology)
			if err != nil {
				t.Fatal(err)
			}
			if selector.Matches(c.node) {
				got = max(got, capacity.MaximumVolumeSize.Value())
			}
		}
		if got != c.want {
			t.Errorf("%s: got room for %d, want %d", name, got, c.want)
		}
	}
}

func TestOnlyAWaitingClaimGetsCapacityPublished(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*corev1.PersistentVolumeClaim, *storagev1.StorageClass)
		want   int
	}{
		"waiting": {func(*corev1.PersistentVolumeClaim, *storagev1.StorageClass) {}, 1},
		"new": {func(c *corev1.PersistentVolumeClaim, _ *storagev1.StorageClass) {
			c.ObjectMeta = aged("data", 0)
		}, 0},
		"bound": {func(c *corev1.PersistentVolumeClaim, _ *storagev1.StorageClass) { c.Spec.VolumeName = "pv" }, 0},
		"placed": {func(c *corev1.PersistentVolumeClaim, _ *storagev1.StorageClass) {
			c.Annotations = map[string]string{pvinfo.SelectedNode: "old"}
		}, 0},
		"another driver's": {func(_ *corev1.PersistentVolumeClaim, c *storagev1.StorageClass) {
			c.Provisioner = "other"
		}, 0},
		"immediate": {func(_ *corev1.PersistentVolumeClaim, c *storagev1.StorageClass) {
			c.VolumeBindingMode = new(storagev1.VolumeBindingImmediate)
		}, 0},
	} {
		s := withWaitingClaim()
		c.change(s.claims[0], s.classes[0])
		s.claims[0] = trimClaim(s.claims[0])
		if got := len(s.templateCapacities()); got != c.want {
			t.Errorf("%s: got %d objects, want %d", name, got, c.want)
		}
	}
}
