//go:build e2e

package e2e

import (
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestGrowthUnderAWritingPodAndPastTheDisk(t *testing.T) {
	s := parallel(t)
	node := bootWithDisk(s, "4G")
	class := s.CreateClass(harness.Parameters(map[string]string{"sizeLimit": "hard", "fstype": "xfs"}))
	s.CreateClaim("data", harness.Class(class), harness.Size("1Gi"))
	before := s.RunPod("data", harness.Mount("data"), harness.On(node),
		harness.Script(`n=0; while :; do n=$((n + 1)); echo $n >>/data/lines; sleep 0.1; done`))
	volume := s.WaitVolume("data")
	lines := func() int64 {
		return number(s,
			s.Exec("data", `awk '$1 != NR {print "line " NR " is " $1; exit 1} END {print NR}' /data/lines`))
	}
	between(t, "the size that df shows", dfSize(s, "data", "/data"), 1000*mebibyte, 1024*mebibyte)

	grow(t, s, "data", "2Gi")
	between(t, "the size that df shows after growth", dfSize(s, "data", "/data"), 2000*mebibyte, 2048*mebibyte)
	written := lines()
	waitBetween(s, "the count of lines", func() (float64, error) {
		return float64(lines()), nil
	}, float64(written+1), 1e9)
	after := s.Pod("data")
	equal(t, "the pod's container", harness.Container(after, "main").ContainerID,
		harness.Container(before, "main").ContainerID)
	equal(t, "the annotation that woke the kubelet", after.Annotations["localpath.csi/growing"], "data=2Gi")

	s.Request("data", "100Gi")
	message := s.WaitEvent("data", "VolumeResizeFailed", "OutOfRange", harness.DefaultDisk, "not 100Gi",
		"lower the claim's request")
	s.DeletePod("data")
	s.RunPod("data", harness.Mount("data"), harness.Tolerate(node))
	between(t, "the lines in a new pod", lines(), written, 1e9)
	between(t, "the size that df shows after a refusal", dfSize(s, "data", "/data"), 2000*mebibyte, 2048*mebibyte)
	equal(t, "the PV's size after a refusal", s.WaitBound("data").Spec.Capacity.Storage().String(), "2Gi")

	withdrawGrowth(t, s, "data", message, node)
	grow(t, s, "data", "2560Mi")
	between(t, "the lines after a lower request", lines(), written, 1e9)
	between(t, "the size that df shows after a lower request", dfSize(s, "data", "/data"), 2500*mebibyte, 2560*mebibyte)
	for _, condition := range s.Claim("data").Status.Conditions {
		if condition.Type != "Unused" { // Kubernetes 1.37 gives that to every claim
			t.Errorf("the claim is left with the condition %v", condition)
		}
	}
	erase(s, "data", volume)
	waitNoLoops(s, node)
}

func TestSoftVolumeGrowsToAnySize(t *testing.T) {
	s := parallel(t)
	node := s.SharedNodes(1)[0]
	writer := startWriter(s, "data", node)
	grow(t, s, "data", "500Ti")
	waitDriverMetric(s, node, "localpath_volume_size_bytes", 500<<40, label("claim_namespace", s.Namespace),
		label("claim", "data"))
	writer.checkUndisturbed(t)
}

// grow only logs the time: BenchmarkClusterGrowth holds it against its target.
func grow(t *testing.T, s *harness.Scenario, claim, size string) {
	t.Helper()
	start := time.Now()
	s.Request(claim, size)
	s.WaitSize(claim, size)
	t.Logf("%s grew to %s in %v", claim, size, time.Since(start).Round(100*time.Millisecond))
}

func waitDriverMetric(s *harness.Scenario, node *harness.Node, name string, want float64, labels ...string) {
	waitBetween(s, name, func() (float64, error) { return node.DriverMetric(name, labels...) }, want, want)
}
