//go:build e2e

package e2e

import (
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// withdrawGrowth follows the message of a refused growth, so that the claim can ask for a lower size.
// The claim's pod has the claim's name, and is started again if it had to stop.
func withdrawGrowth(t *testing.T, s *harness.Scenario, claim, message string, node *harness.Node) {
	t.Helper()
	commands := regexp.MustCompile("`(kubectl [^`]+)`").FindStringSubmatch(message)
	pv := s.WaitBound(claim)
	_, err := s.Kubectl("--namespace", s.Namespace, "patch", "pvc", claim, "--dry-run=server",
		`--patch={"spec": {"resources": {"requests": {"storage": "50Gi"}}}}`)
	if canLower := err == nil; canLower != (commands == nil) {
		t.Fatalf("lowering the request gives the error %v, but the message is: %s", err, message)
	}
	if commands == nil {
		return
	}
	t.Log(message)
	s.DeletePod(claim)
	for command := range strings.SplitSeq(commands[1], " && ") {
		args := strings.Fields(strings.ReplaceAll(command, "'", ""))[1:]
		if args[0] == "localpath" {
			_, err := s.Plugin(args[1:]...)
			s.Must(err)
		} else {
			kubectl(s, args...)
		}
	}
	after := s.WaitBound(claim)
	equal(t, "the claim's PV", after.UID, pv.UID)
	equal(t, "its reclaim policy", after.Spec.PersistentVolumeReclaimPolicy, corev1.PersistentVolumeReclaimDelete)
	equal(t, "the claim's request", s.Claim(claim).Spec.Resources.Requests.Storage().String(),
		pv.Spec.Capacity.Storage().String())
	s.RunPod(claim, harness.Mount(claim), harness.Tolerate(node))
}
