// Package pvinfo reads PersistentVolumes: which volume a PV leads to, on which node, and after which moves.
package pvinfo

import (
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// SelectedNode is the annotation that names the node on which a claim is to be provisioned.
const SelectedNode = "volume.kubernetes.io/selected-node"

// LocalPathNode is the annotation by which local-path names the node of a PV.
const LocalPathNode = "local.path.provisioner/selected-node"

// ID is the volume that a PV of this driver names. It is empty for any other PV.
func ID(pv *corev1.PersistentVolume) volume.ID {
	if pv.Spec.CSI == nil || pv.Spec.CSI.Driver != volume.DriverName {
		return ""
	}
	return volume.ID(pv.Spec.CSI.VolumeHandle)
}

// Path is the host path of a PV of this driver, or of a hostPath or local one.
func Path(pv *corev1.PersistentVolume) string {
	switch {
	case ID(pv) != "":
		return pv.Spec.CSI.VolumeAttributes["path"]
	case pv.Spec.HostPath != nil:
		return pv.Spec.HostPath.Path
	case pv.Spec.Local != nil:
		return pv.Spec.Local.Path
	}
	return ""
}

// Claim is the claim that a PV is, was or will be bound to.
func Claim(pv *corev1.PersistentVolume) volume.Claim {
	if pv.Spec.ClaimRef == nil {
		return volume.Claim{}
	}
	return volume.Claim{Namespace: pv.Spec.ClaimRef.Namespace, Name: pv.Spec.ClaimRef.Name}
}

// IsBlock reports whether a PV is a raw device.
func IsBlock(pv *corev1.PersistentVolume) bool {
	return ptr.Deref(pv.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock
}

// Pinned reports whether a PV has a node affinity.
func Pinned(pv *corev1.PersistentVolume) bool {
	return pv.Spec.NodeAffinity != nil && pv.Spec.NodeAffinity.Required != nil
}

// Allows reports whether the scheduler would let a PV be used on a node.
func Allows(pv *corev1.PersistentVolume, node *corev1.Node) bool {
	if !Pinned(pv) {
		return true
	}
	// A term that cannot be parsed matches nothing.
	matches, _ := nodeaffinity.NewLazyErrorNodeSelector(pv.Spec.NodeAffinity.Required).Match(node)
	return matches
}

// Values lists the values that a PV's affinity asks for, under whatever key.
func Values(pv *corev1.PersistentVolume) (values []string) {
	if !Pinned(pv) {
		return nil
	}
	for _, term := range pv.Spec.NodeAffinity.Required.NodeSelectorTerms {
		for _, rule := range slices.Concat(term.MatchExpressions, term.MatchFields) {
			if rule.Operator == corev1.NodeSelectorOpIn {
				values = append(values, rule.Values...)
			}
		}
	}
	return values
}

// Affinity pins a PV of this driver to a node.
func Affinity(node string) *corev1.VolumeNodeAffinity {
	return &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
		MatchExpressions: []corev1.NodeSelectorRequirement{
			{Key: volume.TopologyKey, Operator: corev1.NodeSelectorOpIn, Values: []string{volume.TopologyValue(node)}},
		},
	}}}}
}

// Index finds the nodes of this driver's PVs.
type Index struct {
	nodes   []corev1.Node
	byValue map[string]*corev1.Node
}

// NewIndex indexes the cluster's nodes.
func NewIndex(nodes []corev1.Node) Index {
	index := Index{nodes: nodes, byValue: map[string]*corev1.Node{}}
	for i := range nodes {
		// By name, since a Node that has registered again lacks our label until the driver starts there.
		index.byValue[volume.TopologyValue(nodes[i].Name)] = &nodes[i]
	}
	return index
}

// Node is the node of one of this driver's PVs. For one that is not in the cluster it gives nil, and the best name
// there is. A shared PV has neither.
func (index Index) Node(pv *corev1.PersistentVolume) (node *corev1.Node, name string) {
	if !Pinned(pv) || Shared(pv) {
		return nil, ""
	}
	if value := PinnedTo(pv); value != "" {
		if node := index.byValue[value]; node != nil {
			return node, node.Name
		}
		return nil, value
	}
	for i := range index.nodes { // a PV written by hand may use another label
		if Allows(pv, &index.nodes[i]) {
			return &index.nodes[i], index.nodes[i].Name
		}
	}
	if values := Values(pv); len(values) > 0 {
		name = values[0]
	}
	return nil, name
}

// PinnedTo is the volume.TopologyValue of the node that a PV's affinity names, or empty if it names none.
func PinnedTo(pv *corev1.PersistentVolume) string {
	if !Pinned(pv) {
		return ""
	}
	for _, term := range pv.Spec.NodeAffinity.Required.NodeSelectorTerms {
		for _, rule := range term.MatchExpressions {
			if rule.Key == volume.TopologyKey && rule.Operator == corev1.NodeSelectorOpIn && len(rule.Values) == 1 {
				return rule.Values[0]
			}
		}
	}
	return ""
}

// Overlap reports whether two paths are one, or either holds the other. An empty path overlaps none.
func Overlap(a, b string) bool { return Within(a, b) || Within(b, a) }

// Within reports whether a path is a directory or lies in it. An empty path lies in none, and holds none.
func Within(p, directory string) bool {
	return p != "" && directory != "" &&
		strings.HasPrefix(path.Join("/", p)+"/", strings.TrimSuffix(path.Join("/", directory), "/")+"/")
}

// MayBeOn reports whether a PV's data can be on a node. It also knows the ways in which local-path has named nodes.
func MayBeOn(pv *corev1.PersistentVolume, node *corev1.Node) bool {
	return Names(pv, node.Name) || Allows(pv, node)
}

// Names reports whether a PV names a node outright, whatever that node's labels are.
func Names(pv *corev1.PersistentVolume, node string) bool {
	values := Values(pv) // old versions of local-path put the node's name under the hostname label
	return pv.Annotations[LocalPathNode] == node || slices.Contains(values, node) ||
		slices.Contains(values, volume.TopologyValue(node))
}

const maxPredecessors = 8

// Succeeds reports whether committed moves have led from a volume to this PV. A node that was away goes by that.
func Succeeds(pv *corev1.PersistentVolume, id volume.ID) bool {
	return slices.Contains(strings.Fields(pv.Annotations[v1alpha1.MovedFromAnnotation]), string(id)) ||
		slices.Contains(FailedOverFrom(pv), id)
}

// MarkSuccessor makes Succeeds true.
func MarkSuccessor(pv *corev1.PersistentVolume, id volume.ID) {
	remember(&pv.ObjectMeta, v1alpha1.MovedFromAnnotation, id)
}
