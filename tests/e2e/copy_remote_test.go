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

func TestCopiesOnAnotherNodeAreOfOneInstant(t *testing.T) {
	s := parallel(t)
	nodes := s.SharedNodes(2)
	writers := startRounds(t, s, nodes[0], softFiles, hardMapped, blockMapped)
	since := map[string]int{}
	for i := range writers {
		w := &writers[i]
		w.node, since[w.name] = nodes[1], w.now()
		w.copyAs(w.name+"-clone", harness.CloneOf(w.name))
	}
	for _, w := range writers {
		w.checkCopy(w.name+"-clone", since[w.name])
		equal(t, "the node of the clone of "+w.name, s.WaitVolume(w.name+"-clone").Node.Name, nodes[1].Name)
		w.waitPast(w.now())
	}
	raw := writers[2]
	s.TakeSnapshot(raw.name, raw.name)
	raw.copyAs("restored", harness.FromSnapshot(raw.name))
	raw.checkCopy("restored", since[raw.name])
	deletePods(s)
}

func apart(pod *corev1.Pod) {
	pod.Labels["app"] = "replica"
	pod.Spec.Affinity = &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{
		RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{{
			TopologyKey: corev1.LabelHostname, LabelSelector: &metav1.LabelSelector{
				MatchLabels: map[string]string{"app": "replica"},
			},
		}},
	}}
}

func TestOneSnapshotSeedsOtherNodes(t *testing.T) {
	s := parallel(t)
	other := s.SharedNodes(2)[0]
	home := s.AddNode(harness.NodeConfig{Name: s.Namespace + "." + strings.Repeat("long", 15) + ".example.com"})
	fill(s, "source", home, harness.Class(harness.SizedClass))
	s.Exec("source", plantTree, "source")
	tree := s.Exec("source", describeTree, "source")
	s.TakeSnapshot("snapshot", "source")

	// Three replicas with anti-affinity.
	classes := []string{harness.ShippedClass, harness.SizedClass, harness.SizedClass}
	for i, class := range classes {
		name := fmt.Sprint("replica-", i)
		s.CreateClaim(name, harness.Class(class), harness.FromSnapshot("snapshot"))
		s.CreatePod(name, harness.Mount(name), harness.Tolerate(home), apart)
	}
	used := map[string]bool{}
	for i := range classes {
		name := fmt.Sprint("replica-", i)
		used[s.WaitRunning(name).Spec.NodeName] = true
		equal(t, "the files of "+name, s.Exec(name, describeTree, name), tree)
	}
	equal(t, "the replicas' nodes", len(used), 3)

	// While the source's node is down, claims wait. It comes back with a new key.
	home.Kill()
	s.CreateClaim("abandoned", harness.FromSnapshot("snapshot"), harness.SelectedNode(other))
	s.CreateClaim("restored", harness.FromSnapshot("snapshot"))
	s.CreateClaim("clone", harness.CloneOf("source"))
	s.CreatePod("copies", harness.On(other), harness.Mount("restored"), harness.Mount("clone"))
	for _, name := range []string{"abandoned", "restored", "clone"} {
		t.Log(s.WaitEvent(name, "ProvisioningFailed", "the copy waits for its source", "cannot reach node "+home.Name))
		equal(t, "the phase of "+name, s.Claim(name).Status.Phase, corev1.ClaimPending)
	}
	asAdmin(t, s).explains("restored", "SourceNotReady", "cannot reach node "+home.Name)
	s.DeleteClaim("abandoned")
	home.Boot()
	s.WaitRunning("copies")
	for _, name := range []string{"restored", "clone"} {
		equal(t, "the files of "+name, s.Exec("copies", describeTree, name), tree)
	}
	s.DeleteSnapshot("snapshot") // no claim holds it any more
}
