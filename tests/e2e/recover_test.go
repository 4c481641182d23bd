//go:build e2e

package e2e

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

const retainPatch = `--patch={"spec": {"persistentVolumeReclaimPolicy": "Retain"}}`

type recoveryPlan struct {
	Items []struct {
		Name, Action, Reason string
		Claim                struct{ Name string }
		Commands             []string
		Done                 bool
	}
}

func (p recoveryPlan) String() string {
	var items []string
	for _, item := range p.Items {
		items = append(items, fmt.Sprint(item.Claim.Name, " ", item.Action, " ", item.Done))
	}
	return strings.Join(items, ", ")
}

func (a asker) recovers(want string, args ...string) (plan recoveryPlan) {
	a.t.Helper()
	a.s.Must(a.decode(&plan, append([]string{"recover", "--yes"}, args...)...))
	equal(a.t, "the recovery", plan.String(), want)
	return plan
}

// runSetOn starts StatefulSet db with its first claim, data-db-0, on a node. Its pod has written a file, and may also
// run on the others.
func runSetOn(s *harness.Scenario, node *harness.Node, others ...*harness.Node) harness.Volume {
	volume, pod := provision(s, "data-db-0", node), harness.NewPod("db", harness.Mount("data"))
	for _, n := range append(others, node) {
		harness.Tolerate(n)(pod)
	}
	pod.Spec.Volumes = nil
	_, err := s.Client.AppsV1().StatefulSets(s.Namespace).Create(s.Ctx, &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Name: "db"},
		Spec: appsv1.StatefulSetSpec{
			Selector: &metav1.LabelSelector{MatchLabels: pod.Labels},
			Template: corev1.PodTemplateSpec{
				ObjectMeta: metav1.ObjectMeta{Labels: pod.Labels}, Spec: pod.Spec,
			},
			VolumeClaimTemplates: []corev1.PersistentVolumeClaim{*harness.NewClaim("data")},
		},
	}, metav1.CreateOptions{})
	s.Must(err)
	s.WaitRunning("db-0")
	s.Exec("db-0", "echo precious | dd of=/data/file conv=fsync")
	return volume
}

// killAndTell spares a test the 50 s that Kubernetes takes to notice, and each command its wait for the dead driver.
func killAndTell(s *harness.Scenario, node *harness.Node) {
	node.Kill()
	kubectl(s, "patch", "node", node.Name, "--subresource=status",
		`--patch={"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}`)
	kubectl(s, "--namespace", harness.DriverNamespace, "delete", "pods", "--force",
		"--field-selector=spec.nodeName="+node.Name)
}

func waitRunningAwayFrom(s *harness.Scenario, pod string, node *harness.Node) *corev1.Pod {
	s.Eventually("pod "+pod+" to leave "+node.Name, func() error {
		now, err := s.Client.CoreV1().Pods(s.Namespace).Get(s.Ctx, pod, metav1.GetOptions{})
		if err == nil && now.Spec.NodeName == node.Name {
			return fmt.Errorf("it is %s there", now.Status.Phase)
		}
		return err
	})
	return s.WaitRunning(pod)
}

func recordFile(v harness.Volume) string {
	return filepath.Join(v.Disk(), ".localpath/volumes", v.PV.Name+".json")
}

