//go:build e2e

package e2e

import (
	"os"
	"strings"
	"sync"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestClusterWithoutSnapshotCRDs(t *testing.T) {
	s := alone(t)
	s.NeedLab("it removes the snapshot CRDs")
	node := s.SharedNodes(1)[0]
	turnOn := sync.OnceFunc(func() {
		s.Must(s.InstallSnapshotController())
		s.Must(s.Apply(s.Manifest()))
		restartDrivers(s)
	})
	s.Cleanup(turnOn)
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
	s.WaitRollout()
	s.CreateClaim("meanwhile", harness.SelectedNode(node))
	s.WaitBound("meanwhile")
	contains(t, "the driver's log", kubectl(s, "--namespace", harness.DriverNamespace, "logs", node.DriverPod().Name), "lacks their CRDs")

	turnOn()
	s.TakeSnapshot("snapshot", "source")
}

func TestHelmLeavesDataAndConfigurationAlone(t *testing.T) {
	s := alone(t)
	s.NeedLab("it replaces the driver on every node")
	node := s.SharedNodes(1)[0]
	helm := func(args ...string) string { return s.Helm(append(args, "--namespace=kube-system")...) }
	config := func(args ...string) string {
		return kubectl(s, append([]string{"--namespace", harness.DriverNamespace}, args...)...)
	}
	chart := s.Path("deploy/chart")
	writer := startWriter(s, "writer", node)
	restore := sync.OnceFunc(func() {
		helm("uninstall", "localpath-csi", "--ignore-not-found")
		config("delete", "configmap", "localpath-config", "--ignore-not-found")
		s.Must(s.Apply(s.Manifest()))
		s.WaitRollout()
	})
	s.Cleanup(restore)

	helm("install", "localpath-csi", chart, "--take-ownership", "--server-side=false", "--set=snapshots.enabled=true")
	values := t.TempDir() + "/values.yaml"
	s.Must(os.WriteFile(values, []byte(`{snapshots: {enabled: true}, defaultClass: fast, classes: {fast: {parameters: {mode: "0750"}}},
  config: {nodePathMap: [{node: DEFAULT_PATH_FOR_NON_LISTED_NODES, paths: ["/srv/$(NODE_NAME) disk"]}]}}`), 0o644))
	helm("upgrade", "localpath-csi", chart, "--values", values)
	s.WaitRollout()
	claim := harness.NewClaim("default", harness.SelectedNode(node))
	claim.Spec.StorageClassName = nil
	_, err := s.Client.CoreV1().PersistentVolumeClaims(s.Namespace).Create(s.Ctx, claim, metav1.CreateOptions{})
	s.Must(err)
	volume := s.WaitVolume("default")
	equal(t, "the disk from the values", volume.Disk(), "/srv/$(NODE_NAME) disk")
	equal(t, "the mode from the default class", node.Run(`stat -c %a "$1"`, volume.Path), "750")
	s.DeleteClaim("default")
	s.Eventually("its PV to go", func() error {
		return harness.Gone(s.Client.CoreV1().PersistentVolumes().Get(s.Ctx, volume.PV.Name, metav1.GetOptions{}))
	})

	const own = `{"nodePathMap": [{"node": "DEFAULT_PATH_FOR_NON_LISTED_NODES", "paths": ["/var/lib/localpath"]}]}`
	config("create", "configmap", "localpath-config", "--from-literal=config.json="+own)
	contains(t, "Helm's notes", helm("upgrade", "localpath-csi", chart, "--values", values), "localpath-config exists")
	helm("uninstall", "localpath-csi")
	equal(t, "the user's configuration", config("get", "configmap", "localpath-config", `--output=jsonpath={.data.config\.json}`), own)
	equal(t, "what is left to run", strings.TrimSpace(config("get", "daemonsets,deployments", "--output=name")), "")
	writer.checkUndisturbed(t)

	helm("install", "localpath-csi", chart)
	s.WaitRollout()
	s.RunPod("reader", harness.Mount("writer"))
	equal(t, "the first line, in a new pod", s.Exec("reader", "head -n 1 /writer/lines"), "1")
}

// restartDrivers replaces the driver's pods all at once, which is quicker than a rolling update.
func restartDrivers(s *harness.Scenario) {
	kubectl(s, "--namespace", harness.DriverNamespace, "delete", "pods", "--selector=app.kubernetes.io/component=node")
	s.WaitRollout()
}
