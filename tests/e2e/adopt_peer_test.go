//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/adopt"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

const (
	peerName         = "rancher.io/local-path"
	defaultClassMark = "storageclass.kubernetes.io/is-default-class"
)

// peerSetup is what a distribution changes in local-path-provisioner's own manifest.
type peerSetup struct {
	namespace, provisioner, class, base string
	annotations                         map[string]string // of the class
	moreSetup                           string            // a line for the setup script
	// if set, it differs from the hostname label, by which local-path pins a PV
	nodeName string
}

// localPath is the real local-path-provisioner, with a node of the test's own to make volumes on.
type localPath struct {
	peerSetup
	t    *testing.T
	s    *harness.Scenario
	node *harness.Node
	args []string // that make adopt see this one alone
}

// ownLocalPath is set up as upstream does it, under names that no other test has.
func ownLocalPath(t *testing.T, s *harness.Scenario, volumeType, nodeName string) *localPath {
	p := installLocalPath(t, s, peerSetup{
		namespace: s.Namespace, provisioner: "example.com/" + s.Namespace, class: s.Namespace,
		base:        "/opt/local-path-provisioner",
		annotations: map[string]string{"defaultVolumeType": volumeType}, nodeName: nodeName,
	})
	p.args = []string{
		"--namespace", s.Namespace, "--provisioner", p.provisioner, "--config", s.Namespace + "/local-path-config",
	}
	return p
}

func installLocalPath(t *testing.T, s *harness.Scenario, setup peerSetup) *localPath {
	s.LoadPeer()
	const stockSetup = `mkdir -m 0777 -p "$VOL_DIR"`
	annotations, err := json.Marshal(setup.annotations)
	s.Must(err)
	manifest := s.PeerManifest()
	for _, change := range [][2]string{
		{"namespace: local-path-storage", "namespace: " + setup.namespace},
		{"local-path-provisioner-role", s.Namespace},
		{"local-path-provisioner-bind", s.Namespace},
		{"/opt/local-path-provisioner", setup.base},
		{stockSetup, stockSetup + "\n    " + setup.moreSetup},
		{"            - start\n", "            - start\n            - --provisioner-name=" + setup.provisioner + "\n"},
		{
			"  name: local-path\nprovisioner: " + peerName, fmt.Sprintf("  name: %s\n  annotations: "+
				"%s\nprovisioner: %s", setup.class, annotations, setup.provisioner),
		},
	} {
		contains(t, "local-path's manifest", manifest, change[0])
		manifest = strings.ReplaceAll(manifest, change[0], change[1])
	}
	namespace, manifest, _ := strings.Cut(manifest, "\n---\n")
	contains(t, "the first object of local-path's manifest", namespace, "kind: Namespace")
	if setup.namespace != s.Namespace && setup.namespace != metav1.NamespaceSystem {
		s.Must(s.Apply(namespace))
		s.Cleanup(func() { kubectl(s, "delete", "namespace", setup.namespace, "--wait=false") })
	}
	s.Cleanup(func() {
		remove := s.Command(s.Ctx, "kubectl", "delete", "--ignore-not-found", "--wait=false", "--filename=-")
		remove.Stdin = strings.NewReader(manifest)
		s.Must(remove.Run())
		for _, pv := range s.PVs() { // their node is gone by now
			kubectl(s, "delete", "pv", pv.Name, "--ignore-not-found", "--wait=false")
		}
	})
	s.Must(s.Apply(manifest))
	return &localPath{peerSetup: setup, t: t, s: s, node: s.AddNode(harness.NodeConfig{Name: setup.nodeName})}
}

// run runs adopt with --yes, and gives its JSON, what it said to the user, and how it ended.
func (p *localPath) run(args ...string) (plan adopt.Plan, said string, err error) {
	p.t.Helper()
	out, said, err := p.s.PluginStreams(slices.Concat([]string{"adopt", "--yes", "--output=json"}, p.args, args)...)
	p.t.Logf("adopt %s:\n%s", strings.Join(args, " "), said)
	p.s.Must(json.Unmarshal([]byte(out), &plan))
	return plan, said, err
}

