//go:build e2e

package e2e

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// provision makes a claim's volume on a node, with no pod.
func provision(s *harness.Scenario, name string, node *harness.Node, options ...harness.ClaimOption) harness.Volume {
	s.CreateClaim(name, append(options, harness.SelectedNode(node))...)
	return s.WaitVolume(name)
}

func TestExplainPodKeptOffItsNode(t *testing.T) {
	s := parallel(t)
	admin, other := asAdmin(t, s), s.SharedNodes(1)[0]
	node := s.AddNode(harness.NodeConfig{Name: s.Namespace + ".example.com"})
	provision(s, "data", node)

	s.CreatePod("intolerant", harness.Mount("data"))
	s.CreatePod("choosy", harness.Mount("data"), harness.On(other), harness.Tolerate(node))
	admin.explains("pod/intolerant", "NodeTainted", node.Name, "e2e.localpath.csi/reserved")
	admin.explains("pod/choosy", "NodeExcluded", node.Name, "nodeSelector", other.Hostname)
	asTenant(t, s).explains("pod/intolerant", "NotScheduled", "untolerated taint", "made on node "+node.Name)
	s.DeletePod("intolerant")
	s.DeletePod("choosy")

	kubectl(s, "cordon", node.Name)
	s.CreatePod("app", harness.Mount("data"), harness.Tolerate(node))
	admin.explains("data", "NodeCordoned", "Pod app", node.Name)
	admin.follow(admin.explains("pod/app", "NodeCordoned", node.Name, "localpath move data --to "))
	s.WaitRunning("app")
	contains(t, "the explanation", admin.run("explain", "pod/app"), "Nothing is wrong")
}

func TestExplainPodWithClaimsOnTwoNodes(t *testing.T) {
	s := parallel(t)
	nodes := s.SharedNodes(2)
	provision(s, "left", nodes[0])
	provision(s, "right", nodes[1])
	s.CreatePod("app", harness.Mount("left"), harness.Mount("right"))

	asAdmin(t, s).explains("pod/app", "ClaimsApart", "left is on "+nodes[0].Name, "right is on "+nodes[1].Name,
		"move right --to "+nodes[0].Name)
	asTenant(t, s).explains("pod/app", "ClaimsApart", nodes[0].Name, nodes[1].Name)
}

func TestExplainPodWhoseClaimIsHeld(t *testing.T) {
	s := parallel(t)
	fill(s, "first", s.SharedNodes(1)[0], harness.Access(corev1.ReadWriteOncePod))
	s.CreatePod("second", harness.Mount("first"))

	asTenant(t, s).explains("pod/second", "ClaimHeld", "pod first holds it")
	admin := asAdmin(t, s)
	admin.follow(admin.explains("pod/second", "ClaimHeld", "pod first holds it"))
	s.WaitRunning("second")
}

func TestExplainMissingDirectory(t *testing.T) {
	s := parallel(t)
	admin, volume := asAdmin(t, s), provision(s, "data", s.SharedNodes(1)[0])
	volume.Node.Run(`rmdir "$1"`, volume.Path)
	s.CreatePod("app", harness.Mount("data"))

	admin.explains("pod/app", "DataMissing", volume.Path)
	asTenant(t, s).explains("pod/app", "DataMissing", volume.Path)
	contains(t, "the list", admin.run("volumes"), "Bound,unavailable")
}

func TestExplainDriverNotRunning(t *testing.T) {
	s := alone(t)
	s.NeedLab("it keeps the driver's pods from starting")
	node := s.SharedNodes(1)[0]
	provision(s, "data", node)
	s.Cleanup(node.WaitDriver)
	createQuota(s, harness.DriverNamespace, map[corev1.ResourceName]string{"pods": "0"})
	node.DeleteDriverPod()
	s.CreatePod("app", harness.Mount("data"))

	admin := asAdmin(t, s)
	admin.explains("pod/app", "DriverNotRunning", node.Name)
	asTenant(t, s).explains("pod/app", "DriverNotRunning", node.Name)
	contains(t, "the disks", admin.run("disks"), "unreachable")
}

func TestExplainOfflineDisk(t *testing.T) {
	s := parallel(t)
	admin := asAdmin(t, s)
	node, disk := nodeWithDisk(s, harness.DefaultDisk)
	node.Boot()
	node.WaitDriver()
	provision(s, "data", node)
	node.Kill()
	disk.SkipAtBoot()
	node.Boot()
	s.CreatePod("app", harness.Mount("data"), harness.Tolerate(node))

	admin.explains("pod/app", "DiskOffline", harness.DefaultDisk, "accept-disk")
	asTenant(t, s).explains("pod/app", "DiskOffline", harness.DefaultDisk)
	contains(t, "the disks", admin.run("disks", "--node", node.Name), "offline")
}

func TestExplainNodeThatDiesAndGoes(t *testing.T) {
	s := parallel(t)
	admin, alive := asAdmin(t, s), s.SharedNodes(1)[0]
	node := s.AddNode(harness.NodeConfig{Name: s.Namespace + ".example.com"})
	provision(s, "here", alive)
	lost := provision(s, "lost", node)
	node.Kill()

	var listed volumeList
	s.Must(admin.with("--node-timeout=15s").decode(&listed, "volumes"))
	equal(t, "the volumes", len(listed.Items), 2)
	equal(t, "the health of the two", listed.Items[0].Health+" "+listed.Items[1].Health, "ok unreachable")
	equal(t, "the unreachable node", listed.UnreachableNodes[0].Node, node.Name)

	s.Eventually("the node to count as dead", func() error {
		_, err := s.Kubectl("wait", "--for=condition=Ready=Unknown", "--timeout=2m", "node/"+node.Name)
		return err
	})
	s.CreatePod("app", harness.Mount("lost"), harness.Tolerate(node))
	admin.explains("pod/app", "NodeNotReady", node.Name)

	kubectl(s, "delete", "node", node.Name)
	gone := admin.explains("pod/app", "NodeGone", node.Name)
	contains(t, "the list", admin.run("volumes"), "Bound,unreachable")

	s.DeletePod("app")
	s.DeleteClaim("lost")
	s.WaitPV(lost.PV.Name, corev1.VolumeReleased)
	admin.explains("lost", "NodeGone", lost.PV.Name)
	admin.explains("pv/"+lost.PV.Name, "NodeGone", gone.Command)
	admin.shell(gone.Command + " --yes")
	waitPVGone(s, lost.PV.Name)
}
