package harness

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
)

// Node is a node as one scenario sees it.
type Node struct {
	Name     string
	Hostname string // its hostname label, which in the lab is also its name for tests/lab/cluster

	s         *Scenario
	inspector string  // outside the lab, the pod through which Run reaches it
	own       bool    // made by AddNode
	disks     []*Disk // made by NewDisk
}

// Node finds a node by name.
func (s *Scenario) Node(name string) *Node {
	s.t.Helper()
	if s.nodes[name] == nil {
		node, err := s.Client.CoreV1().Nodes().Get(s.Ctx, name, metav1.GetOptions{})
		s.Must(err)
		s.nodes[name] = &Node{Name: name, Hostname: node.Labels[corev1.LabelHostname], s: s}
	}
	return s.nodes[name]
}

// SharedNodes lists the nodes on which any pod may run. It skips the test if there are fewer than atLeast.
func (s *Scenario) SharedNodes(atLeast int) []*Node {
	s.t.Helper()
	list, err := s.Client.CoreV1().Nodes().List(s.Ctx, metav1.ListOptions{LabelSelector: TopologyKey})
	s.Must(err)
	var nodes []*Node
	for _, node := range list.Items {
		if !slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool {
			return t.Effect != corev1.TaintEffectPreferNoSchedule
		}) {
			nodes = append(nodes, s.Node(node.Name))
		}
	}
	if len(nodes) < atLeast {
		if s.lab != nil {
			s.t.Fatalf("the lab has %d nodes without a taint, want %d", len(nodes), atLeast)
		}
		s.t.Skipf("needs %d nodes without a taint, and the cluster has %d", atLeast, len(nodes))
	}
	return nodes
}

// Run runs a script with sh -e as root on the node, with args as $1 and so on, and returns its trimmed output.
// In the lab only /var, /opt, /srv and /run are the node's own: the rest is this machine's.
func (n *Node) Run(script string, args ...string) string {
	n.s.t.Helper()
	out, err := n.TryRun(script, args...)
	if err != nil {
		n.s.t.Fatalf("on %s: %s: %v", n.Name, strings.Join(append([]string{script}, args...), " "), err)
	}
	return out
}

// TryRun is Run for a script that may fail. The error holds what the script printed.
func (n *Node) TryRun(script string, args ...string) (string, error) {
	n.s.t.Helper()
	shell := append([]string{"sh", "-ec", script, "sh"}, args...)
	if n.s.lab != nil {
		return n.s.run("", append([]string{n.s.lab.script, "on", n.Hostname}, shell...)...)
	}
	if n.inspector == "" {
		n.inspector = "inspector-" + rand.String(5)
		n.s.RunPod(n.inspector, On(n), seeHost)
	}
	return n.s.TryExec(n.inspector, `PATH=/usr/sbin:/usr/bin:/sbin:/bin exec chroot /host "$@"`, shell...)
}

func seeHost(pod *corev1.Pod) {
	MountSource("host", corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/"}})(pod)
	container := &pod.Spec.Containers[0]
	container.VolumeMounts[0].MountPropagation = new(corev1.MountPropagationHostToContainer)
	container.SecurityContext = &corev1.SecurityContext{Privileged: new(true)}
}
