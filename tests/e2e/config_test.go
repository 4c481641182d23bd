//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func setConfig(s *harness.Scenario, text string) {
	s.Must(s.Apply(fmt.Sprintf(`{"apiVersion": "v1", "kind": "ConfigMap",
		"metadata": {"namespace": %q, "name": "localpath-config"}, "data": {"config.json": %q}}`,
		harness.DriverNamespace, text)))
}

func waitDisk(s *harness.Scenario, node *harness.Node, path, state string) {
	s.Eventually(path+" to be "+state, func() error {
		listing := node.DriverCommand("disks")
		for line := range strings.Lines(listing) {
			if words := strings.Fields(line); len(words) > 1 && words[0] == path && words[1] == state {
				return nil
			}
		}
		return fmt.Errorf("the disks are:\n%s", listing)
	})
}

func TestConfigMapReloadsLive(t *testing.T) {
	s := alone(t)
	s.NeedLab("it changes the disks of every node")
	nodes := s.SharedNodes(2)
	node, gateway := nodes[0], nodes[1]
	old, driver := fill(s, "old", node), node.DriverPod()
	s.Cleanup(func() {
		kubectl(s, "-n", harness.DriverNamespace, "delete", "configmap", "localpath-config")
		for _, n := range nodes {
			waitDisk(s, n, harness.DefaultDisk, "online")
			n.WaitCapacity("localpath", func(bytes int64) bool { return bytes > 0 })
		}
	})
	fast := s.CreateClass()
	setConfig(s, fmt.Sprintf(`{
		"nodePathMap": [{"node": "DEFAULT_PATH_FOR_NON_LISTED_NODES", "paths": ["/srv/next"]},
			{"node": %q, "paths": []}],
		"storageClassConfigs": {%q: {"nodePathMap": [{"node": %q, "paths": ["/srv/fast"]}]}}}`, gateway.Name,
		fast, node.Name))
	waitDisk(s, node, harness.DefaultDisk, "draining")
	wantUnder := func(claim, disk string, options ...harness.ClaimOption) {
		s.CreateClaim(claim, append(options, harness.SelectedNode(node))...)
		contains(t, "the path of "+claim, s.WaitVolume(claim).Path, disk+"/pvc-")
	}
	wantUnder("new", "/srv/next")
	wantUnder("fast", "/srv/fast", harness.Class(fast))
	gateway.WaitCapacity("localpath", func(bytes int64) bool { return bytes == 0 })
	equal(t, "the driver's restarts", harness.Container(node.DriverPod(), "driver").RestartCount,
		harness.Container(driver, "driver").RestartCount)

	setConfig(s, `{"nodePathMap": [{"node": "n", "paths": ["relative"]}]}`)
	s.Eventually("one event about the bad edit", func() error {
		events, err := s.Client.CoreV1().Events(harness.DriverNamespace).List(s.Ctx,
			metav1.ListOptions{FieldSelector: "reason=InvalidConfig"})
		if err == nil &&
			(len(events.Items) == 0 || !strings.Contains(events.Items[len(events.Items)-1].Message, `"relative"`)) {
			return fmt.Errorf("the events are %v", events.Items)
		}
		return err
	})
	node.DeleteDriverPod()
	node.WaitDriver()
	wantUnder("after-bad-edit", "/srv/next")

	s.DeletePod("old")
	s.RunPod("old", harness.Mount("old"))
	waitFilled(t, s, "old")
	erase(s, "old", old)
}

func patternClass(s *harness.Scenario, pattern string, more ...string) harness.ClaimOption {
	parameters := map[string]string{"pathPattern": "{{ .PVC.Namespace }}/{{ .PVC.Name }}/" + pattern}
	for i := 0; i < len(more); i += 2 {
		parameters[more[i]] = more[i+1]
	}
	return harness.Class(s.CreateClass(harness.Parameters(parameters)))
}

