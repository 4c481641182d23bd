// Package autoscale publishes storage capacity for nodes that do not exist yet.
//
// Before the Cluster Autoscaler adds a node, it runs the scheduler's filters on a template of it. The template has a
// made-up hostname, and the topology label of the node that it was copied from, or none. Its room would thus be that
// of another node, or zero. So while a claim waits, its class gets capacity on every hostname that no real node has.
package autoscale

import (
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// Most claims get a node sooner than this, and then cost no writes.
	waitingDelay = 5 * time.Second
	// A node older than this says little of a new one.
	newNodeAge = time.Hour
	// A node that has no driver by this age gets none, and says nothing of those that do.
	driverStartTimeout = 10 * time.Minute
)

// groupLabels tell which nodes are alike. A node goes by the first that it has. Templates have them too.
var groupLabels = []string{
	"cloud.google.com/gke-nodepool", "eks.amazonaws.com/nodegroup", "kubernetes.azure.com/agentpool",
	corev1.LabelInstanceTypeStable,
}

// nodeGroup is the nodes with one value of a label. With no value, it is those that lack the label.
type nodeGroup struct{ label, value string }

func groupOf(node *corev1.Node) nodeGroup {
	for _, label := range groupLabels {
		if value := node.Labels[label]; value != "" {
			return nodeGroup{label, value}
		}
	}
	return nodeGroup{label: corev1.LabelInstanceTypeStable}
}

// rules gives a rule that selects the group, and one that selects all other nodes.
func (g nodeGroup) rules() (inside, outside metav1.LabelSelectorRequirement) {
	if g.value == "" {
		return rule(g.label, metav1.LabelSelectorOpDoesNotExist), rule(g.label, metav1.LabelSelectorOpExists)
	}
	return rule(g.label, metav1.LabelSelectorOpIn, g.value), rule(g.label, metav1.LabelSelectorOpNotIn, g.value)
}

func rule(key string, operator metav1.LabelSelectorOperator, values ...string) metav1.LabelSelectorRequirement {
	return metav1.LabelSelectorRequirement{Key: key, Operator: operator, Values: values}
}

// clusterState is what the capacity is worked out from.
type clusterState struct {
	now        time.Time
	nodes      []*corev1.Node
	classes    []*storagev1.StorageClass
	claims     []*corev1.PersistentVolumeClaim
	volumes    []*corev1.PersistentVolume
	capacities []*storagev1.CSIStorageCapacity
}

// templateCapacities gives the objects that should exist, with no metadata.
//
// A new node's room is unknown, so it is taken to be unlimited. But then a claim that fits no node would have nodes
// added without end. So where a group has a new node with no volumes, its next node is taken to have that one's room.
// That is zero until the driver there has published, which also keeps a second node from being added meanwhile.
func (s clusterState) templateCapacities() (wanted []*storagev1.CSIStorageCapacity) {
	classes := s.waitingClasses()
	if len(classes) == 0 {
		return nil
	}
	notReal, samples := s.notRealRules(), s.newEmptyNodes()
	groups := slices.SortedFunc(maps.Keys(samples), compareGroups)
	for _, class := range classes {
		room, others := s.roomByNode(class), slices.Clone(notReal)
		for _, group := range groups {
			inside, outside := group.rules()
			others = append(others, outside)
			var largest int64
			for _, node := range samples[group] {
				largest = max(largest, room[node])
			}
			if largest > 0 {
				wanted = append(wanted, newCapacity(class, largest, append(slices.Clone(notReal), inside)))
			}
		}
		wanted = append(wanted, newCapacity(class, volume.Unlimited, others))
	}
	return wanted
}

func compareGroups(a, b nodeGroup) int {
	return slices.Compare([]string{a.label, a.value}, []string{b.label, b.value})
}

func newCapacity(class string, bytes int64, rules []metav1.LabelSelectorRequirement) *storagev1.CSIStorageCapacity {
	size := resource.NewQuantity(bytes, resource.BinarySI)
	return &storagev1.CSIStorageCapacity{
		StorageClassName:  class,
		NodeTopology:      &metav1.LabelSelector{MatchExpressions: rules},
		Capacity:          size,
		MaximumVolumeSize: size,
	}
}

// waitingClasses names the driver's classes that have a claim which waits for the scheduler.
func (s clusterState) waitingClasses() (names []string) {
	waiting := map[string]bool{}
	for _, claim := range s.claims {
		if claim.Spec.StorageClassName != nil && s.now.Sub(claim.CreationTimestamp.Time) >= waitingDelay {
			waiting[*claim.Spec.StorageClassName] = true
		}
	}
	for _, class := range s.classes {
		delayed := ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingWaitForFirstConsumer
		if waiting[class.Name] && class.Provisioner == volume.DriverName && delayed {
			names = append(names, class.Name)
		}
	}
	return names
}

// notRealRules select no real node. They go by hostname, because a real node with no driver lacks the topology label
// just as a template may, and a claim that was sent there would never be served.
func (s clusterState) notRealRules() []metav1.LabelSelectorRequirement {
	var hostnames []string
	for _, node := range s.nodes {
		hostnames = append(hostnames, node.Labels[corev1.LabelHostname])
	}
	rules := []metav1.LabelSelectorRequirement{rule(corev1.LabelHostname, metav1.LabelSelectorOpExists)}
	if len(hostnames) > 0 {
		slices.Sort(hostnames)
		rules = append(rules, rule(corev1.LabelHostname, metav1.LabelSelectorOpNotIn, slices.Compact(hostnames)...))
	}
	return rules
}

// newEmptyNodes gives the topology values of the new nodes that have no volume.
func (s clusterState) newEmptyNodes() map[nodeGroup][]string {
	used := map[string]bool{}
	for _, pv := range s.volumes {
		used[pvinfo.PinnedTo(pv)] = true
	}
	found := map[nodeGroup][]string{}
	for _, node := range s.nodes {
		value, age := volume.TopologyValue(node.Name), s.now.Sub(node.CreationTimestamp.Time)
		hasDriver := node.Labels[volume.TopologyKey] != ""
		if !used[value] && age < newNodeAge && (hasDriver || age < driverStartTimeout) {
			group := groupOf(node)
			found[group] = append(found[group], value)
		}
	}
	return found
}

// roomByNode gives the largest volume of a class that each node has published room for, by topology value.
func (s clusterState) roomByNode(class string) map[string]int64 {
	room := map[string]int64{}
	for _, c := range s.capacities {
		if c.StorageClassName == class && c.NodeTopology != nil && c.MaximumVolumeSize != nil {
			room[c.NodeTopology.MatchLabels[volume.TopologyKey]] = c.MaximumVolumeSize.Value()
		}
	}
	return room
}
