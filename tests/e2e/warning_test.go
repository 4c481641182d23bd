//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// The driver looks for trouble every 5 s. Only waiting shows that it raises nothing more.
const twoPolls = 11 * time.Second

func TestOveruseAndAFullDiskWarnOnceEach(t *testing.T) {
	s := parallel(t)
	node := bootWithDisk(s, "256M")
	s.CreateClaim("small", harness.Size("10Mi"))
	s.CreateClaim("vast", harness.Size("500Gi"))
	s.RunPod("app", harness.Mount("small"), harness.Mount("vast"), harness.On(node))
	equal(t, "the size of a soft volume larger than its disk",
		s.WaitBound("vast").Spec.Capacity.Storage().String(), "500Gi")

	s.Exec("app", "dd if=/dev/zero of=/small/file bs=1M count=50 conv=fsync")
	s.WaitEvent("small", "VolumeOverSize", "more than its size of 10Mi")
	contains(t, "the claim's description", kubectl(s, "describe", "--namespace", s.Namespace, "pvc", "small"),
		"VolumeOverSize")
	fillDisk(t, node)
	waitWarnings(s, node, "DiskNearlyFull VolumeOverSize")
	contains(t, "the node's description", kubectl(s, "describe", "node", node.Name),
		"disk "+harness.DefaultDisk+" has only")
	waitNoCapacity(node)

	forgetWarnings(s, node)
	node.RestartDriver()
	waitDriverMetric(s, node, "localpath_volume_over_size", 1, label("claim", "small"))
	waitDriverMetric(s, node, "localpath_volume_over_size", 0, label("claim", "vast"))
	waitDriverMetric(s, node, "localpath_disk_nearly_full", 1, label("disk", harness.DefaultDisk))
	time.Sleep(twoPolls)
	equal(t, "warnings after a restart", len(warnings(s, node)), 0)

	node.Run(`rm "$1/filler"`, harness.DefaultDisk)
	node.WaitCapacity(harness.SizedClass, func(bytes int64) bool { return bytes > 64*mebibyte })
}

func TestOfflineDiskWarnsOnce(t *testing.T) {
	s := parallel(t)
	node := bootWithDisk(s, "256M")
	node.WaitCapacity(harness.SizedClass, func(bytes int64) bool {
		return bytes > 128*mebibyte && bytes < 256*mebibyte
	})

	node.Run(`umount --lazy "$1"`, harness.DefaultDisk)
	waitWarnings(s, node, "DiskOffline")
	contains(t, "the warning", warnings(s, node)[0].Message, "accept-disk "+harness.DefaultDisk)
	waitNoCapacity(node)

	forgetWarnings(s, node)
	node.RestartDriver()
	waitDriverMetric(s, node, "localpath_disk_state", 1, label("state", "offline"))
	time.Sleep(twoPolls)
	equal(t, "warnings after a restart", len(warnings(s, node)), 0)
}

func TestControllerHasNoRightsBeyondItsJob(t *testing.T) {
	s := parallel(t)
	for action, want := range map[authorizationv1.ResourceAttributes]bool{
		{Verb: "patch", Resource: "pods", Subresource: "status"}: true,
		{Verb: "patch", Resource: "pods"}:                        false,
		{Verb: "create", Resource: "pods"}:                       false,
		{Verb: "get", Resource: "secrets"}:                       false,
		{Verb: "patch", Resource: "nodes"}:                       false,
		{Verb: "delete", Resource: "persistentvolumeclaims"}:     false,
	} {
		review, err := s.Client.AuthorizationV1().SubjectAccessReviews().Create(s.Ctx,
			&authorizationv1.SubjectAccessReview{
				Spec: authorizationv1.SubjectAccessReviewSpec{
					User: "system:serviceaccount:" + harness.DriverNamespace + ":" +
						harness.ControllerName,
					ResourceAttributes: &action,
				},
			}, metav1.CreateOptions{})
		s.Must(err)
		equal(t, fmt.Sprintf("the right to %s %s/%s", action.Verb, action.Resource, action.Subresource),
			review.Status.Allowed, want)
	}
}

// warnings are the events that the node's driver has raised, in any namespace.
func warnings(s *harness.Scenario, node *harness.Node) []corev1.Event {
	events, err := s.Client.CoreV1().Events("").List(s.Ctx,
		metav1.ListOptions{FieldSelector: "type=Warning,source=" + harness.DriverName})
	s.Must(err)
	return slices.DeleteFunc(events.Items, func(event corev1.Event) bool { return event.Source.Host != node.Name })
}

func waitWarnings(s *harness.Scenario, node *harness.Node, want string) {
	s.Eventually("the warnings "+want, func() error {
		var reasons []string
		for _, event := range warnings(s, node) {
			reasons = append(reasons, slices.Repeat([]string{event.Reason}, int(event.Count))...)
		}
		if slices.Sort(reasons); strings.Join(reasons, " ") != want {
			return fmt.Errorf("they are %q", reasons)
		}
		return nil
	})
}

// forgetWarnings does what the API server does after an hour. It first checks that no warning came twice.
func forgetWarnings(s *harness.Scenario, node *harness.Node) {
	seen := map[string]bool{}
	for _, event := range warnings(s, node) {
		if seen[event.Reason] || event.Count != 1 {
			s.Must(fmt.Errorf("%s was raised more than once", event.Reason))
		}
		seen[event.Reason] = true
		s.Must(s.Client.CoreV1().Events(event.Namespace).Delete(s.Ctx, event.Name, metav1.DeleteOptions{}))
	}
}
