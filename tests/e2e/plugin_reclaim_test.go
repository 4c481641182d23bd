//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func keeping(s *harness.Scenario, parameters map[string]string) harness.ClaimOption {
	return harness.Class(s.CreateClass(harness.Parameters(parameters)))
}

// discard deletes what fill made, and waits until its PV is gone.
func discard(s *harness.Scenario, v harness.Volume) {
	s.DeletePod(v.PV.Spec.ClaimRef.Name)
	s.DeleteClaim(v.PV.Spec.ClaimRef.Name)
	waitPVGone(s, v.PV.Name)
}

// hasFilesOf checks that a claim is bound to a volume that fill made, under this policy, and that its node knows.
func hasFilesOf(
	t *testing.T, s *harness.Scenario, claim string, v harness.Volume, policy corev1.PersistentVolumeReclaimPolicy,
) {
	t.Helper()
	equal(t, "the claim's phase", s.Claim(claim).Status.Phase, corev1.ClaimBound)
	pv := s.WaitBound(claim)
	equal(t, "the claim's PV", pv.Name, v.PV.Name)
	equal(t, "its policy", pv.Spec.PersistentVolumeReclaimPolicy, policy)
	s.RunPod(claim, harness.Mount(claim), harness.Tolerate(v.Node))
	equal(t, "its file", s.Exec(claim, `cat "/$1/file"`, claim), v.PV.Spec.ClaimRef.Name)
	contains(t, "the node's records", v.Node.DriverCommand("volumes"), s.Namespace+"/"+claim+" ")
}

func TestPluginRestoresFromTheTrashAfterARestart(t *testing.T) {
	s := parallel(t)
	node := s.AddNode(harness.NodeConfig{Name: s.Namespace + ".example.com"})
	admin := asAdmin(t, s).with("--node", node.Name)
	v := fill(s, "data", node, keeping(s, map[string]string{"keepDeletedFor": "61m"}))
	s.Exec("data", `cd /data; mkdir -m 0750 sub; head -c 99999 /dev/urandom >sub/random; chown 12:34 sub/random; `+
		`ln -s sub/random link`)
	const fingerprint = `cd /data; find . -mindepth 1 | sort | xargs stat -c '%N %a %u %g %s %Y'; md5sum link`
	before := s.Exec("data", fingerprint)
	discard(s, v)
	node.RestartDriver()

	kept := admin.list("trash", "list")
	equal(t, "the trash", len(kept), 1)
	equal(t, "its entry", kept[0].Name+" "+kept[0].Claim.Name, v.PV.Name+" data")
	contains(t, "the list", admin.run("trash", "list"), v.PV.Name)
	equal(t, "the orphans", len(admin.list("volumes", "--orphans", "--node", node.Name)), 0)

	admin.refuses("pass --yes", "trash", "restore", "data")
	admin.refuses("cannot be made", "trash", "restore", "data", "Bad_Name", "--yes")
	admin.run("trash", "restore", "data", "--dry-run")
	equal(t, "the trash after a dry run", len(admin.list("trash", "list")), 1)
	equal(t, "the PVs after a dry run", len(s.PVs()), 0)

	admin.run("trash", "restore", "data", "--yes")
	admin.run("trash", "restore", "data", "--yes")
	hasFilesOf(t, s, "data", v, corev1.PersistentVolumeReclaimDelete)
	equal(t, "the claim's class", *s.Claim("data").Spec.StorageClassName, v.PV.Spec.StorageClassName)
	equal(t, "the files", s.Exec("data", fingerprint), before)

	discard(s, v)
	admin.refuses("pass --yes", "trash", "purge", "data")
	admin.run("trash", "purge", "--all", "--dry-run")
	equal(t, "the trash after a second deletion", len(admin.list("trash", "list")), 1)
	admin.run("trash", "purge", "data", "--yes")
	s.WaitErased(v)
	admin.refuses("the trash has no volume", "trash", "restore", "data", "--yes")
}

