//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestExamplePod(t *testing.T) {
	s := parallel(t)
	example := []string{"--namespace", s.Namespace, "--filename", s.Path("deploy/examples/pod.yaml")}
	kubectl(s, append(example, "apply")...)
	waitStarts(s, "hello", 1)
	volume := s.WaitVolume("hello")
	contains(t, "the file on the node", volume.ReadFile("starts"), "hello started at")

	kubectl(s, append(example, "delete")...)
	s.WaitErased(volume)
}

func TestExampleSnapshot(t *testing.T) {
	s := parallel(t)
	s.NeedSnapshots()
	example := func(verb, file string) {
		kubectl(s, verb, "--namespace", s.Namespace, "--filename", s.Path("deploy/examples/"+file))
	}
	example("apply", "pod.yaml")
	waitStarts(s, "hello", 1)
	example("apply", "snapshot.yaml")
	s.WaitRunning("restored")
	equal(t, "the restored file", s.Exec("restored", "cat /data/starts"), s.Exec("hello", "cat /data/starts"))
	example("delete", "snapshot.yaml")
}

func TestExampleStatefulSetKeepsEachReplicasFiles(t *testing.T) {
	s := parallel(t)
	kubectl(s, "--namespace", s.Namespace, "apply", "--filename", s.Path("deploy/examples/statefulset.yaml"))
	replicas := []string{"store-0", "store-1", "store-2"}
	volumes := map[string]harness.Volume{}
	nodesUsed := map[string]bool{}
	for _, pod := range replicas {
		waitStarts(s, pod, 1)
		volumes[pod] = s.WaitVolume("data-" + pod)
		nodesUsed[volumes[pod].Node.Name] = true
	}
	equal(t, "the number of nodes used", len(nodesUsed), min(len(replicas), len(s.SharedNodes(1))))

	scale := func(count string) {
		kubectl(s, "--namespace", s.Namespace, "scale", "statefulset/store", "--replicas", count)
	}
	scale("0")
	for _, pod := range replicas {
		s.Eventually(pod+" to go", func() error {
			return harness.Gone(s.Client.CoreV1().Pods(s.Namespace).Get(s.Ctx, pod, metav1.GetOptions{}))
		})
	}
	scale("3")
	for _, pod := range replicas {
		waitStarts(s, pod, 2)
		equal(t, "the node of "+pod, s.Pod(pod).Spec.NodeName, volumes[pod].Node.Name)
		equal(t, "the writers of the file of "+pod, s.Exec(pod, "cut -d' ' -f1 /data/starts"), pod+"\n"+pod)
	}

	kubectl(s, "--namespace", s.Namespace, "delete", "statefulset/store")
	kubectl(s, "--namespace", s.Namespace, "delete", "pvc", "--selector", "app=store")
	for _, volume := range volumes {
		s.WaitErased(volume)
	}
}

// waitStarts waits until an example's pod has logged this many starts of its own.
func waitStarts(s *harness.Scenario, pod string, want int) {
	s.WaitRunning(pod)
	s.Eventually(fmt.Sprintf("%s to log %d starts", pod, want), func() error {
		log, err := s.Kubectl("--namespace", s.Namespace, "logs", pod)
		if err == nil && strings.Count(log, pod+" started at") != want {
			return fmt.Errorf("its log is %q", log)
		}
		return err
	})
}
