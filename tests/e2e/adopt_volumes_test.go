//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/adopt"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestAdoptRefusesByNameAndTakesTheRest(t *testing.T) {
	s := parallel(t)
	p := ownLocalPath(t, s, "hostPath", s.Namespace+".example.com")
	for _, name := range []string{"overfull", "missing", "twin"} {
		s.CreateClaim(name, harness.Class(p.class), harness.SelectedNode(p.node), harness.Size("1Mi"))
	}
	model, overfull := p.wantTheirs("overfull")
	_, missing := p.wantTheirs("missing")
	_, twin := p.wantTheirs("twin")
	fields, released, outside := p.base+"/fields", p.base+"/released", "/srv/decoy"
	p.node.Run(`rmdir "$1"; head -c 3000000 /dev/zero >"$2/big"; shift 2; for d; do mkdir -p "$d"; `+
		`echo kept >"$d/file"; done`,
		missing, overfull, twin, fields, released, outside)

	// Shapes that this version of local-path does not make.
	craft := func(claim, directory string, change func(*corev1.PersistentVolume)) {
		pv := &corev1.PersistentVolume{
			ObjectMeta: metav1.ObjectMeta{Name: s.Namespace + "-" + claim}, Spec: *model.Spec.DeepCopy(),
		}
		pv.Annotations = map[string]string{"pv.kubernetes.io/provisioned-by": p.provisioner}
		pv.Spec.HostPath.Path, pv.Spec.ClaimRef = directory, &corev1.ObjectReference{
			Namespace: s.Namespace, Name: claim,
		}
		pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
		change(pv)
		_, err := s.Client.CoreV1().PersistentVolumes().Create(s.Ctx, pv, metav1.CreateOptions{})
		s.Must(err)
		s.WaitPV(pv.Name, corev1.VolumeAvailable)
		s.CreateClaim(claim, harness.Class(p.class), harness.VolumeName(pv.Name), harness.Size("1Mi"))
		s.WaitBound(claim)
	}
	asIs := func(*corev1.PersistentVolume) {}
	craft("other-twin", twin+"/", asIs)
	craft("outside", outside, asIs)
	craft("released", released, asIs)
	craft("shared", p.base+"/shared", func(pv *corev1.PersistentVolume) { pv.Spec.NodeAffinity = nil })
	craft("fields", fields, func(pv *corev1.PersistentVolume) {
		terms := pv.Spec.NodeAffinity.Required.NodeSelectorTerms
		terms[0] = corev1.NodeSelectorTerm{MatchFields: []corev1.NodeSelectorRequirement{
			{Key: "metadata.name", Operator: corev1.NodeSelectorOpIn, Values: []string{p.node.Name}},
		}}
	})
	s.DeleteClaim("released")
	s.WaitPV(s.Namespace+"-released", corev1.VolumeReleased)

	plan, said, err := p.run("--all")
	contains(t, "how adopt ended", fmt.Sprint(err), "exit status 1")
	contains(t, "its last words", said, "5 not adopted")
	for claim, reason := range map[string]string{
		"missing": "is missing on node", "twin": s.Namespace + "-other-twin", "other-twin": s.Claim("twin").
				Spec.VolumeName,
		"outside": "under no configured path", "shared": "under no sharedFileSystemPath",
	} {
		p.wantOutcome(plan, claim, adopt.Refused, reason)
		p.wantTheirs(claim)
	}
	equal(t, "the refused directories",
		p.node.Run(`test ! -e "$1"; ls -A "$2"; cat "$2/file" "$3/file"`, missing, outside, twin), "file\nkept\nkept")
	for _, claim := range []string{"overfull", "fields", "released"} {
		p.wantOutcome(plan, claim, adopt.Done, "")
	}
	equal(t, "the Released PV's path",
		s.WaitPV(s.Namespace+"-released", corev1.VolumeReleased).Spec.CSI.VolumeAttributes["path"], released)

	pod := s.RunPod("app", harness.Mount("overfull"), harness.Mount("fields"), harness.Tolerate(p.node))
	equal(t, "the pod's node", pod.Spec.NodeName, p.node.Name)
	equal(t, "what the pod finds", s.Exec("app",
		"cat /fields/file; cat /overfull/big /overfull/big >/overfull/more; wc -c </overfull/more"), "kept\n6000000")
}

func TestAdoptLeavesFilesAloneAndCanBeUndone(t *testing.T) {
	s := parallel(t)
	p := ownLocalPath(t, s, "local", "") // local-path erases nothing on a node whose name is not its hostname
	kubectl(s, "patch", "storageclass", p.class, "--patch", `{"allowVolumeExpansion": true}`)
	s.CreateClaim("single", harness.Class(p.class), harness.Access(corev1.ReadWriteOncePod))
	s.CreatePod("single", harness.Mount("single"), harness.On(p.node), recordScript("single"))
	s.CreateClaim("keys", harness.Class(p.class), func(claim *corev1.PersistentVolumeClaim) {
		claim.Annotations = map[string]string{"volumeType": "hostPath"}
	})
	s.CreatePod("keys", harness.Mount("keys"), harness.On(p.node), user(1000, new(int64(2000))))
	single := p.recorder("single")
	s.WaitRunning("keys")
	s.Exec("keys", makeDatabase, "/keys")
	const listing = `cd /keys; stat -c '%n %a %u:%g' . db db/key log`
	files := s.Exec("keys", listing)
	original, _ := p.wantTheirs("single")

	plan, _ := p.mustRun("--all")
	p.wantOutcome(plan, "keys", adopt.Done, "")
	p.wantOutcome(plan, "single", adopt.Done, "")
	p.waitMount("keys", "csi")
	s.DeletePod("keys")
	s.RunPod("keys", harness.Mount("keys"), harness.On(p.node), user(1000, new(int64(2000))))
	equal(t, "the database's files under its fsGroup", s.Exec("keys", listing), files)

	p.waitMount("single", "csi")
	restartContainer(t, single)
	grow(t, s, "single", "1Gi")

	plan, _ = p.mustRun("--all", "--undo")
	p.wantOutcome(plan, "single", adopt.Done, "")
	back, directory := p.wantTheirs("single")
	equal(t, "the source after an undo", back.Spec.PersistentVolumeSource.String(),
		original.Spec.PersistentVolumeSource.String())
	equal(t, "the affinity after an undo", back.Spec.NodeAffinity.String(), original.Spec.NodeAffinity.String())
	equal(t, "the size after an undo", back.Spec.Capacity.Storage().String(), "1Gi")
	equal(t, "a record after an undo", strings.Contains(p.node.DriverCommand("volumes", "--output=json"), `"adopted"`),
		false)
	single.checkUndisturbed(t)

	// An adoption that got no further than the node's record is undone too.
	record := s.Command(s.Ctx, "kubectl", "--namespace", harness.DriverNamespace, "exec", "-i", p.node.DriverPod().Name,
		"--", "localpath-csi", "adopt")
	record.Stdin = strings.NewReader(fmt.Sprintf(`[{"name": %q, "path": %q, "bases": [%q]}]`, back.Name,
		directory, p.base))
	s.Must(record.Run())
	plan, _ = p.mustRun("--all", "--undo")
	p.wantOutcome(plan, "single", adopt.Done, "")
	p.wantOutcome(plan, "keys", adopt.Unchanged, "")
	equal(t, "a record after a second undo",
		strings.Contains(p.node.DriverCommand("volumes", "--output=json"), `"adopted"`), false)

	p.node.RestartKubelet()
	restartContainer(t, single)
	s.DeletePod("single")
	s.DeleteClaim("single")
	p.waitGone(directory) // by local-path
}
