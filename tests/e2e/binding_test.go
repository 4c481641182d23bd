//go:build e2e

package e2e

import (
	"errors"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestPodWithNodeNameGetsItsVolumesThere(t *testing.T) {
	s := parallel(t)
	for _, node := range s.SharedNodes(2)[:2] {
		name := "on-" + node.Hostname
		s.CreatePod(name, nodeName(node), harness.Mount(name), harness.MountSource("scratch", corev1.VolumeSource{
			Ephemeral: &corev1.EphemeralVolumeSource{
				VolumeClaimTemplate: &corev1.PersistentVolumeClaimTemplate{Spec: harness.NewClaim("").Spec},
			},
		}))
		s.CreateClaim(name) // after its pod, as one manifest may have it
		s.WaitRunning(name)
		s.Exec(name, `echo here | tee "/$1/file" /scratch/file`, name)
		for _, claim := range []string{name, name + "-scratch"} {
			volume := s.WaitVolume(claim)
			equal(t, "the node of "+claim, volume.Node.Name, node.Name)
			equal(t, "the file of "+claim, volume.ReadFile("file"), "here")
		}
	}
}

// The pod has no image, so it stays Pending. One that the kubelet's own retry starts first needs no nudge.
func TestPodWithNodeNameIsNudgedOnceItsClaimIsBound(t *testing.T) {
	s := parallel(t)
	s.CreateClaim("data")
	s.CreatePod("app", nodeName(s.SharedNodes(1)[0]), harness.Mount("data"), func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Image, pod.Spec.Containers[0].ImagePullPolicy = "localhost/absent:1", corev1.PullNever
	})
	s.WaitBound("data")
	s.Eventually("the pod to be nudged", func() error {
		if s.Pod("app").Annotations["localpath.csi/claims-bound"] == "" {
			return errors.New("it has no annotation")
		}
		return nil
	})
}

func TestPodWithNodeNameHearsThatItsNodeHasNoRoom(t *testing.T) {
	s := parallel(t)
	s.CreateClaim("huge", harness.Class(harness.SizedClass), harness.Size("1Pi"))
	s.CreatePod("app", nodeName(s.SharedNodes(1)[0]), harness.Mount("huge"))
	s.WaitEvent("huge", "ProvisioningFailed", "ResourceExhausted")
	equal(t, "the claim's phase", s.Claim("huge").Status.Phase, corev1.ClaimPending)
}

func TestImmediateClassBindsWithNoPod(t *testing.T) {
	s := parallel(t)
	s.NeedLab("any node may take the claim")
	// Other tests' own nodes come and go, so the class keeps to those that stay.
	var stable []string
	for _, node := range s.SharedNodes(2) {
		stable = append(stable, node.Name)
	}
	class := s.CreateClass(func(class *storagev1.StorageClass) {
		class.VolumeBindingMode = new(storagev1.VolumeBindingImmediate)
		class.AllowedTopologies = []corev1.TopologySelectorTerm{{
			MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{
				{Key: harness.TopologyKey, Values: stable},
			},
		}}
	})
	s.CreateClaim("small", harness.Class(class))
	s.CreateClaim("larger-than-any-disk", harness.Class(class), harness.Size("1Pi"))
	for _, claim := range []string{"small", "larger-than-any-disk"} {
		volume := s.WaitVolume(claim)
		equal(t, "the pod's node", s.RunPod(claim, harness.Mount(claim)).Spec.NodeName, volume.Node.Name)
		s.Exec(claim, `echo here >"/$1/file"`, claim)
		equal(t, "the file of "+claim, volume.ReadFile("file"), "here")
	}
}

func nodeName(node *harness.Node) harness.PodOption {
	return func(pod *corev1.Pod) { pod.Spec.NodeName = node.Name }
}
