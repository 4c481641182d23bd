//go:build e2e

package e2e

import (
	"fmt"
	"os/exec"
	"path"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestAClonedNodeServesNothingUntilAPersonChooses(t *testing.T) {
	s := parallel(t)
	admin, original, clone := asAdmin(t, s), s.AddNode(harness.NodeConfig{}), s.NewNode(harness.NodeConfig{})
	provision(s, "data", original)
	killAndTell(s, original)
	for _, folder := range []string{harness.DefaultDisk, "/var/lib/localpath-state"} {
		s.Must(exec.Command("cp", "-a", original.File(folder), clone.File(folder)).Run())
	}
	clone.Boot()
	clone.WaitDriver()

	contains(t, "the clone's disks", clone.DriverCommand("disks"), "offline")
	admin.recovers("")
	admin.refuses("accept-disk", "forget", original.Name, "--yes")
	clone.DriverCommand("accept-disk", harness.DefaultDisk)
	admin.recovers("data rebind true")
	equal(t, "the volume's node", s.WaitVolume("data").Node.Name, clone.Name)
}

func TestReinstallingKeepsTheConfiguredDisks(t *testing.T) {
	s := alone(t)
	s.NeedLab("it removes the driver from every node")
	const disk = "/srv/configured"
	nodes := s.SharedNodes(1)
	config := fmt.Sprintf(`{"nodePathMap": [{"node": "DEFAULT_PATH_FOR_NON_LISTED_NODES", "paths": [%q]}]}`, disk)
	install := sync.OnceFunc(func() {
		s.Must(s.Apply(s.Manifest()))
		s.WaitRollout()
	})
	s.Cleanup(func() {
		install()
		setConfig(s,
			`{"nodePathMap": [{"node": "DEFAULT_PATH_FOR_NON_LISTED_NODES", "paths": ["/var/lib/localpath"]}]}`)
		for _, node := range nodes {
			waitDisk(s, node, harness.DefaultDisk, "online")
		}
		kubectl(s, "-n", harness.DriverNamespace, "delete", "configmap", "localpath-config")
	})
	setConfig(s, config)
	waitDisk(s, nodes[0], disk, "online")
	old := provision(s, "old", nodes[0])

	kubectl(s, "delete", "--filename", s.Path("deploy/install.yaml"))
	install()
	added := provision(s, "new", nodes[0])
	equal(t, "the new volume's disk", path.Dir(added.Path), disk)
	for name, v := range map[string]harness.Volume{"old": old, "new": added} {
		s.DeleteClaim(name)
		s.WaitErased(v)
	}
}

func TestSnapshotsThatARebootTookCanBeDeleted(t *testing.T) {
	s := parallel(t)
	node := s.NewNode(harness.NodeConfig{})
	node.ChangeDriverPod(func(pod *corev1.Pod) { // a node's /run is a tmpfs
		driver := &pod.Spec.Containers[0]
		for i, arg := range driver.Args {
			if arg == "--data-dir="+harness.DefaultDisk {
				driver.Args[i] = "--data-dir=/run/disk"
			}
		}
		driver.Args = append(driver.Args, "--memory-disk=/run/disk")
		for _, v := range pod.Spec.Volumes {
			if v.Name == "state" {
				v.HostPath.Path = "/run/state"
			}
		}
	})
	node.Boot()
	node.WaitDriver()
	provision(s, "data", node)
	s.TakeSnapshot("before", "data")
	content := s.SnapshotStatus("before", "boundVolumeSnapshotContentName")
	node.Kill()
	node.Boot()
	s.DeleteSnapshot("before")
	s.Eventually("the content to go", func() error {
		if left := kubectl(s, "get", "volumesnapshotcontent", content, "--ignore-not-found"); left != "" {
			return fmt.Errorf("it is still there: %s", left)
		}
		return nil
	})
}