func TestPluginTrashIsPurgedAfterItsTime(t *testing.T) {
	s := parallel(t)
	node := s.SharedNodes(1)[0]
	admin := asAdmin(t, s).with("--node", node.Name)
	brief := provision(s, "brief", node, keeping(s, map[string]string{"keepDeletedFor": "3s"}))
	archived := provision(s, "archived", node, keeping(s, map[string]string{"archiveOnDelete": "true"}))
	s.DeleteClaim("archived")
	waitPVGone(s, archived.PV.Name)
	s.DeleteClaim("brief")
	s.WaitErased(brief)

	kept := admin.list("trash", "list")
	equal(t, "the trash", len(kept), 1)
	equal(t, "its entry, which never expires", kept[0].Name+kept[0].Expires, archived.PV.Name)
	admin.run("trash", "purge", "--all", "--yes")
	s.WaitErased(archived)
}

func TestPluginRestoreTellsTwoVolumesOfOneClaimApart(t *testing.T) {
	s := parallel(t)
	node := s.SharedNodes(1)[0]
	admin := asAdmin(t, s).with("--node", node.Name, "--yes")
	class := keeping(s, map[string]string{"keepDeletedFor": "10m", "sizeLimit": "hard"})
	old := fill(s, "data", node, class, harness.Size("64Mi"))
	discard(s, old)
	empty := provision(s, "data", node, class)

	admin.refuses("already has PV "+empty.PV.Name, "trash", "restore", "data")
	s.DeleteClaim("data")
	waitPVGone(s, empty.PV.Name)
	admin.refuses("fits 2 volumes", "trash", "restore", "data")
	admin.refuses("fits 2 volumes", "trash", "purge", "data")

	s.CreateClaim("waiting", class, harness.Access(corev1.ReadWriteOncePod))
	admin.run("trash", "restore", old.PV.Name, "waiting")
	hasFilesOf(t, s, "waiting", old, corev1.PersistentVolumeReclaimDelete)
	admin.run("trash", "purge", empty.PV.Name)
	s.WaitNoTrace(node, harness.DefaultDisk, empty.PV.Name)
}

func TestPluginRestoreSurvivesInterruptions(t *testing.T) {
	s := parallel(t)
	node := s.SharedNodes(1)[0]
	admin := asAdmin(t, s).with("--node", node.Name, "--yes")
	v := fill(s, "data", node, keeping(s, map[string]string{"keepDeletedFor": "10m"}))
	discard(s, v)
	changes, err := s.Client.CoreV1().PersistentVolumes().Watch(s.Ctx,
		metav1.ListOptions{FieldSelector: "metadata.name=" + v.PV.Name})
	s.Must(err)
	defer changes.Stop()

	// The first run got no further than the node. Each later one is killed at the PV's next phase.
	node.DriverCommand("restore", v.PV.Spec.CSI.VolumeHandle)
	var plan struct{ ReclaimPolicy string }
	s.Must(admin.decode(&plan, "trash", "restore", "data", "--dry-run"))
	equal(t, "the policy for what may be an orphan", plan.ReclaimPolicy, "Retain")
	admin = admin.with("--class", v.PV.Spec.StorageClassName)
	for _, phase := range []corev1.PersistentVolumePhase{corev1.VolumePending, corev1.VolumeBound} {
		cmd, err := s.PluginCommand(t.Context(),
			slices.Concat([]string{"trash", "restore", "data", "again"}, admin.flags)...)
		s.Must(err)
		s.Must(cmd.Start())
		waitRetainedUntil(t, changes, phase)
		_ = cmd.Process.Kill() // it may have ended
		_ = cmd.Wait()
	}
	admin.run("trash", "restore", v.PV.Name, "again")
	hasFilesOf(t, s, "again", v, corev1.PersistentVolumeReclaimDelete)
}

// waitRetainedUntil checks every version of a PV up to the first in a phase.
func waitRetainedUntil(t *testing.T, changes watch.Interface, phase corev1.PersistentVolumePhase) {
	t.Helper()
	for {
		select {
		case change := <-changes.ResultChan():
			pv, isPV := change.Object.(*corev1.PersistentVolume)
			if !isPV {
				t.Fatalf("the watch ended: %v", change)
			}
			equal(t, fmt.Sprint("the policy while ", pv.Status.Phase), pv.Spec.PersistentVolumeReclaimPolicy,
				corev1.PersistentVolumeReclaimRetain)
			if pv.Status.Phase == phase {
				return
			}
		case <-time.After(4 * time.Minute):
			t.Fatalf("the PV did not become %s", phase)
		}
	}
}

