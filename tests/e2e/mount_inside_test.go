//go:build e2e

package e2e

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func propagation(mode corev1.MountPropagationMode) harness.PodOption {
	return func(pod *corev1.Pod) {
		container := &pod.Spec.Containers[0]
		container.VolumeMounts[0].MountPropagation = &mode
		container.SecurityContext = &corev1.SecurityContext{
			Privileged: new(mode == corev1.MountPropagationBidirectional),
		}
	}
}

// runMounter starts a pod that binds a new folder of its node at /data/inner, and gives that folder.
func runMounter(s *harness.Scenario, node *harness.Node) string {
	folder := "/var/" + s.Namespace
	node.Run(`mkdir "$1"; echo precious >"$1/file"`, folder)
	s.Cleanup(func() { node.Run(`rm -f "$1/file"; rmdir "$1"`, folder) })
	s.RunPod("mounter", harness.Mount("data"), harness.On(node), propagation(corev1.MountPropagationBidirectional),
		harness.MountSource("folder", corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: folder}}))
	s.Exec("mounter", "mkdir /data/inner; touch /data/inner/hidden; mount -o bind /folder /data/inner")
	return folder
}

func TestMountInsideAVolumeIsSharedAndNeverErased(t *testing.T) {
	s := parallel(t)
	node := s.SharedNodes(1)[0]
	s.CreateClaim("data")
	s.RunPod("earlier", harness.Mount("data"), harness.On(node), propagation(corev1.MountPropagationHostToContainer))
	volume := s.WaitVolume("data")
	folder := runMounter(s, node)
	equal(t, "what a running pod sees", s.Exec("earlier", "ls /data/inner"), "file")

	s.DeletePod("mounter")
	equal(t, "what it sees once the mounter has ended", s.Exec("earlier", "ls /data/inner"), "file")
	s.DeletePod("earlier")
	s.RunPod("data", harness.Mount("data"))
	equal(t, "what a later pod sees", s.Exec("data", "ls /data/inner"), "file")

	erase(s, "data", volume)
	equal(t, "the mounted file", node.Run(`cat "$1/file"`, folder), "precious")
	equal(t, "the mounts that are left", node.Run(`grep -F "$1" /proc/self/mountinfo || true`, folder), "")
}

func TestMountInsideAnImageLetsItsPodEnd(t *testing.T) {
	s := parallel(t)
	node := s.SharedNodes(1)[0]
	s.CreateClaim("data", harness.Class(harness.SizedClass))
	folder := runMounter(s, node)
	volume := s.WaitVolume("data")
	s.DeletePod("mounter")
	s.DeleteClaim("data")
	s.WaitErased(volume)
	equal(t, "the mounted file", node.Run(`cat "$1/file"`, folder), "precious")
}
