//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// vanish removes an object so that no controller acts on its deletion. To a node, that is how a cluster is lost.
func vanish(s *harness.Scenario, object string) {
	kubectl(s, "--namespace", s.Namespace, "delete", object, "--wait=false")
	s.Eventually(object+" to go", func() error {
		_, _ = s.Kubectl("--namespace", s.Namespace, "patch", object, "--type=merge",
			`--patch={"metadata": {"finalizers": null}}`)
		if left := kubectl(s, "--namespace", s.Namespace, "get", object, "--ignore-not-found"); left != "" {
			return errors.New(left)
		}
		return nil
	})
}

func loseClaim(s *harness.Scenario, name string) {
	vanish(s, "pv/"+s.Claim(name).Spec.VolumeName)
	s.DeleteClaim(name)
}

// waitRecorded waits until some record on a volume's disk has a text.
func waitRecorded(s *harness.Scenario, v harness.Volume, record, text string) {
	s.Eventually("a record to have "+text, func() error {
		_, err := v.Node.TryRun(`grep -qF "$2" `+v.Disk()+`/.localpath/volumes/$1.json`, record, text)
		return err
	})
}

// waitAnnounced waits until a node has told the others that it has the data of these claims.
func waitAnnounced(s *harness.Scenario, node *harness.Node, claims ...string) {
	s.Eventually("the node's report", func() error {
		report, err := s.Kubectl("get", "localpathnode", node.Name, "--output=jsonpath={.status.keptData}")
		if err != nil {
			return err
		}
		for _, claim := range claims {
			if !strings.Contains(report, harness.ClaimDigest(s.Namespace, claim)) {
				return fmt.Errorf("it lacks %s: %s", claim, report)
			}
		}
		return nil
	})
}

// waitHeld waits for the event that says why a claim has no volume, and gives the first command in it.
func waitHeld(t *testing.T, s *harness.Scenario, name string) (command string) {
	t.Helper()
	s.Eventually("claim "+name+" to be held", func() error {
		claim := s.Claim(name)
		if claim.Spec.VolumeName != "" {
			t.Fatalf("claim %s has started empty, on PV %s", name, claim.Spec.VolumeName)
		}
		events := kubectl(s, "--namespace", s.Namespace, "get", "events",
			"--field-selector=involvedObject.uid="+string(claim.UID))
		if command = regexp.MustCompile("kubectl localpath recover [^`]+").FindString(events); command == "" {
			return fmt.Errorf("its events are:\n%s", events)
		}
		return nil
	})
	return command + " --yes --node-timeout=1m"
}

func TestClaimsAppliedBeforeRecoverWaitForTheirData(t *testing.T) {
	s := parallel(t)
	admin, nodes := asAdmin(t, s), s.SharedNodes(2)
	data := fill(s, "data", nodes[0])
	s.DeletePod("data")
	for _, v := range []harness.Volume{data, provision(s, "here", nodes[0]), provision(s, "scratch", nodes[0])} {
		waitRecorded(s, v, v.PV.Name, "accessModes")
		loseClaim(s, v.PV.Spec.ClaimRef.Name)
	}
	waitAnnounced(s, nodes[0], "data", "here", "scratch")

	s.CreateClaim("data", harness.SelectedNode(nodes[1]))
	s.CreateClaim("scratch", harness.SelectedNode(nodes[1]))
	s.CreateClaim("here", harness.SelectedNode(nodes[0]))
	for _, claim := range []string{"data", "here", "scratch"} {
		waitHeld(t, s, claim)
	}
	provision(s, "unrelated", nodes[1])
	admin.explains("data", "Recoverable", nodes[0].Name, "recover data", "start-empty")
	asTenant(t, s).explains("data", "Recoverable", "recover data")

	kubectl(s, "--namespace", s.Namespace, "annotate", "pvc", "scratch", "localpath.csi/start-empty=true")
	equal(t, "the node of the empty volume", s.WaitVolume("scratch").Node.Name, nodes[1].Name)
	admin.recovers("data create true, here create true, scratch skip false")
	s.RunPod("data", harness.Mount("data"))
	waitFilled(t, s, "data")
}

