//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestDiskIsNotMountedAfterAReboot(t *testing.T) {
	s := parallel(t)
	node, disk := nodeWithDisk(s, harness.DefaultDisk)
	node.Boot()
	node.WaitDriver()
	fill(s, "data", node)
	s.CreateClaim("doomed", harness.SelectedNode(node))
	doomed := s.WaitVolume("doomed")

	node.Kill()
	disk.SkipAtBoot()
	node.Boot()
	s.WaitEvent("data", "FailedMount", harness.DefaultDisk, "accept-disk")

	s.CreateClaim("new")
	s.CreatePod("new", harness.Mount("new"), harness.On(node))
	s.DeleteClaim("doomed")
	s.WaitEvent("new", "FailedScheduling", "did not have enough free storage")
	waitDeleteFailed(s, doomed)
	if _, err := s.TryExec("data", "true"); err == nil {
		t.Fatal("the pod runs without its disk")
	}
	equal(t, "entries under the bare mount point", node.Run(`ls -A "$1"`, harness.DefaultDisk), "")

	disk.Mount(harness.DefaultDisk)
	waitFilled(t, s, "data")
	s.WaitRunning("new")
	s.WaitErased(doomed)
	isEmpty(t, node.File(harness.DefaultDisk))
}

func TestReplacedDiskIsOfflineUntilAccepted(t *testing.T) {
	s := parallel(t)
	node, old := nodeWithDisk(s, harness.DefaultDisk)
	node.Boot()
	node.WaitDriver()
	lost := fill(s, "lost", node)

	node.Kill()
	old.SkipAtBoot()
	node.NewDisk("ext4", "256M").MountAtBoot(harness.DefaultDisk)
	node.Boot()
	message := s.WaitEvent("lost", "FailedMount", harness.DefaultDisk, "accept-disk")
	s.CreateClaim("new")
	s.CreatePod("new", harness.Mount("new"), harness.On(node))
	s.WaitEvent("new", "FailedScheduling", "did not have enough free storage")
	contains(t, "the driver's list of disks", node.DriverCommand("disks"), "offline")
	equal(t, "entries on the new disk", node.Run(`ls -A "$1"`, harness.DefaultDisk), "lost+found")

	command := regexp.MustCompile("`kubectl ([^`]+)`$").FindStringSubmatch(message)
	if command == nil {
		t.Fatalf("the message does not end with a kubectl command: %s", message)
	}
	node.WaitDriver()
	kubectl(s, strings.Fields(command[1])...)

	s.WaitRunning("new")
	s.Exec("new", "echo new >/new/file")
	equal(t, "the file in a new volume", s.WaitVolume("new").ReadFile("file"), "new")

	// The old volume must not come back empty.
	s.WaitEvent("lost", "FailedMount", "replaced")
	equal(t, "traces of the lost volume", node.Traces(harness.DefaultDisk, lost.PV.Name), "")
}

func TestDiskPathIsAnAbsoluteSymlink(t *testing.T) {
	s := parallel(t)
	node, _ := nodeWithDisk(s, "/srv/big")
	s.Must(os.Symlink("/srv/big", node.File(harness.DefaultDisk)))
	node.Boot()
	node.WaitDriver()
	volume := fill(s, "data", node)

	s.DeletePod("data")
	node.RestartDriver()
	equal(t, "the file on the other filesystem", node.Run(`cat "/srv/big/$1/file"`, path.Base(volume.Path)), "data")
	s.RunPod("data", harness.Mount("data"), harness.Tolerate(node))
	waitFilled(t, s, "data")
	equal(t, "the device under the pod's volume", s.Exec("data", "stat -c %d /data"), node.Run("stat -c %d /srv/big"))
	isEmpty(t, node.File("/srv/big"))
	erase(s, "data", volume)
}

func TestOneFolderCannotServeTwoNodes(t *testing.T) {
	s := parallel(t)
	first, second := s.NewNode(harness.NodeConfig{}), s.NewNode(harness.NodeConfig{})
	s.ShareAtBoot(harness.DefaultDisk, first, second)
	first.Boot()
	first.WaitDriver()
	volume := fill(s, "data", first)

	second.Boot()
	s.Eventually("the second driver to say why it stopped", func() error {
		status := harness.Container(second.DriverPod(), "driver")
		for _, end := range []*corev1.ContainerStateTerminated{
			status.State.Terminated, status.LastTerminationState.Terminated,
		} {
			if end != nil && strings.Contains(end.Message, "a folder for each node") {
				return nil
			}
		}
		return fmt.Errorf("its status is %v", &status)
	})

	waitFilled(t, s, "data")
	erase(s, "data", volume)
}

// nodeWithDisk makes a node that will mount a disk of its own when it boots.
func nodeWithDisk(s *harness.Scenario, mountPoint string) (*harness.Node, *harness.Disk) {
	node := s.NewNode(harness.NodeConfig{})
	disk := node.NewDisk("ext4", "256M")
	disk.MountAtBoot(mountPoint)
	return node, disk
}

// waitDeleteFailed waits until the driver has told the provisioner that it cannot delete a volume yet.
func waitDeleteFailed(s *harness.Scenario, volume harness.Volume) {
	s.Eventually("the deletion to be refused", func() error {
		messages, err := s.Kubectl("get", "events", "--all-namespaces", "--output=jsonpath={..message}",
			"--field-selector=reason=VolumeFailedDelete,involvedObject.name="+volume.PV.Name)
		if err == nil && !strings.Contains(messages, "code = Unavailable") {
			return fmt.Errorf("the PV's events say %q", messages)
		}
		return err
	})
}

func isEmpty(t *testing.T, folder string) {
	t.Helper()
	if entries, err := os.ReadDir(folder); err != nil || len(entries) > 0 {
		t.Fatalf("%s holds %v (error: %v), want nothing", folder, entries, err)
	}
}