func (p *localPath) mustRun(args ...string) (adopt.Plan, string) {
	p.t.Helper()
	plan, said, err := p.run(args...)
	p.s.Must(err)
	return plan, said
}

func (p *localPath) wantOutcome(plan adopt.Plan, claim string, status adopt.Status, reason string) {
	p.t.Helper()
	i := slices.IndexFunc(plan.Volumes, func(v *adopt.Volume) bool { return v.Claim == p.s.Namespace+"/"+claim })
	if i < 0 {
		p.t.Fatalf("the plan does not name claim %s", claim)
	}
	equal(p.t, "the status of "+claim, plan.Volumes[i].Status, status)
	contains(p.t, "the reason for "+claim, plan.Volumes[i].Reason, reason)
}

// wantTheirs checks that a claim is bound to a PV of local-path's, and gives it with its directory.
func (p *localPath) wantTheirs(claim string) (*corev1.PersistentVolume, string) {
	p.t.Helper()
	pv := p.s.WaitBound(claim)
	equal(p.t, "the provisioner of "+claim, pv.Annotations["pv.kubernetes.io/provisioned-by"], p.provisioner)
	if pv.Spec.Local != nil {
		return pv, pv.Spec.Local.Path
	}
	return pv, pv.Spec.HostPath.Path
}

func (p *localPath) storageClass() *storagev1.StorageClass {
	class, err := p.s.Client.StorageV1().StorageClasses().Get(p.s.Ctx, p.class, metav1.GetOptions{})
	p.s.Must(err)
	return class
}

func (p *localPath) waitGone(directory string) {
	p.s.Eventually(directory+" to go", func() error {
		_, err := p.node.TryRun(`test ! -e "$1"`, directory)
		return err
	})
}

// recordScript numbers its records on from those that it finds, and ends once its container has a file /restart.
func recordScript(claim string) harness.PodOption {
	return harness.Script(`touch /` + claim + `/lines; n=$(wc -l </` + claim + `/lines)
		while [ ! -e /restart ]; do n=$((n + 1)); echo $n >>/` + claim + `/lines; sleep 0.1; done`)
}

// recorder is a writer on a volume of local-path's, whose container can be restarted.
func (p *localPath) recorder(name string) *writer {
	pod := p.s.WaitRunning(name)
	_, directory := p.wantTheirs(name)
	return &writer{
		s: p.s, name: name, container: harness.Container(pod, "main").ContainerID, volume: harness.Volume{
			Node: p.node, Path: directory,
		},
	}
}

// restartContainer checks that the next container goes on with the same records.
func restartContainer(t *testing.T, w *writer) {
	t.Helper()
	w.s.Eventually("a way into pod "+w.name, func() error {
		_, err := w.s.TryExec(w.name, "touch /restart")
		return err
	})
	w.s.Eventually("a new container in pod "+w.name, func() error {
		status := harness.Container(w.s.Pod(w.name), "main")
		if status.ContainerID == w.container || status.State.Running == nil {
			return fmt.Errorf("it is %v", &status.State)
		}
		w.container = status.ContainerID
		return nil
	})
	w.checkUndisturbed(t)
}

// waitMount waits until the kubelet has a mount of a kind, such as csi, for a pod's claim of the same name.
func (p *localPath) waitMount(pod, kind string) {
	// A changed pod makes the kubelet look at its volumes now.
	kubectl(p.s, "annotate", "--namespace", p.s.Namespace, "pod", pod, "--overwrite", "e2e="+kind)
	point := fmt.Sprintf("/pods/%s/volumes/kubernetes.io~%s/%s", p.s.Pod(pod).UID, kind, p.s.Claim(pod).Spec.VolumeName)
	p.s.Eventually("a mount at "+point, func() error {
		_, err := p.node.TryRun(`grep -qF "$1" /proc/self/mountinfo`, point)
		return err
	})
}

func noClass(claim *corev1.PersistentVolumeClaim) { claim.Spec.StorageClassName = nil }