func TestRecoverBringsBackPoliciesAnnotationsAndSnapshots(t *testing.T) {
	s := parallel(t)
	admin := asAdmin(t, s)
	data := fill(s, "data", s.SharedNodes(1)[0])
	s.DeletePod("data")
	s.TakeSnapshot("monday", "data")
	kubectl(s, "--namespace", s.Namespace, "annotate", "pvc/data", "pv/"+data.PV.Name, "example.com/owner=alice")
	kubectl(s, "--namespace", s.Namespace, "label", "volumesnapshot/monday", "of="+s.Namespace)
	waitRecorded(s, data, data.PV.Name, "volumeAnnotations")
	waitRecorded(s, data, "snapshot-*", `"of": "`+s.Namespace)
	loseClaim(s, "data") // first, or the snapshot-controller would make the content again from it
	vanish(s, "volumesnapshotcontent/"+s.SnapshotStatus("monday", "boundVolumeSnapshotContentName"))
	vanish(s, "volumesnapshot/monday")

	admin.recovers("data create true")
	pv, claim := s.WaitBound("data"), s.Claim("data")
	equal(t, "the policy", pv.Spec.PersistentVolumeReclaimPolicy, corev1.PersistentVolumeReclaimDelete)
	equal(t, "the annotations", claim.Annotations["example.com/owner"]+pv.Annotations["example.com/owner"],
		"alicealice")
	equal(t, "the old scheduler's choice", claim.Annotations["volume.kubernetes.io/selected-node"], "")
	s.WaitSnapshot("monday")
	contains(t, "the labelled snapshots", kubectl(s, "--namespace", s.Namespace, "get", "volumesnapshots", "-l", "of"),
		"monday")
	s.CreateClaim("restored", harness.FromSnapshot("monday"))
	s.RunPod("reader", harness.Mount("restored"), harness.On(data.Node))
	equal(t, "the snapshot's file", s.Exec("reader", "cat /restored/file"), "data")
	s.DeleteSnapshot("monday")
	s.Eventually("the snapshot to be erased", func() error {
		_, err := data.Node.TryRun(`! grep -qsF "$2" "$1"/.localpath/volumes/snapshot-*`, data.Disk(), s.Namespace)
		return err
	})
}

func TestAClaimDeletedOnPurposeStaysDeleted(t *testing.T) {
	s := parallel(t)
	admin, class := asAdmin(t, s), harness.Class(s.CreateClass(harness.Retain))
	old := provision(s, "data", s.SharedNodes(1)[0], class)
	waitRecorded(s, old, old.PV.Name, "accessModes")
	s.DeleteClaim("data")
	deletePV(s, old.PV.Name)
	s.Eventually("recover to leave it alone", func() error {
		var plan recoveryPlan
		if s.Must(admin.decode(&plan, "recover", "--dry-run")); plan.String() != "data skip false" {
			return fmt.Errorf("the plan is %s", plan)
		}
		return nil
	})
	contains(t, "the orphans", admin.run("volumes", "--orphans", "--node", old.Node.Name), old.Path)
	provision(s, "data", old.Node) // and nothing holds up a new claim of its name
	s.DeleteClaim("data")
	admin.recovers("data create true", old.PV.Name)
}

func TestAReinstalledChartIsLedToItsRetainedFiles(t *testing.T) {
	s := parallel(t)
	admin, nodes := asAdmin(t, s), s.SharedNodes(2)
	pattern := harness.Parameters(map[string]string{"pathPattern": "{{ .PVC.Namespace }}/{{ .PVC.Name }}/"})
	class := harness.Class(s.CreateClass(pattern, harness.Retain))
	old := fill(s, "data", nodes[0], class)
	waitAnnounced(s, nodes[0], "data")
	s.DeletePod("data")
	for _, node := range []*harness.Node{nodes[1], nodes[0]} {
		s.DeleteClaim("data")
		s.CreateClaim("data", class, harness.SelectedNode(node))
		admin.shell(waitHeld(t, s, "data"))
		equal(t, "the PV", s.WaitBound("data").Name, old.PV.Name)
	}
	s.RunPod("data", harness.Mount("data"))
	waitFilled(t, s, "data")
}

// A populator fills a claim of its own, and then points that claim's PV at the claim that named it as a source.
func TestAPopulatorHandsItsVolumeToAnotherClaim(t *testing.T) {
	s := parallel(t)
	admin := asAdmin(t, s)
	prime := fill(s, "prime", s.SharedNodes(1)[0])
	s.DeletePod("prime")
	waitRecorded(s, prime, prime.PV.Name, "accessModes")
	target := s.CreateClaim("root-disk", harness.SelectedNode(prime.Node), func(claim *corev1.PersistentVolumeClaim) {
		claim.Spec.DataSourceRef = &corev1.TypedObjectReference{
			APIGroup: new("cdi.kubevirt.io"), Kind: "VolumeImportSource", Name: "os",
		}
	})
	kubectl(s, "patch", "pv", prime.PV.Name,
		fmt.Sprintf(`--patch={"spec": {"claimRef": {"name": "root-disk", "uid": %q}}}`, target.UID))
	equal(t, "the PV", s.WaitBound("root-disk").Name, prime.PV.Name)
	s.DeleteClaim("prime")

	contains(t, "the volumes", admin.run("volumes"), "root-disk")
	exported := admin.shell(`kubectl localpath export root-disk -n "$1" | tar -xOf -`, s.Namespace)
	contains(t, "the export's message", exported, s.Namespace+"/root-disk")
	contains(t, "the exported file", exported, "prime")
	waitRecorded(s, prime, prime.PV.Name, `"name": "root-disk"`)
	loseClaim(s, "root-disk")
	admin.recovers("root-disk create true")
}