func TestPluginRebindsAReleasedVolume(t *testing.T) {
	s := parallel(t)
	admin := asAdmin(t, s)
	sure := admin.with("--yes")
	v := released(s, "old", s.CreateClass(harness.Retain))
	pv, taken := v.PV.Name, provision(s, "taken", v.Node)
	s.CreateClaim("large", harness.Size("1Gi"))
	admin.explains("pv/"+pv, "Released", "rebind "+pv)

	sure.refuses("already has PV "+taken.PV.Name, "rebind", pv, "taken")
	sure.refuses("asks for 1Gi", "rebind", pv, "large")
	sure.refuses("is bound to claim "+s.Namespace+"/taken", "rebind", taken.PV.Name, "thief")
	sure.refuses("no PV", "rebind", "nosuch", "new")
	sure.with("-n", "nosuch").refuses("not found", "rebind", pv, "new")
	admin.refuses("pass --yes", "rebind", pv, "new")
	admin.run("rebind", pv, "new", "--dry-run")
	equal(t, "the PV's claim after all refusals", s.WaitPV(pv, corev1.VolumeReleased).Spec.ClaimRef.UID,
		v.PV.Spec.ClaimRef.UID)

	sure.run("rebind", pv, "new")
	sure.run("rebind", pv, "new")
	hasFilesOf(t, s, "new", v, corev1.PersistentVolumeReclaimRetain)

	// A claim of the old name, and of a class that would give it a new volume, is Pending.
	s.DeletePod("new")
	s.DeleteClaim("new")
	s.CreateClaim("new")
	sure.run("rebind", "pv/"+pv, "pvc/new")
	hasFilesOf(t, s, "new", v, corev1.PersistentVolumeReclaimRetain)
}

func TestPluginRebindAndPolicyDelete(t *testing.T) {
	s := parallel(t)
	admin := asAdmin(t, s).with("--yes")
	v := released(s, "old", s.CreateClass(harness.Retain))

	// With no provisioner named on it, the PV stays Released under Delete, as it would with its node away.
	kubectl(s, "annotate", "pv", v.PV.Name, "pv.kubernetes.io/provisioned-by=example.com/absent", "--overwrite")
	kubectl(s, "patch", "pv", v.PV.Name, "-p", `{"spec": {"persistentVolumeReclaimPolicy": "Delete"}}`)
	admin.refuses("may be erased at any moment", "rebind", v.PV.Name, "new")

	setClaimRef(s, v, "null")
	s.WaitPV(v.PV.Name, corev1.VolumeAvailable)
	admin.run("rebind", v.PV.Name, "new")
	hasFilesOf(t, s, "new", v, corev1.PersistentVolumeReclaimDelete)
	kubectl(s, "annotate", "pv", v.PV.Name, "pv.kubernetes.io/provisioned-by="+harness.DriverName, "--overwrite")
}

// So it is with the copy that a move leaves on the old node.
func TestPluginRestoresAVolumeWhosePVNamesItsSuccessor(t *testing.T) {
	s := parallel(t)
	admin := asAdmin(t, s)
	old := fill(s, "data", s.SharedNodes(1)[0], keeping(s, map[string]string{"keepDeletedFor": "10m"}))
	discard(s, old)
	id, successor := old.PV.Spec.CSI.VolumeHandle, &corev1.PersistentVolume{Spec: *old.PV.Spec.DeepCopy()}
	successor.Name, successor.Spec.ClaimRef = old.PV.Name, &corev1.ObjectReference{Namespace: s.Namespace, Name: "data"}
	successor.Spec.CSI.VolumeHandle, successor.Spec.CSI.VolumeAttributes = "0123456789abcdef-01234567-"+old.PV.Name, nil
	_, err := s.Client.CoreV1().PersistentVolumes().Create(s.Ctx, successor, metav1.CreateOptions{})
	s.Must(err)
	s.Cleanup(func() { vanish(s, "pv/"+successor.Name) })

	admin.run("trash", "restore", id, "before", "--yes")
	admin.run("trash", "restore", id, "before", "--yes")
	s.RunPod("reader", harness.Mount("before"))
	equal(t, "the file", s.Exec("reader", "cat /before/file"), "data")
}
