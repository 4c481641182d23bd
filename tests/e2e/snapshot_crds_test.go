//go:build e2e

package e2e

import (
	"maps"
	"strings"
	"sync"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestSnapshotCRDsComeAfterTheDriver(t *testing.T) {
	s := alone(t)
	s.NeedLab("it removes the snapshot CRDs")
	node := s.SharedNodes(1)[0]
	installCRDs := sync.OnceFunc(func() { s.Must(s.InstallSnapshotController()) })
	helm := func(args ...string) string { return s.Helm(append(args, "--namespace=kube-system")...) }
	s.Cleanup(func() {
		installCRDs()
		helm("uninstall", "localpath-csi", "--ignore-not-found", "--wait")
		s.Must(s.Apply(s.Manifest()))
		s.WaitRollout()
	})
	s.RemoveSnapshotController()

	kubectl(s, "apply", "--kustomize", s.Path("deploy"))
	s.WaitRollout()
	equal(t, "the containers of the plain manifest", len(node.DriverPod().Spec.Containers), 3)
	fill(s, "source", node)
	s.CreateClaim("clone", harness.CloneOf("source"), harness.SelectedNode(node))
	equal(t, "the clone's file", s.WaitVolume("clone").ReadFile("file"), "source")

	err := s.Apply(s.Manifest())
	if err == nil {
		t.Fatal("the manifest with snapshots applied without their CRDs")
	}
	contains(t, "the kind in the error", strings.ToLower(err.Error()), "volumesnapshotclass")
	release := []string{"localpath-csi", s.Path("deploy/chart"), "--server-side=false", "--set=snapshots.enabled=true"}
	notes := helm(append([]string{"install", "--take-ownership"}, release...)...)
	contains(t, "Helm's notes", notes, "lacks the snapshot CRDs")
	s.WaitRollout()
	s.CreateClaim("meanwhile", harness.SelectedNode(node))
	s.WaitBound("meanwhile")
	log := kubectl(s, "--namespace", harness.DriverNamespace, "logs", node.DriverPod().Name)
	contains(t, "the driver's log", log, "lacks their CRDs")
	before := driverContainers(s)

	installCRDs()
	s.TakeSnapshot("snapshot", "source")
	s.CreateClaim("restored", harness.FromSnapshot("snapshot"), harness.SelectedNode(node))
	equal(t, "the restored file", s.WaitVolume("restored").ReadFile("file"), "source")
	// What csi-provisioner leaves when a claim is deleted during its restore.
	kubectl(s, "--namespace", s.Namespace, "patch", "volumesnapshot", "snapshot", "--type=json", `--patch=[{"op": "add",
		"path": "/metadata/finalizers/-",
		"value": "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection"}]`)
	s.DeleteSnapshot("snapshot")
	helm(append([]string{"upgrade"}, release...)...) // which now has the class that the controller made
	if after := driverContainers(s); !maps.Equal(before, after) {
		t.Errorf("the driver's containers were %v, and are %v", before, after)
	}
}

// driverContainers gives the id of each of the driver's containers, which a restart changes.
func driverContainers(s *harness.Scenario) map[string]string {
	pods, err := s.Client.CoreV1().Pods(harness.DriverNamespace).List(s.Ctx, metav1.ListOptions{})
	s.Must(err)
	ids := map[string]string{}
	for _, pod := range pods.Items {
		for _, container := range pod.Status.ContainerStatuses {
			ids[pod.Name+"/"+container.Name] = container.ContainerID
		}
	}
	return ids
}