func TestRecoverFollowsADiskToANodeOfAnotherName(t *testing.T) {
	s := parallel(t)
	admin, old, heir := asAdmin(t, s), s.AddNode(harness.NodeConfig{}), s.NewNode(harness.NodeConfig{})
	runSetOn(s, old, heir)
	s.TakeSnapshot("before", "data-db-0")
	halfway := map[string]harness.Volume{"fenced": provision(s, "fenced", old), "arrived": provision(s, "arrived", old)}
	deleted, uid := provision(s, "deleted", old), s.Claim("data-db-0").UID
	admin.recovers("")

	killAndTell(s, old)
	s.DeleteClaim("deleted")
	s.WaitPV(deleted.PV.Name, corev1.VolumeReleased)
	for state, v := range halfway { // as a move leaves them when its cluster is lost
		kubectl(s, "patch", "pv", v.PV.Name, retainPatch)
		s.DeleteClaim(v.PV.Spec.ClaimRef.Name)
		deletePV(s, v.PV.Name)
		record, err := os.ReadFile(old.File(recordFile(v)))
		s.Must(err)
		sameLength := fmt.Appendf(nil, `%-10s"since":`, `"`+state+`",`)
		s.Must(os.WriteFile(old.File(recordFile(v)),
			bytes.Replace(record, []byte(`"ready", "since": `), sameLength, 1), 0o600))
	}
	s.Must(os.Rename(old.File(harness.DefaultDisk), heir.File(harness.DefaultDisk)))
	heir.Boot()
	heir.WaitDriver()
	heir.DriverCommand("accept-disk", harness.DefaultDisk)

	admin.explains("data-db-0", "DiskMoved", old.Name, "recover --node "+heir.Name)
	admin.refuses("`kubectl localpath recover` first", "forget", old.Name, "--yes")
	admin.refuses("pass --yes", "recover")
	admin.run("recover", "--dry-run")
	admin.recovers("arrived skip false, data-db-0 rebind true, deleted rebind true, fenced skip false")
	equal(t, "the pod's node", waitRunningAwayFrom(s, "db-0", old).Spec.NodeName, heir.Name)
	equal(t, "the file", s.Exec("db-0", "cat /data/file"), "precious")
	equal(t, "the claim's UID", s.Claim("data-db-0").UID, uid)
	equal(t, "the policy", s.WaitBound("data-db-0").Spec.PersistentVolumeReclaimPolicy,
		corev1.PersistentVolumeReclaimDelete)
	equal(t, "the policy with no claim", s.WaitPV(deleted.PV.Name, corev1.VolumeReleased).
		Spec.PersistentVolumeReclaimPolicy, corev1.PersistentVolumeReclaimRetain)

	admin.refuses("not all that was named could be recovered", "recover", "arrived", "fenced", "--yes")
	admin.recovers("arrived create true, fenced create true",
		halfway["arrived"].PV.Spec.CSI.VolumeHandle, halfway["fenced"].PV.Spec.CSI.VolumeHandle)
	admin.recovers("")
	s.CreateClaim("restored", harness.FromSnapshot("before"))
	s.RunPod("reader", harness.Mount("restored"), harness.Mount("arrived"), harness.Mount("fenced"), harness.On(heir))
	equal(t, "the snapshot's file", s.Exec("reader", "cat /restored/file"), "precious")
	onDisk := nameOnDisk(s, "before")
	contains(t, "the snapshot's traces", heir.Traces(harness.DefaultDisk, onDisk), onDisk)
	s.DeleteSnapshot("before")
	s.WaitNoTrace(heir, harness.DefaultDisk, onDisk)
}

func TestRecoverMakesTheClaimsOfALostClusterAgain(t *testing.T) {
	s := parallel(t)
	admin, node := asAdmin(t, s), s.SharedNodes(1)[0]
	class := s.CreateClass(harness.Parameters(map[string]string{"sizeLimit": "hard"}))
	labelled := func(claim *corev1.PersistentVolumeClaim) { claim.Labels = map[string]string{"app": "db"} }
	volumes := []harness.Volume{
		fill(s, "data", node, harness.Class(class), harness.Size("32Mi"),
			harness.Access(corev1.ReadWriteOncePod), labelled),
		fill(s, "waiting", node), fill(s, "remade", node),
	}
	for _, v := range volumes {
		kubectl(s, "patch", "pv", v.PV.Name, retainPatch)
	}
	for _, v := range volumes {
		waitRecorded(s, v, v.PV.Name, `"Retain"`)
		vanish(s, "pv/"+v.PV.Name)
	}
	kubectl(s, "delete", "namespace", s.Namespace)

	admin.shell(admin.explains("data", "Recoverable", node.Name).Command + " --yes --node-timeout=1m")
	claim := s.Claim("data")
	equal(t, "the claim",
		fmt.Sprint(*claim.Spec.StorageClassName, claim.Spec.AccessModes, claim.Labels, claim.Status.Capacity.Storage()),
		class+"[ReadWriteOncePod] map[app:db] 32Mi")
	equal(t, "the policy", s.WaitBound("data").Spec.PersistentVolumeReclaimPolicy, corev1.PersistentVolumeReclaimRetain)

	s.CreateClaim("waiting")
	empty := provision(s, "remade", node, func(claim *corev1.PersistentVolumeClaim) {
		claim.Annotations = map[string]string{"localpath.csi/start-empty": "true"}
	})
	admin.run("recover", "--dry-run")
	plan := admin.recovers("remade skip false, waiting create true")
	equal(t, "the PV of the claim that was made again", s.Claim("remade").Spec.VolumeName, empty.PV.Name)
	admin.shell(plan.Items[0].Commands[1] + "; " + plan.Items[0].Commands[2] + " --yes --node-timeout=1m")

	// A claim whose PV alone was deleted keeps its identity.
	lost := s.WaitBound("waiting")
	kubectl(s, "delete", "pv", lost.Name, "--wait=false")
	kubectl(s, "patch", "pv", lost.Name, `--patch={"metadata": {"finalizers": null}}`, "--type=merge")
	admin.explains("waiting", "PVMissing", "recover waiting")
	admin.recovers("waiting create true")
	equal(t, "the claim's UID", s.Claim("waiting").UID, lost.Spec.ClaimRef.UID)

	s.RunPod("reader", harness.Mount("data"), harness.Mount("waiting"), harness.Mount("remade"))
	equal(t, "the files", s.Exec("reader", "cat /data/file /waiting/file /remade/file"), "data\nwaiting\nremade")
}

