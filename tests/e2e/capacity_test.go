//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

const notEnoughStorage = "did not have enough free storage"

func TestHardClaimsSpreadOverNodesAsRoomRunsOut(t *testing.T) {
	s := parallel(t)
	nodes := []*harness.Node{s.NewNode(harness.NodeConfig{}), s.NewNode(harness.NodeConfig{})}
	for _, node := range nodes {
		node.NewDisk("xfs", "2G").MountAtBoot(harness.DefaultDisk)
		node.Boot()
	}
	for _, node := range nodes {
		node.WaitDriver()
	}
	size, claims := shareOf(s, nodes[0], harness.DefaultDisk, 40), []string{"one", "two", "three"}
	for _, claim := range claims {
		s.CreateClaim(claim, sized, size)
	}
	for _, claim := range claims {
		s.CreatePod(claim, harness.Mount(claim), preferring(nodes...))
	}
	held := map[*harness.Node]int64{}
	for _, claim := range claims {
		s.WaitRunning(claim)
		held[s.WaitVolume(claim).Node]++
	}
	for _, node := range nodes {
		between(t, "claims on "+node.Name, held[node], 1, 2)
	}
}

func TestHardClaimLargerThanAnyDiskSaysSo(t *testing.T) {
	s := parallel(t)
	s.CreateClaim("huge", sized, harness.Size("1Pi"))
	s.CreatePod("app", harness.Mount("huge"))
	s.WaitEvent("app", "FailedScheduling", notEnoughStorage)
	equal(t, "the claim's phase", s.Claim("huge").Status.Phase, corev1.ClaimPending)
}

func TestMisspeltParameterDoesNotPassForLackOfSpace(t *testing.T) {
	s := parallel(t)
	class := s.CreateClass(harness.Parameters(map[string]string{"sizeLimit": "hard", "bakend": "image"}))
	s.CreateClaim("huge", harness.Class(class), harness.Size("1Pi"))
	s.CreatePod("app", harness.Mount("huge"))
	s.WaitEvent("huge", "ProvisioningFailed", "InvalidArgument", `"bakend"`, "backend")
}

func TestHardClaimsSpreadOverANodesDisks(t *testing.T) {
	s := parallel(t)
	node := s.NewNode(harness.NodeConfig{})
	node.NewDisk("ext4", "256M").MountAtBoot("/srv/a")
	node.NewDisk("ext4", "256M").MountAtBoot("/srv/b")
	node.SetDiskFlags("--data-dir=/srv/a", "--data-dir=/srv/b")
	node.Boot()
	node.WaitDriver()

	size := shareOf(s, node, "/srv/a", 60)
	s.CreateClaim("one", sized, size)
	s.CreateClaim("two", sized, size)
	s.RunPod("app", harness.Mount("one"), harness.Mount("two"), harness.On(node))
	one, two := s.WaitVolume("one").Disk(), s.WaitVolume("two").Disk()
	equal(t, "the volumes' disks", min(one, two)+" "+max(one, two), "/srv/a /srv/b")
}

func TestNodeWithNoDiskGetsNoClaim(t *testing.T) {
	s := parallel(t)
	bare, other := s.NewNode(harness.NodeConfig{}), s.SharedNodes(1)[0]
	s.Must(os.WriteFile(bare.File("/srv/config.json"),
		fmt.Appendf(nil, `{"nodePathMap": [{"node": %q, "paths": []}]}`, bare.Name), 0o644))
	bare.SetDiskFlags("--config=/host/srv/config.json")
	bare.Boot()
	bare.WaitDriver()
	waitNoCapacity(bare)

	s.CreateClaim("pinned")
	s.CreatePod("pinned", harness.Mount("pinned"), harness.On(bare))
	s.WaitEvent("pinned", "FailedScheduling", notEnoughStorage)
	s.CreateClaim("free")
	equal(t, "the node of a pod with a choice",
		s.RunPod("free", harness.Mount("free"), preferring(bare, other)).Spec.NodeName, other.Name)
	equal(t, "the pinned claim's phase", s.Claim("pinned").Status.Phase, corev1.ClaimPending)
}

// preferring lets a pod run only on these nodes, and draws it to the first.
func preferring(nodes ...*harness.Node) harness.PodOption {
	return func(pod *corev1.Pod) {
		var hostnames []string
		for _, node := range nodes {
			hostnames = append(hostnames, node.Hostname)
			harness.Tolerate(node)(pod)
		}
		among := func(hostnames []string) corev1.NodeSelectorTerm {
			return corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{
				{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: hostnames},
			}}
		}
		pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{
				NodeSelectorTerms: []corev1.NodeSelectorTerm{among(hostnames)},
			},
			PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{
				{Weight: 100, Preference: among(hostnames[:1])},
			},
		}}
	}
}

func shareOf(s *harness.Scenario, node *harness.Node, disk string, percent int64) harness.ClaimOption {
	bytes := number(s, node.Run(`echo $(($(stat -f -c '%b * %S' "$1")))`, disk))
	return harness.Size(fmt.Sprintf("%dMi", bytes*percent/100/mebibyte))
}

func waitNoCapacity(node *harness.Node) {
	for _, class := range []string{harness.ShippedClass, harness.SizedClass} {
		node.WaitCapacity(class, func(bytes int64) bool { return bytes == 0 })
	}
}
