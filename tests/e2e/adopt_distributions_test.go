//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"path"
	"strings"
	"testing"

	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	typedstoragev1 "k8s.io/client-go/kubernetes/typed/storage/v1"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/adopt"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// distribution installs local-path as the default class, and starts a recorder named old on it.
func distribution(t *testing.T, setup peerSetup) (*localPath, *writer) {
	s := alone(t)
	setup.nodeName = s.Namespace + ".example.com"
	setup.provisioner, setup.annotations[defaultClassMark] = peerName, "true"
	s.Cleanup(func() {
		kubectl(s, "delete", "--namespace", harness.DriverNamespace, "configmap", "localpath-config",
			"--ignore-not-found")
	})
	p := installLocalPath(t, s, setup)
	s.CreateClaim("old", noClass)
	s.CreatePod("old", harness.Mount("old"), harness.On(p.node), recordScript("old"))
	return p, p.recorder("old")
}

// checkReplaced checks all that a user relies on after adopt --all --classes.
func checkReplaced(t *testing.T, p *localPath, old *writer) {
	s, class := p.s, p.storageClass()
	equal(t, "the class's provisioner", class.Provisioner, harness.DriverName)
	equal(t, "the class's default mark", class.Annotations[defaultClassMark], "true")
	adopted := s.WaitVolume("old")
	equal(t, "the adopted volume's path", adopted.Path, old.volume.Path)
	equal(t, "its reclaim policy", string(adopted.PV.Spec.PersistentVolumeReclaimPolicy), "Delete")
	p.waitMount("old", "csi")
	old.checkUndisturbed(t)

	s.CreateClaim("shipped", harness.SelectedNode(p.node))
	fresh := fill(s, "fresh", p.node, noClass)
	equal(t, "the folder of a new volume", path.Dir(fresh.Path), p.base)
	equal(t, "the folder of a volume of the shipped class", path.Dir(s.WaitVolume("shipped").Path), harness.DefaultDisk)
	grow(t, s, "old", "1Gi")

	restartContainer(t, old)
	p.node.RestartKubelet()
	restartContainer(t, old)
	if p.annotations["defaultVolumeType"] == "local" {
		p.waitMount("old", "local-volume") // it stays for as long as a container may start on it
	}
	erase(s, "old", adopted)
	equal(t, "the file of the new volume", fresh.ReadFile("file"), "fresh")
}

func TestAdoptAsKindSetsItUp(t *testing.T) {
	p, old := distribution(t, peerSetup{
		namespace: "local-path-storage", class: "standard", base: "/var/local-path-provisioner",
		annotations: map[string]string{},
	})
	s := p.s
	before, _ := p.wantTheirs("old")
	claim := s.Claim("old").UID

	plan, said := p.mustRun("--all", "--classes", "--dry-run")
	p.wantOutcome(plan, "old", adopt.Planned, "")
	contains(t, "the differences", said, "fsGroup")
	_, err := s.Plugin("adopt", "--all", "--classes")
	contains(t, "adopt with no terminal and no --yes", fmt.Sprint(err), "pass --yes")
	equal(t, "the PV's version", s.WaitBound("old").ResourceVersion, before.ResourceVersion)
	equal(t, "the class's provisioner", p.storageClass().Provisioner, peerName)
	equal(t, "the driver's files in the base", p.node.Run(`ls -A "$1" | grep -v ^pvc- || true`, p.base), "")

	killAdoptionOnceRequested(p, before.Name)
	s.Eventually("the controller to finish alone", func() error {
		return harness.Gone(s.API.Replacements().Get(s.Ctx, before.Name))
	})
	plan, _ = p.mustRun("--all", "--classes")
	p.wantOutcome(plan, "old", adopt.Unchanged, "")
	equal(t, "the claim's UID", s.Claim("old").UID, claim)
	checkReplaced(t, p, old)
}