func TestForgetFreesWhatANodeStrandedAndKeepsItsData(t *testing.T) {
	s := parallel(t)
	admin, node := asAdmin(t, s), s.AddNode(harness.NodeConfig{})
	volume := runSetOn(s, node)
	s.TakeSnapshot("before", "data-db-0")
	admin.refuses("move --from "+node.Name, "forget", node.Name, "--yes")

	killAndTell(s, node)
	for i := range 100 {
		pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{
			Name: fmt.Sprint(s.Namespace, "-", i), Annotations: volume.PV.Annotations, Finalizers: volume.PV.Finalizers,
		}, Spec: *volume.PV.Spec.DeepCopy()}
		pv.Spec.ClaimRef.Name, pv.Spec.CSI.VolumeHandle = pv.Name, fmt.Sprint(pv.Spec.CSI.VolumeHandle, i)
		_, err := s.Client.CoreV1().PersistentVolumes().Create(s.Ctx, pv, metav1.CreateOptions{})
		s.Must(err)
	}
	s.WaitPV(s.Namespace+"-99", corev1.VolumeReleased)
	bystander := provision(s, "bystander", s.SharedNodes(1)[0])
	s.CreateClaim("unmade", harness.SelectedNode(node))
	s.WaitEvent("unmade", "ExternalProvisioning")

	var plan struct{ Volumes, Pods, Snapshots, WaitingClaims []any }
	s.Must(admin.decode(&plan, "forget", node.Name, "--dry-run"))
	equal(t, "the plan", fmt.Sprint(len(plan.Volumes), len(plan.Pods), len(plan.Snapshots), len(plan.WaitingClaims)),
		"101 1 1 1")
	equal(t, "the PVs after a dry run", len(s.PVs()), 102)
	admin.run("forget", node.Name, "--yes")

	waitRunningAwayFrom(s, "db-0", node)
	equal(t, "the new volume's files", s.Exec("db-0", "ls /data"), "")
	equal(t, "the PVs that are left", len(s.PVs()), 2)
	equal(t, "the bystander's policy", s.WaitBound("bystander").Spec.PersistentVolumeReclaimPolicy,
		bystander.PV.Spec.PersistentVolumeReclaimPolicy)
	equal(t, "the node of the unmade claim", s.Claim("unmade").Annotations["volume.kubernetes.io/selected-node"], "")
	kubectl(s, "--namespace", s.Namespace, "wait", "--for=delete", "--timeout=4m", "volumesnapshot/before")

	node.Boot()
	waitWarnings(s, node, "DataOrphaned")
	var orphans struct{ Items []struct{ Kind string } }
	s.Eventually("the node's orphans", func() error {
		if err := admin.decode(&orphans, "volumes", "--orphans", "--node", node.Name); err != nil ||
			len(orphans.Items) == 0 {
			return fmt.Errorf("there are none: %w", err)
		}
		return nil
	})
	equal(t, "the orphans", fmt.Sprint(orphans.Items), "[{snapshot} {record}]")
	equal(t, "the old file", volume.ReadFile("file"), "precious")
	advice := admin.recovers("data-db-0 skip false").Items[0].Commands
	equal(t, "advice to restore beside", slices.ContainsFunc(advice, func(c string) bool {
		return strings.Contains(c, "trash restore")
	}), true)
	admin.shell(advice[0] + " --yes --node-timeout=1m")
	equal(t, "the old volume's claim", s.WaitVolume("data-db-0-old").Path, volume.Path)
}
