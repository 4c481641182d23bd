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
	s.Must(os.WriteFile(values,
		[]byte(`{snapshots: {enabled: true}, defaultClass: fast, classes: {fast: {parameters: {mode: "0750"}}},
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
	equal(t, "the user's configuration",
		config("get", "configmap", "localpath-config", `--output=jsonpath={.data.config\.json}`), own)
	equal(t, "what is left to run", strings.TrimSpace(config("get", "daemonsets,deployments", "--output=name")), "")
	writer.checkUndisturbed(t)

	helm("install", "localpath-csi", chart)
	s.WaitRollout()
	s.RunPod("reader", harness.Mount("writer"))
	equal(t, "the first line, in a new pod", s.Exec("reader", "head -n 1 /writer/lines"), "1")
}
