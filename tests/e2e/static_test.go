//go:build e2e

package e2e

import (
	"fmt"
	"path"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestStaticPVNamesAnExistingVolume(t *testing.T) {
	s := parallel(t)
	volume := released(s, "old", s.CreateClass(harness.Retain))
	deletePV(s, volume.PV.Name)

	static := bindStaticPV(s, "static", volume, volume.PV.Spec.CSI.VolumeHandle, nil)
	s.RunPod("static", harness.Mount("static"))
	equal(t, "the file in the static volume", s.Exec("static", "cat /static/file"), "old")

	s.DeletePod("static")
	s.DeleteClaim("static")
	waitPVGone(s, static)
	s.WaitErased(volume)
}

func TestStaticPVAttributesCannotRedirectAVolume(t *testing.T) {
	s := parallel(t)
	volume := released(s, "old", s.CreateClass(harness.Retain))
	deletePV(s, volume.PV.Name)
	decoy := makeDecoy(s, volume.Node, "/var/lib")

	static := bindStaticPV(s, "static", volume, volume.PV.Spec.CSI.VolumeHandle, map[string]string{"path": decoy})
	s.RunPod("static", harness.Mount("static"))
	equal(t, "the file in the pod", s.Exec("static", "cat /static/file"), "old")

	s.DeletePod("static")
	s.DeleteClaim("static")
	waitPVGone(s, static)
	s.WaitErased(volume)
	equal(t, "the decoy's file", volume.Node.Run(`cat "$1/file"`, decoy), "decoy")
}

func TestStaticPVHandleCannotNameAPath(t *testing.T) {
	s := parallel(t)
	genuine := fill(s, "genuine", s.SharedNodes(1)[0])
	outside := makeDecoy(s, genuine.Node, "/var/lib")
	onDisk := makeDecoy(s, genuine.Node, harness.DefaultDisk)
	handle := genuine.PV.Spec.CSI.VolumeHandle
	diskPart := handle[:len(handle)-len(genuine.PV.Name)]

	forgeries := []struct{ handle, decoy string }{
		{outside, outside},
		{"../" + path.Base(outside), outside},
		{diskPart + "x/../../" + path.Base(outside), outside},
		{path.Base(onDisk), onDisk},
		{diskPart + path.Base(onDisk), onDisk},
	}
	var pvs []string
	for i, forgery := range forgeries {
		name := fmt.Sprint("forged", i)
		pvs = append(pvs, bindStaticPV(s, name, genuine, forgery.handle, map[string]string{"path": forgery.decoy}))
		s.CreatePod(name, harness.Mount(name))
	}
	for i := range forgeries {
		name := fmt.Sprint("forged", i)
		s.WaitEvent(name, "FailedMount", "code = NotFound")
		s.DeletePod(name)
		s.DeleteClaim(name)
	}
	for i, forgery := range forgeries {
		waitPVGone(s, pvs[i])
		equal(t, "the decoy of "+forgery.handle, genuine.Node.Run(`cat "$1/file"`, forgery.decoy), "decoy")
	}
	equal(t, "the genuine volume's file", genuine.ReadFile("file"), "genuine")
}

// makeDecoy makes a folder that no record names, with a file in it.
func makeDecoy(s *harness.Scenario, node *harness.Node, parent string) string {
	decoy := path.Join(parent, "decoy-"+s.Namespace)
	node.Run(`mkdir "$1"; echo decoy >"$1/file"`, decoy)
	s.Cleanup(func() { node.Run(`rm "$1/file"; rmdir "$1"`, decoy) })
	return decoy
}

// bindStaticPV writes a PV by hand on the node of another, and binds a new claim to it. The PV
// is marked as the driver's own, so that deleting the claim makes the provisioner call DeleteVolume.
func bindStaticPV(
	s *harness.Scenario, claim string, beside harness.Volume, handle string, attributes map[string]string,
) string {
	pv, err := s.Client.CoreV1().PersistentVolumes().Create(s.Ctx, &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name:        s.Namespace + "-" + claim,
			Annotations: map[string]string{"pv.kubernetes.io/provisioned-by": harness.DriverName},
		},
		Spec: corev1.PersistentVolumeSpec{
			Capacity:                      beside.PV.Spec.Capacity,
			AccessModes:                   beside.PV.Spec.AccessModes,
			NodeAffinity:                  beside.PV.Spec.NodeAffinity,
			ClaimRef:                      &corev1.ObjectReference{Namespace: s.Namespace, Name: claim},
			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete,
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
				Driver: harness.DriverName, VolumeHandle: handle, VolumeAttributes: attributes,
			}},
		},
	}, metav1.CreateOptions{})
	s.Must(err)
	s.WaitPV(pv.Name, corev1.VolumeAvailable)
	s.CreateClaim(claim, harness.Class(""), harness.VolumeName(pv.Name))
	s.WaitBound(claim)
	return pv.Name
}

func deletePV(s *harness.Scenario, name string) {
	s.Must(s.Client.CoreV1().PersistentVolumes().Delete(s.Ctx, name, metav1.DeleteOptions{}))
	waitPVGone(s, name)
}

func waitPVGone(s *harness.Scenario, name string) {
	s.Eventually("PV "+name+" to go", func() error {
		return harness.Gone(s.Client.CoreV1().PersistentVolumes().Get(s.Ctx, name, metav1.GetOptions{}))
	})
}
