//go:build e2e

package e2e

import (
	"fmt"
	"path"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestClaimWaitsForItsFirstPod(t *testing.T) {
	s := parallel(t)
	pv := "pvc-" + string(s.CreateClaim("data").UID)
	s.WaitEvent("data", "WaitForFirstConsumer")

	// By the time that a later claim is served, the provisioners have seen this one.
	for i, node := range s.SharedNodes(1) {
		later := fmt.Sprint("later", i)
		s.CreateClaim(later, harness.SelectedNode(node))
		s.WaitBound(later)
		equal(t, "traces on "+node.Name, node.Traces(harness.DefaultDisk, pv), "")
	}
	equal(t, "the claim's phase", s.Claim("data").Status.Phase, corev1.ClaimPending)

	s.RunPod("app", harness.Mount("data"))
	equal(t, "the volume's path", s.WaitVolume("data").Path, path.Join(harness.DefaultDisk, pv+"_"+s.Namespace+"_data"))
	equal(t, "a new volume's entries", s.Exec("app", "ls -A /data"), "")
	equal(t, "a new volume's mode and owner", s.Exec("app", "stat -c '%a %u:%g' /data"), "777 0:0")
}

func TestNewPodFindsItsNodeAndFiles(t *testing.T) {
	s := parallel(t)
	for i, node := range s.SharedNodes(1) {
		name := fmt.Sprint("data", i)
		fill(s, name, node)
		s.DeletePod(name)
		equal(t, "the new pod's node", s.RunPod(name, harness.Mount(name)).Spec.NodeName, node.Name)
		waitFilled(t, s, name)
	}
}

func TestDeletingAClaimErasesItsDataAlone(t *testing.T) {
	s := parallel(t)
	node := s.SharedNodes(1)[0]
	doomed, neighbour := fill(s, "doomed", node), fill(s, "neighbour", node)
	s.Exec("doomed", `mkdir -p /doomed/a/b; touch /doomed/a/b/c; chmod 0 /doomed/a; ln -s "$1" /doomed/link`,
		neighbour.Path)
	contains(t, "the volume's traces", node.Traces(harness.DefaultDisk, doomed.PV.Name),
		"/.localpath/volumes/"+doomed.PV.Name+".json")
	contains(t, "the driver's list of volumes", node.DriverCommand("volumes", "-o", "json"), doomed.Path)

	erase(s, "doomed", doomed)
	equal(t, "the neighbour's file", neighbour.ReadFile("file"), "neighbour")
}

func TestRetainedVolumeBindsAgainOnceClaimRefIsCleared(t *testing.T) {
	s := parallel(t)
	volume := released(s, "old", s.CreateClass(harness.Retain))
	equal(t, "the released volume's file", volume.ReadFile("file"), "old")

	s.CreateClaim("new", harness.Class(volume.PV.Spec.StorageClassName))
	s.WaitEvent("new", "WaitForFirstConsumer")
	s.CreateClaim("named", harness.Class(volume.PV.Spec.StorageClassName), harness.VolumeName(volume.PV.Name))
	s.WaitEvent("named", "FailedBinding", "already bound to a different claim")
	s.DeleteClaim("named")
	equal(t, "the new claim's phase", s.Claim("new").Status.Phase, corev1.ClaimPending)

	setClaimRef(s, volume, "null")
	s.WaitPV(volume.PV.Name, corev1.VolumeAvailable)
	// The scheduler rates a node that has the volume no higher than one that would make a new one.
	s.RunPod("app", harness.Mount("new"), harness.On(volume.Node))
	equal(t, "the new claim's PV", s.WaitBound("new").Name, volume.PV.Name)
	equal(t, "the new claim's file", s.Exec("app", "cat /new/file"), "old")
}

func TestReservedVolumeBindsOnlyItsClaim(t *testing.T) {
	s := parallel(t)
	class := s.CreateClass(harness.Retain)
	volume := released(s, "old", class)
	setClaimRef(s, volume, `{"name": "heir", "uid": null, "resourceVersion": null}`)
	s.WaitPV(volume.PV.Name, corev1.VolumeAvailable)

	s.CreateClaim("other", harness.Class(class))
	s.RunPod("other", harness.Mount("other"), harness.On(volume.Node))
	equal(t, "the other claim's entries", s.Exec("other", "ls -A /other"), "")

	s.CreateClaim("heir", harness.Class(class))
	s.RunPod("heir", harness.Mount("heir"))
	equal(t, "the heir's PV", s.WaitBound("heir").Name, volume.PV.Name)
	equal(t, "the heir's file", s.Exec("heir", "cat /heir/file"), "old")
}

func TestClaimGetsTheVolumeThatItNames(t *testing.T) {
	s := parallel(t)
	class := s.CreateClass(harness.Retain)
	unwanted, wanted := released(s, "unwanted", class), released(s, "wanted", class)
	setClaimRef(s, unwanted, "null")
	setClaimRef(s, wanted, "null")
	s.WaitPV(wanted.PV.Name, corev1.VolumeAvailable)

	s.CreateClaim("first", harness.Class(class), harness.VolumeName(wanted.PV.Name))
	s.RunPod("app", harness.Mount("first"))
	equal(t, "the claim's file", s.Exec("app", "cat /first/file"), "wanted")

	s.CreateClaim("second", harness.Class(class), harness.VolumeName(wanted.PV.Name))
	s.WaitEvent("second", "FailedBinding", "already bound to a different claim")
	s.WaitPV(unwanted.PV.Name, corev1.VolumeAvailable)
	// so that it is cleaned up
	setClaimRef(s, unwanted, fmt.Sprintf(`{"namespace": %q, "name": "gone", "uid": "gone"}`, s.Namespace))
}

func TestGenericEphemeralVolumeGoesWithItsPod(t *testing.T) {
	s := parallel(t)
	s.RunPod("app", harness.MountSource("scratch", corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{
		VolumeClaimTemplate: &corev1.PersistentVolumeClaimTemplate{Spec: harness.NewClaim("").Spec},
	}}))
	s.Exec("app", "echo brief >/scratch/file")
	volume := s.WaitVolume("app-scratch")
	equal(t, "the file on the node", volume.ReadFile("file"), "brief")

	s.DeletePod("app")
	s.WaitErased(volume)
}

// released leaves a Released volume of a Retain class, whose file holds the name of its former claim.
func released(s *harness.Scenario, name, class string) harness.Volume {
	volume := fill(s, name, s.SharedNodes(1)[0], harness.Class(class))
	s.DeletePod(name)
	s.DeleteClaim(name)
	s.WaitPV(volume.PV.Name, corev1.VolumeReleased)
	return volume
}

func setClaimRef(s *harness.Scenario, volume harness.Volume, claimRef string) {
	_, err := s.Client.CoreV1().PersistentVolumes().Patch(s.Ctx, volume.PV.Name, types.MergePatchType,
		[]byte(`{"spec": {"claimRef": `+claimRef+`}}`), metav1.PatchOptions{})
	s.Must(err)
}
