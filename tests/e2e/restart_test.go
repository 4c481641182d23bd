//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestDriverPodRestartsTwentyTimes(t *testing.T) {
	s := parallel(t)
	node := s.AddNode(harness.NodeConfig{})
	writers := []writer{startWriter(s, "one", node), startWriter(s, "two", node)}
	mounts := func() []string { return strings.Split(node.Run("cut -d' ' -f5 /proc/self/mountinfo"), "\n") }
	before := len(mounts())

	for range 20 {
		node.RestartDriver()
	}

	// There may be fewer: a node starts with copies of this machine's mounts, which can go at any time.
	s.Eventually(fmt.Sprintf("the node to be back to %d mounts", before), func() error {
		if now := mounts(); len(now) > before {
			return fmt.Errorf("it has %d:\n%s", len(now), strings.Join(now, "\n"))
		}
		return nil
	})
	t.Logf("mounts: %d before, %d after", before, len(mounts()))
	for _, writer := range writers {
		writer.checkUndisturbed(t)
		erase(s, writer.name, writer.volume)
	}
}

func TestDriverContainerCrashes(t *testing.T) {
	s := parallel(t)
	node := s.AddNode(harness.NodeConfig{})
	writer := startWriter(s, "writer", node)

	node.SignalDriver("KILL")
	s.Eventually("the driver's container to restart", func() error {
		if harness.Container(node.DriverPod(), "driver").RestartCount == 0 {
			return errors.New("it has not")
		}
		return nil
	})

	equal(t, "the file in a new volume", fill(s, "after", node).ReadFile("file"), "after")
	writer.checkUndisturbed(t)
	erase(s, "writer", writer.volume)
}

func TestClaimDeletedWhileTheDriverIsDown(t *testing.T) {
	s := alone(t)
	s.NeedLab("it keeps the driver's pods from starting")
	node := s.SharedNodes(1)[0]
	volume := fill(s, "data", node)
	s.DeletePod("data")

	letDriverStart := createQuota(s, harness.DriverNamespace, map[corev1.ResourceName]string{"pods": "0"})
	node.DeleteDriverPod()
	s.DeleteClaim("data")
	unserved := s.CreateClaim("unserved", harness.SelectedNode(node))
	s.DeleteClaim("unserved")
	s.WaitPV(volume.PV.Name, corev1.VolumeReleased)
	equal(t, "the file while the driver is down", volume.ReadFile("file"), "data")

	letDriverStart()
	node.WaitDriver()
	s.WaitErased(volume)
	equal(t, "traces of the unserved claim", node.Traces(harness.DefaultDisk, "pvc-"+string(unserved.UID)), "")
}

func TestClaimDeletedWhileItIsBeingCreated(t *testing.T) {
	s := parallel(t)
	node := s.AddNode(harness.NodeConfig{})

	// A stopped driver holds the provisioner's call open.
	node.SignalDriver("STOP")
	claim := s.CreateClaim("data", harness.SelectedNode(node))
	s.WaitEvent("data", "Provisioning")
	s.DeleteClaim("data")
	node.SignalDriver("CONT")

	pv := "pvc-" + string(claim.UID)
	s.Eventually("the driver to answer the call", func() error {
		log := kubectl(s, "--namespace", harness.DriverNamespace, "logs", node.DriverPod().Name)
		if !strings.Contains(log, pv) {
			return fmt.Errorf("its log does not name %s", pv)
		}
		return nil
	})
	s.WaitNoTrace(node, harness.DefaultDisk, pv)
	waitPVGone(s, pv)
}

func TestNodeLosesPower(t *testing.T) {
	s := parallel(t)
	node, _ := nodeWithDisk(s, harness.DefaultDisk)
	node.Boot()
	node.WaitDriver()
	fill(s, "one", node)
	fill(s, "two", node)
	// No pod syncs after this one is made, so it lasts only if the driver synced it.
	s.CreateClaim("last", harness.SelectedNode(node))
	s.WaitBound("last")

	node.CutPower()
	node.Boot()

	waitFilled(t, s, "one")
	waitFilled(t, s, "two")
	s.RunPod("last", harness.Mount("last"), harness.Tolerate(node))
	s.Exec("last", "echo last >/last/file")
	equal(t, "the last volume's file", s.WaitVolume("last").ReadFile("file"), "last")
}

func TestNodeObjectIsDeletedAndRegistersAgain(t *testing.T) {
	s := parallel(t)
	node := s.AddNode(harness.NodeConfig{})
	before := fill(s, "data", node)
	claim := s.Claim("data")

	s.Must(s.Client.CoreV1().Nodes().Delete(s.Ctx, node.Name, metav1.DeleteOptions{}))
	// Kubernetes removes the pods of a node that stays away for a minute. This saves the wait.
	for _, namespace := range []string{s.Namespace, harness.DriverNamespace} {
		s.Must(s.Client.CoreV1().Pods(namespace).DeleteCollection(s.Ctx, *metav1.NewDeleteOptions(0),
			metav1.ListOptions{FieldSelector: "spec.nodeName=" + node.Name}))
	}
	s.Eventually("the CSINode to go with its Node", func() error {
		return harness.Gone(s.Client.StorageV1().CSINodes().Get(s.Ctx, node.Name, metav1.GetOptions{}))
	})
	node.RestartKubelet()
	node.WaitDriver()

	s.RunPod("data", harness.Mount("data"), harness.Tolerate(node))
	waitFilled(t, s, "data")
	equal(t, "the claim's UID", s.Claim("data").UID, claim.UID)
	equal(t, "the PV's UID", s.WaitBound("data").UID, before.PV.UID)
	erase(s, "data", before)
}
