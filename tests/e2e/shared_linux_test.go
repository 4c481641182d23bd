//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

const sharePath, ownFolder = "/srv/share", "/srv/not-shared"

// sharingNodes gives the test nodes of its own, which have the entries "shared" and "own" in their configuration.
// The last has the share at /srv/later, and not yet at its path.
func sharingNodes(s *harness.Scenario, count int) (nodes []*harness.Node) {
	for range count {
		node := s.NewNode(harness.NodeConfig{})
		node.SetDiskFlags(fmt.Sprintf(`--config-json={"storageClassConfigs": {
			"shared": {"sharedFileSystemPath": %q}, "own": {"sharedFileSystemPath": %q}},
			"nodePathMap": [{"node": "DEFAULT_PATH_FOR_NON_LISTED_NODES", "paths": [%q]}]}`,
			sharePath, ownFolder, harness.DefaultDisk))
		nodes = append(nodes, node)
	}
	s.ShareAtBoot("/srv/later", nodes...)
	for i, node := range nodes {
		node.Boot()
		node.Run(`mkdir "$1" "$2"`, sharePath, ownFolder)
		if i < count-1 {
			node.Run(`mount --bind /srv/later "$1"`, sharePath)
		}
	}
	for _, node := range nodes {
		node.WaitDriver()
	}
	return nodes
}

// immediateOn keeps a class from the other tests' nodes, which do not know its entry.
func immediateOn(nodes ...*harness.Node) harness.ClassOption {
	return func(class *storagev1.StorageClass) {
		rule := corev1.TopologySelectorLabelRequirement{Key: harness.TopologyKey}
		for _, node := range nodes {
			rule.Values = append(rule.Values, node.Name)
		}
		class.VolumeBindingMode = new(storagev1.VolumeBindingImmediate)
		class.AllowedTopologies = []corev1.TopologySelectorTerm{
			{MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{rule}},
		}
	}
}

// wantKeptOff checks that a pod with the claim "site" and a local one gets to a node without the share in no way.
func wantKeptOff(t *testing.T, s *harness.Scenario, without, with *harness.Node) {
	s.CreateClaim("local")
	pod := s.RunPod("both", harness.Mount("site"), harness.Mount("local"), harness.OnAny(without, with),
		func(pod *corev1.Pod) {
			rules := pod.Spec.Affinity.NodeAffinity
			rules.PreferredDuringSchedulingIgnoredDuringExecution = []corev1.PreferredSchedulingTerm{{
				Weight: 100, Preference: corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{
					{Key: harness.TopologyKey, Operator: corev1.NodeSelectorOpIn, Values: []string{without.Name}},
				}},
			}}
		})
	equal(t, "the node of a pod that prefers one without its share", pod.Spec.NodeName, with.Name)
	s.Eventually("a move there to be refused", func() error {
		out, err := s.Plugin("move", "local", "-n", s.Namespace, "--to", without.Name, "--force", "--dry-run")
		if said := fmt.Sprint(out, err); !strings.Contains(said, "mount it at "+sharePath) {
			return errors.New(said)
		}
		return nil
	})
	s.DeletePod("both")
	s.DeleteClaim("local")
}

func TestASharedVolumeServesEveryNodeAndOutlivesItsMaker(t *testing.T) {
	s := parallel(t)
	useBucket(t, s)
	nodes := sharingNodes(s, 3)
	maker, second, late := nodes[0], nodes[1], nodes[2]
	claimOf := func(name string, parameters map[string]string, on ...*harness.Node) {
		class := s.CreateClass(harness.Parameters(parameters), immediateOn(on...))
		s.CreateClaim(name, harness.Class(class), harness.Access(corev1.ReadWriteMany))
	}
	claimOf("site", map[string]string{"storageClassConfig": "shared"}, maker)
	claimOf("own", map[string]string{"storageClassConfig": "own"}, second)
	claimOf("hard", map[string]string{"storageClassConfig": "shared", "sizeLimit": "hard"}, second)
	pv := s.WaitBound("site")
	if pv.Spec.NodeAffinity != nil {
		t.Fatalf("the PV has affinity %v", pv.Spec.NodeAffinity)
	}
	s.WaitEvent("own", "ProvisioningFailed", "is not shared")
	s.WaitEvent("hard", "ProvisioningFailed", "cannot have sizeLimit: hard")
	s.DeleteClaim("own")

	for _, node := range nodes {
		s.CreatePod(node.Name, harness.Mount("site"), harness.On(node))
	}
	s.WaitEvent(late.Name, "FailedMount", sharePath+" is offline")
	equal(t, "what is under the unmounted paths", late.Run(`find "$1" "$2" -mindepth 1`, sharePath, ownFolder), "")
	wantKeptOff(t, s, late, second)
	late.Run(`mount --bind /srv/later "$1"`, sharePath)
	for _, node := range nodes {
		s.WaitRunning(node.Name)
		s.Exec(node.Name, `echo "$1" >>/site/file`, node.Name)
	}
	written := strings.Join([]string{maker.Name, second.Name, late.Name}, "\n")
	equal(t, "the file", s.Exec(maker.Name, "cat /site/file"), written)

	s.CreateSnapshot("busy", "site", harness.ShippedSnapshotClass)
	s.WaitEvent("busy", "SnapshotFailed", "a pause cannot span nodes")
	kubectl(s, "delete", "--namespace", s.Namespace, "volumesnapshot", "busy", "--wait=false")
	backup := points(s, "backup", "site")[0]
	localpath(s, "restore", "site", "--at", backup.ShortID(), "--to", "copy", "--node", maker.Name, "--yes")
	equal(t, "the restored claim's mode", s.Claim("copy").Spec.AccessModes[0], corev1.ReadWriteMany)

	s.DeletePod(maker.Name)
	maker.Kill()
	s.RunPod("copy", harness.Mount("copy"), harness.On(second))
	equal(t, "the restored file", s.Exec("copy", "cat /copy/file"), written)

	heal := late.CutOff()
	s.Must(s.Client.CoreV1().Pods(s.Namespace).Delete(s.Ctx, late.Name, *metav1.NewDeleteOptions(0)))
	s.DeletePod(second.Name)
	s.DeletePod("copy")
	s.DeleteClaim("site")
	s.DeleteClaim("copy")
	s.Eventually("the deletion to be refused", func() error {
		events, err := s.Kubectl("get", "events", "-n", "default", "--field-selector", "involvedObject.name="+pv.Name)
		if err == nil && !strings.Contains(events, "still mounted on node "+late.Name) {
			return fmt.Errorf("the events are:\n%s", events)
		}
		return err
	})
	equal(t, "the file under the cut-off pod", late.Run(`cat "$1/file"`, pv.Spec.CSI.VolumeAttributes["path"]), written)
	heal()
	s.Eventually("the share to be empty", func() error {
		if left := second.Run(`ls "$1"; ls "$1/.localpath/shared/volumes"`, sharePath); left != "" || len(s.PVs()) > 0 {
			return fmt.Errorf("it has %q, and there are %d PVs", left, len(s.PVs()))
		}
		return nil
	})
}
