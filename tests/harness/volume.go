package harness

import (
	"fmt"
	"path"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Volume is one of the driver's PVs, and where its data is.
type Volume struct {
	PV   *corev1.PersistentVolume
	Node *Node  // the one node that the PV's affinity allows
	Path string // the directory or image on that node
}

// WaitVolume waits until a claim is bound to one of the driver's PVs.
func (s *Scenario) WaitVolume(claim string) Volume {
	s.t.Helper()
	pv := s.WaitBound(claim)
	if pv.Spec.CSI == nil || pv.Spec.CSI.Driver != DriverName || pv.Spec.CSI.VolumeAttributes["path"] == "" {
		s.t.Fatalf("claim %s is bound to %v, want a volume of %s with a path", claim,
			&pv.Spec.PersistentVolumeSource, DriverName)
	}
	value := pinnedTo(pv)
	if value == "" {
		s.t.Fatalf("PV %s has affinity %v, want one value of %s alone", pv.Name, pv.Spec.NodeAffinity, TopologyKey)
	}
	nodes, err := s.Client.CoreV1().Nodes().List(s.Ctx, metav1.ListOptions{LabelSelector: TopologyKey + "=" + value})
	s.Must(err)
	if len(nodes.Items) != 1 {
		s.t.Fatalf("%d nodes have the label %s=%s, want 1", len(nodes.Items), TopologyKey, value)
	}
	return Volume{PV: pv, Node: s.Node(nodes.Items[0].Name), Path: pv.Spec.CSI.VolumeAttributes["path"]}
}

// pinnedTo is the topology value that a PV's affinity consists of, or "" if it says anything else.
func pinnedTo(pv *corev1.PersistentVolume) string {
	if pv.Spec.NodeAffinity == nil || len(pv.Spec.NodeAffinity.Required.NodeSelectorTerms) != 1 {
		return ""
	}
	rules := pv.Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions
	if len(rules) != 1 || rules[0].Key != TopologyKey || rules[0].Operator != corev1.NodeSelectorOpIn ||
		len(rules[0].Values) != 1 {
		return ""
	}
	return rules[0].Values[0]
}

// Disk is the path of the disk that holds the volume, unless a pathPattern has nested it.
func (v Volume) Disk() string { return strings.TrimSuffix(path.Dir(v.Path), "/.localpath/images") }

// ReadFile reads a file of the volume from its node, past the driver's mounts.
func (v Volume) ReadFile(name string) string {
	v.Node.s.t.Helper()
	return v.Node.Run(`cat "$1"`, path.Join(v.Path, name))
}

// WaitErased waits until the PV is gone, and its disk holds no trace of it.
func (s *Scenario) WaitErased(v Volume) {
	s.t.Helper()
	s.Eventually("PV "+v.PV.Name+" to go", func() error {
		return Gone(s.Client.CoreV1().PersistentVolumes().Get(s.Ctx, v.PV.Name, metav1.GetOptions{}))
	})
	s.WaitNoTrace(v.Node, v.Disk(), v.PV.Name)
}

// WaitNoTrace waits until a disk has no directory, record or trash named for a PV.
func (s *Scenario) WaitNoTrace(node *Node, disk, pv string) {
	s.t.Helper()
	s.Eventually("the data of "+pv+" to go", func() error {
		if traces := node.Traces(disk, pv); traces != "" {
			return fmt.Errorf("%s still has:\n%s", node.Name, traces)
		}
		return nil
	})
}

// Traces lists, one a line, what is named for a PV on one of the node's disks.
func (n *Node) Traces(disk, pv string) string {
	n.s.t.Helper()
	return n.Run(`test -d "$1/.localpath"
		for entry in "$1"/*"$2"* "$1"/.localpath/*/*"$2"*; do [ ! -e "$entry" ] || echo "$entry"; done`, disk, pv)
}
