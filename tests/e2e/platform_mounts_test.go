//go:build e2e

package e2e

import (
	"errors"
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestNodeWhoseRootIsNotShared(t *testing.T) {
	s := parallel(t)
	node, disk := nodeWithDisk(s, harness.DefaultDisk)
	other := node.NewDisk("ext4", "16M")
	other.MountAtBoot("/srv/other")
	node.BootWithPrivateMounts()
	node.WaitDriver()
	contains(t, "the init container's log", shareMountsLog(s, node), "was not a shared mount")
	equal(t, "the file on the node", fill(s, "data", node).ReadFile("file"), "data")

	equal(t, "a mounted disk is attached", other.Attached(), true)
	node.Run("umount /srv/other")
	s.Eventually("the driver's copy of the mount to go too", func() error {
		if other.Attached() {
			return errors.New("the disk is still attached")
		}
		return nil
	})

	// A reboot makes the mounts private again. This time the disk comes after the driver.
	node.Kill()
	disk.SkipAtBoot()
	node.BootWithPrivateMounts()
	s.WaitEvent("data", "FailedMount", harness.DefaultDisk, "accept-disk")
	disk.Mount(harness.DefaultDisk)
	waitFilled(t, s, "data")
}

func TestNodeWhoseRootIsSharedIsLeftAlone(t *testing.T) {
	s := parallel(t)
	s.NeedLab("it knows how the nodes are mounted")
	contains(t, "the init container's log", shareMountsLog(s, s.SharedNodes(1)[0]), "a shared mount already")
}

func shareMountsLog(s *harness.Scenario, node *harness.Node) string {
	return kubectl(s, "--namespace", harness.DriverNamespace, "logs", node.DriverPod().Name, "--container=share-mounts")
}