func TestPathPatternUsesLabelsAndAnnotations(t *testing.T) {
	s := parallel(t)
	node := s.SharedNodes(1)[0]
	class := patternClass(s, `{{ .PVC.Labels.app }}/{{ index .PVC.Annotations "example.com/dir" }}`)
	with := func(dir string) harness.ClaimOption {
		return func(claim *corev1.PersistentVolumeClaim) {
			claim.Labels = map[string]string{"app": "db"}
			metav1.SetMetaDataAnnotation(&claim.ObjectMeta, "example.com/dir", dir)
		}
	}
	one, two := fill(s, "one", node, class, with("x")), fill(s, "two", node, class, with("x"))
	top := harness.DefaultDisk + "/" + s.Namespace
	equal(t, "the path", one.Path, top+"/one/db/x")

	s.CreateClaim("climber", class, with("../../two/db/x"), harness.SelectedNode(node))
	s.CreateClaim("bare", class, harness.SelectedNode(node))
	s.WaitEvent("climber", "ProvisioningFailed", `".." is not allowed`)
	s.WaitEvent("bare", "ProvisioningFailed", `no entry for key "app"`)

	eraseNested := func(name string, volume harness.Volume) {
		s.DeletePod(name)
		s.DeleteClaim(name)
		s.WaitNoTrace(node, harness.DefaultDisk, volume.PV.Name)
	}
	eraseNested("one", one)
	equal(t, "what is left", node.Run(`ls -A "$1"`, top), "two")
	waitFilled(t, s, "two")
	eraseNested("two", two)
	equal(t, "the parent", node.Run(`ls -d "$1" 2>/dev/null || true`, top), "")
}

// To the disk, a cluster that is made anew is one in which the claim and the PV have gone without a word.
func TestANewClusterReusesADirectoryOnlyWhenAsked(t *testing.T) {
	s := parallel(t)
	node := s.SharedNodes(1)[0]
	plain, reusing := patternClass(s, ""), patternClass(s, "", "reuseDirectory", "true")
	old := fill(s, "data", node, plain)
	s.DeletePod("data")
	loseClaim(s, "data")
	waitAnnounced(s, node, "data")

	s.CreateClaim("data", plain, harness.SelectedNode(node))
	waitHeld(t, s, "data")
	kubectl(s, "--namespace", s.Namespace, "annotate", "pvc", "data", "localpath.csi/start-empty=true")
	s.WaitEvent("data", "ProvisioningFailed", "overlaps volume "+old.PV.Spec.CSI.VolumeHandle)
	s.DeleteClaim("data")
	s.CreateClaim("data", reusing, harness.SelectedNode(node))
	s.RunPod("data", harness.Mount("data"))
	waitFilled(t, s, "data")
}

// The provisioner leaves this state behind if it restarts before it has made the PV, and the claim is deleted
// meanwhile.
func TestAVolumeThatNeverGotItsPVIsCleared(t *testing.T) {
	s := parallel(t)
	node := s.NewNode(harness.NodeConfig{})
	node.Boot()
	node.WaitDriver()
	s.Must(s.Apply(fmt.Sprintf(`
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: %[1]s}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [persistentvolumes]}]
  validations: [{expression: "!has(object.spec.claimRef) || object.spec.claimRef.__namespace__ != '%[1]s'"}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: %[1]s}
spec: {policyName: %[1]s, validationActions: [Deny]}`, s.Namespace)))
	s.Cleanup(func() {
		kubectl(s, "delete", "validatingadmissionpolicy,validatingadmissionpolicybinding", s.Namespace)
	})
	s.Eventually("the policy to refuse PVs", func() error {
		_, err := s.Client.CoreV1().PersistentVolumes().Create(s.Ctx, &corev1.PersistentVolume{
			ObjectMeta: metav1.ObjectMeta{Name: s.Namespace},
			Spec: corev1.PersistentVolumeSpec{
				ClaimRef: &corev1.ObjectReference{
					Namespace: s.Namespace, Name: "probe",
				}, AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
				Capacity: harness.NewClaim("probe").Spec.Resources.Requests,
				PersistentVolumeSource: corev1.PersistentVolumeSource{
					HostPath: &corev1.HostPathVolumeSource{Path: "/srv/probe"},
				},
			},
		}, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		if err == nil || !strings.Contains(err.Error(), "denied request") {
			return fmt.Errorf("a dry run gave %w", err)
		}
		return nil
	})
	pv := "pvc-" + string(s.CreateClaim("data", harness.SelectedNode(node)).UID)
	s.Eventually("the directory", func() error {
		_, err := os.Stat(node.File(fmt.Sprintf("%s/%s_%s_data", harness.DefaultDisk, pv, s.Namespace)))
		return err
	})
	node.DeleteDriverPod()
	s.DeleteClaim("data")
	s.WaitNoTrace(node, harness.DefaultDisk, pv)
}
