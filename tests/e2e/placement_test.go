//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestVolumeFollowsNodeSelector(t *testing.T) {
	s := parallel(t)
	for i, node := range s.SharedNodes(2)[:2] {
		landsOn(t, s, fmt.Sprint("data", i), node, harness.On(node))
	}
}

func TestVolumeFollowsNodeAffinity(t *testing.T) {
	s := parallel(t)
	for i, node := range s.SharedNodes(2)[:2] {
		landsOn(t, s, fmt.Sprint("data", i), node, among(node))
	}
}

func TestVolumeFollowsPodAntiAffinity(t *testing.T) {
	s := parallel(t)
	nodes := s.SharedNodes(2)[:2]
	for i, avoided := range nodes {
		rival := fmt.Sprint("rival", i)
		s.RunPod(rival, harness.On(avoided))
		landsOn(t, s, fmt.Sprint("data", i), nodes[1-i], among(nodes...), func(pod *corev1.Pod) {
			pod.Spec.Affinity.PodAntiAffinity = &corev1.PodAntiAffinity{
				RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{{
					TopologyKey:   corev1.LabelHostname,
					LabelSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"name": rival}},
				}},
			}
		})
	}
}

func TestVolumeFollowsTolerationOfATaint(t *testing.T) {
	s := parallel(t)
	tainted := s.AddNode(harness.NodeConfig{})
	s.CreateClaim("intolerant")
	s.CreatePod("intolerant", harness.Mount("intolerant"), among(tainted))
	s.WaitEvent("intolerant", "FailedScheduling", "untolerated taint")

	landsOn(t, s, "tolerant", tainted, among(tainted), harness.Tolerate(tainted))
	equal(t, "the intolerant pod's claim", s.Claim("intolerant").Status.Phase, corev1.ClaimPending)
}

// Labels hold 63 characters, and the provisioner puts a prefix before the node's name in one of them.
func TestLongNodeNames(t *testing.T) {
	t.Parallel()
	for _, length := range []int{53, 63, 200} {
		t.Run(fmt.Sprint(length), func(t *testing.T) {
			s := parallel(t)
			name := (s.Namespace + strings.Repeat(".rack-seven", 20))[:length-1] + "x"
			node := s.AddNode(harness.NodeConfig{Name: name})
			volume := fill(s, "data", node)
			equal(t, "the volume's node", volume.Node.Name, name)
			equal(t, "the file on the node", volume.ReadFile("file"), "data")
			erase(s, "data", volume)
		})
	}
}

// landsOn runs a pod with a new claim, and checks that its volume is on one node and no other.
func landsOn(t *testing.T, s *harness.Scenario, name string, want *harness.Node, steering ...harness.PodOption) {
	t.Helper()
	s.CreateClaim(name)
	pod := s.RunPod(name, append(steering, harness.Mount(name))...)
	equal(t, "the pod's node", pod.Spec.NodeName, want.Name)
	s.Exec(name, `echo here >"/$1/file"`, name)

	volume := s.WaitVolume(name)
	equal(t, "the node in the PV's affinity", volume.Node.Name, want.Name)
	equal(t, "the file on that node", volume.ReadFile("file"), "here")
	for _, other := range s.SharedNodes(1) {
		if other != want {
			equal(t, "traces on "+other.Name, other.Traces(harness.DefaultDisk, volume.PV.Name), "")
		}
	}
}

// among gives a pod a node affinity for these nodes.
func among(nodes ...*harness.Node) harness.PodOption {
	rule := corev1.NodeSelectorRequirement{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn}
	for _, node := range nodes {
		rule.Values = append(rule.Values, node.Hostname)
	}
	return func(pod *corev1.Pod) {
		pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{
				NodeSelectorTerms: []corev1.NodeSelectorTerm{
					{MatchExpressions: []corev1.NodeSelectorRequirement{rule}},
				},
			},
		}}
	}
}