// killAdoptionOnceRequested kills the command while the controller is away, and then brings the controller back.
func killAdoptionOnceRequested(p *localPath, pv string) {
	s := p.s
	scale := func(replicas string) {
		kubectl(s, "scale", "--namespace", harness.DriverNamespace, "deployment", harness.ControllerName,
			"--replicas", replicas)
	}
	defer s.WaitRollout()
	defer scale("1")
	scale("0")
	kubectl(s, "wait", "--namespace", harness.DriverNamespace, "--for=delete", "--timeout=3m", "pod",
		"--selector=app.kubernetes.io/component=controller")
	ctx, kill := context.WithCancel(s.Ctx)
	defer kill()
	command, err := s.PluginCommand(ctx, "adopt", "--all", "--classes", "--yes")
	s.Must(err)
	s.Must(command.Start())
	s.Eventually("the request", func() error {
		_, err := s.API.Replacements().Get(s.Ctx, pv)
		return err
	})
	kill()
	contains(p.t, "how the command ended", fmt.Sprint(command.Wait()), "killed")

	plan, said := p.mustRun("--all", "--dry-run")
	p.wantOutcome(plan, "old", adopt.Planned, "earlier run")
	contains(p.t, "the notice", said, "controller, which replaces the PVs, is not running")
}

// silentNodes do not answer, which holds up no class.
type silentNodes struct{ nodeexec.Runner }

func (silentNodes) Run(context.Context, string, any, any, ...string) error {
	return nodeexec.ErrNoDriver
}

func TestAdoptAsK3sSetsItUp(t *testing.T) {
	const k3sMark = "objectset.rio.cattle.io/owner-name"
	p, old := distribution(t, peerSetup{
		namespace: metav1.NamespaceSystem, class: "local-path", base: "/var/lib/rancher/k3s/storage",
		moreSetup:   `chmod 700 "${VOL_DIR}/.."`,
		annotations: map[string]string{"defaultVolumeType": "local", k3sMark: "local-storage"},
	})
	s := p.s
	p.waitMount("old", "local-volume")

	// A run that dies with the class deleted has not lost it.
	broken := &adopt.Migration{Kube: classlessClient{s.Client}, API: s.API, Nodes: silentNodes{}, Classes: true}
	interrupted, err := broken.Plan(s.Ctx)
	s.Must(err)
	s.Must(broken.Apply(s.Ctx, interrupted, func(string, adopt.Outcome) {}))
	s.Must(harness.Gone(s.Client.StorageV1().StorageClasses().Get(s.Ctx, p.class, metav1.GetOptions{})))
	p.mustRun("--classes", "--undo")
	equal(t, "the provisioner after an undo", p.storageClass().Provisioner, peerName)
	equal(t, "the volume type after an undo", p.storageClass().Annotations["defaultVolumeType"], "local")
	equal(t, "the ConfigMaps after an undo", kubectl(s, "get", "--namespace", harness.DriverNamespace, "configmaps",
		"-o=name"), "configmap/kube-root-ca.crt")

	plan, said := p.mustRun("--all", "--classes")
	p.wantOutcome(plan, "old", adopt.Done, "")
	first, _, _ := strings.Cut(said, "\n")
	contains(t, "the first line", first, "--disable local-storage")
	equal(t, "a warning of k3s's own scripts", strings.Contains(said, "custom"), false)
	equal(t, "k3s's mark on the new class", p.storageClass().Annotations[k3sMark], "")
	checkReplaced(t, p, old)
	contains(t, "the driver's log, if it is what freed the pod",
		kubectl(s, "logs", "--namespace", harness.DriverNamespace, p.node.DriverPod().Name),
		"kubernetes.io~local-volume/")
	equal(t, "the mode of the base", p.node.Run(`stat -c %a "$1"`, p.base), "700")
}

// classlessClient loses its connection when it comes to create a class.
type classlessClient struct{ kubernetes.Interface }

type classlessStorage struct {
	typedstoragev1.StorageV1Interface
}

type classlessClasses struct {
	typedstoragev1.StorageClassInterface
}

func (c classlessClient) StorageV1() typedstoragev1.StorageV1Interface {
	return classlessStorage{c.Interface.StorageV1()}
}

func (c classlessStorage) StorageClasses() typedstoragev1.StorageClassInterface {
	return classlessClasses{c.StorageV1Interface.StorageClasses()}
}

func (c classlessClasses) Create(
	ctx context.Context, class *storagev1.StorageClass, options metav1.CreateOptions,
) (*storagev1.StorageClass, error) {
	if options.DryRun == nil {
		return nil, errors.New("connection lost")
	}
	return c.StorageClassInterface.Create(ctx, class, options)
}
