//go:build e2e

package e2e

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// lastRelease is a cluster from which today's driver has been removed, so that the last release can be installed.
type lastRelease struct {
	*harness.Scenario
	dir     string
	upgrade func() // installs today's manifest, once
}

func withoutTheDriver(t *testing.T) lastRelease {
	dir := os.Getenv("E2E_RELEASE")
	if dir == "" {
		t.Skip("it builds and installs the last release: run 'make upgrade-test'")
	}
	s := alone(t)
	s.NeedLab("it changes the driver on every node")
	r := lastRelease{s, dir, sync.OnceFunc(func() {
		s.Must(s.Apply(s.Manifest()))
		s.WaitRollout()
	})}
	s.Cleanup(r.upgrade)
	uninstall := s.Command(s.Ctx, "kubectl", "delete", "--filename=-")
	uninstall.Stdin = strings.NewReader(s.Manifest())
	s.Must(uninstall.Run())
	s.Must(s.LoadImages(filepath.Join(dir, "bin/image.tar")))
	return r
}

// allowPriorities gives the last release the quota that the lab, like GKE, asks for.
func (r lastRelease) allowPriorities() {
	for object := range strings.SplitSeq(r.Manifest(), "\n---\n") {
		if strings.Contains(object, "\nkind: ResourceQuota\n") {
			r.Must(r.Apply(regexp.MustCompile(`(?m)^  name: .*`).ReplaceAllString(object, "  name: last-release")))
		}
	}
	r.Cleanup(func() { kubectl(r.Scenario, "delete", "quota/last-release", "--namespace", harness.DriverNamespace) })
}

// withSidecars gives an earlier manifest today's sidecars, which are the only ones that the lab has.
func (r lastRelease) withSidecars(earlier string) string {
	for _, image := range regexp.MustCompile(`(/csi-[a-z-]+:)v[0-9.]+`).FindAllStringSubmatch(r.Manifest(), -1) {
		earlier = regexp.MustCompile(image[1]+`v[0-9.]+`).ReplaceAllLiteralString(earlier, image[0])
	}
	return earlier
}

func (r lastRelease) plugin(args ...string) *exec.Cmd {
	args = append(args, "--yes", "--namespace", r.Namespace)
	return r.Command(r.Ctx, filepath.Join(r.dir, "bin/kubectl-localpath"), args...)
}

// start runs the last release's plugin in the background, and gives a function that waits for all that it says.
func (r lastRelease) start(args ...string) (said func() string) {
	var output bytes.Buffer
	command := r.plugin(args...)
	command.Stdout, command.Stderr = &output, &output
	r.Must(command.Start())
	return sync.OnceValue(func() string {
		_ = command.Wait() // it may have asked for an upgrade
		return output.String()
	})
}

// holdAt keeps the last release from taking an operation on a PV past a phase, until an upgrade takes it over.
// The JSON of a move is under the key move.json, and that of an adoption under journal.json.
func (r lastRelease) holdAt(pv, key, phase string) (await func()) {
	in := func(object string) string {
		return fmt.Sprintf(`(%[1]s != null && %[1]s.?data[?'%[2]s'].orValue('').matches(`+
			`'^[{]"version":1,') `+
			`&& %[1]s.data['%[2]s'].matches('"version":1,[^{]*"phase":"%[3]s"|],[^{]*"phase":"%[3]s"') && `+
			`%[1]s.data['%[2]s'].contains('%[4]s'))`, object, key, phase, pv)
	}
	frozen := fmt.Sprintf(`(object != null && object.data['%s'].startsWith('{"version":2,'))`, key)
	policy := `{"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingAdmissionPolicy%s",
		"metadata": {"name": "hold-` + pv + `"}, "spec": %s}` + "\n---\n"
	r.Must(r.Apply(fmt.Sprintf(policy, "", fmt.Sprintf(`{"matchConstraints": {"resourceRules": [{"apiGroups": [""],
		"apiVersions": ["v1"], "resources": ["configmaps"], "operations": ["UPDATE", "DELETE"]}]},
		"validations": [{"expression": %q}]}`, "!"+in("oldObject")+" || "+in("object")+" || "+frozen)) +
		fmt.Sprintf(policy, "Binding", `{"policyName": "hold-`+pv+`", "validationActions": ["Deny"]}`)))
	r.Cleanup(func() {
		kubectl(r.Scenario, "delete", "validatingadmissionpolicy,validatingadmissionpolicybinding", "hold-"+pv)
	})
	return func() { r.awaitPhase(pv, key, phase) }
}

func (r lastRelease) awaitPhase(pv, key, phase string) {
	r.Eventually("the last release to reach "+phase, func() error {
		all, err := r.API.ConfigMaps(harness.DriverNamespace).List(r.Ctx, metav1.ListOptions{})
		r.Must(err)
		var operation struct{ Phase string }
		for _, configMap := range all.Items {
			if text := configMap.Data[key]; strings.Contains(text, pv) {
				r.Must(json.Unmarshal([]byte(text), &operation))
			}
		}
		if operation.Phase != phase {
			return fmt.Errorf("it is at %q", operation.Phase)
		}
		return nil
	})
}

func TestUpgradeFromTheLastReleaseAtEachPhase(t *testing.T) {
	r := withoutTheDriver(t)
	s := r.Scenario
	manifest, err := os.ReadFile(filepath.Join(r.dir, "deploy/install.yaml"))
	s.Must(err)
	s.Must(s.Apply(r.withSidecars(string(manifest))))
	r.allowPriorities()
	// On new nodes, all that is on the disks is the release's own work.
	peer := ownLocalPath(t, s, "hostPath", "")
	from, to := peer.node, s.AddNode(harness.NodeConfig{})
	oldImage := from.DriverPod().Spec.Containers[0].Image
	move := func(claim string, flags ...string) func() string {
		return r.start(append([]string{"move", claim, "--to", to.Name, "--node-timeout=1m"}, flags...)...)
	}

	phases := map[string][]string{
		"move.json":    {"starting", "fencing", "stopping", "committed", "cleaning", "undoing"},
		"journal.json": {"requested", "removing", "creating"},
	}
	held := map[string]func(){}
	for key, phases := range phases {
		for _, phase := range phases {
			class := map[string]string{"move.json": harness.ShippedClass, "journal.json": peer.class}[key]
			s.CreateClaim(phase, harness.Class(class))
			s.RunPod(phase, harness.Mount(phase), harness.On(from))
			s.Exec(phase, `echo "$1" | dd of="/$1/file" conv=fsync; head -c 8388608 /dev/urandom >"/$1/ballast"`, phase)
			s.DeletePod(phase)
			held[phase] = r.holdAt(s.WaitBound(phase).Name, key, phase)
		}
	}
	m := newFaultyMoves(t, s, from, to)
	m.startRecorder(from)
	sum := s.Exec("db-0", "head -c 67108864 /dev/urandom >/data/ballast; md5sum /data/ballast")
	fill(s, "hard", to, harness.Class(harness.SizedClass), harness.Size("16Mi"))
	asAdmin(t, s).refuses("upgrade it", "move", "data", "--to", to.Name, "--yes")

	copying := move("data", "--rate=64Ki")
	r.awaitPhase(s.Claim("data").Spec.VolumeName, "move.json", "copying")
	for _, phase := range phases["journal.json"] {
		defer r.start(slices.Concat([]string{"adopt", phase}, peer.args)...)()
	}
	for _, phase := range phases["move.json"] {
		if phase != "undoing" {
			defer move(phase)()
			continue
		}
		defer move(phase, "--rate=64Ki")()
		r.awaitPhase(s.Claim(phase).Spec.VolumeName, "move.json", "copying")
		defer r.start("move", "--cancel", phase)()
	}
	for _, await := range held {
		await()
	}

	r.upgrade()
	equal(t, "the driver is still the old one", from.DriverPod().Spec.Containers[0].Image == oldImage, false)
	contains(t, "what the last release's plugin says", copying(), "upgrade the driver and the plugin")
	asAdmin(t, s).run("move", "data", "--to", to.Name, "--rate=0")
	m.checkOnlyOn(to)
	equal(t, "the ballast", s.Exec("db-0", "md5sum /data/ballast"), sum)
	s.Eventually("every operation to end", func() error {
		left := kubectl(s, "get", "volumereplacements,configmaps", "--namespace", harness.DriverNamespace, "-o=name")
		if strings.TrimSpace(left) != "configmap/kube-root-ca.crt" {
			return fmt.Errorf("there are still %s%s", left, kubectl(s, "get", "volumemoves", "-o=wide"))
		}
		return nil
	})
	t.Log(kubectl(s, "get", "volumemoves", "-o=wide"))
	for phase := range held {
		home := to
		if phase == "undoing" || slices.Contains(phases["journal.json"], phase) {
			home = from
		}
		v := s.WaitVolume(phase)
		equal(t, "the node after "+phase, v.Node.Name, home.Name)
		equal(t, "the policy after "+phase, v.PV.Spec.PersistentVolumeReclaimPolicy,
			corev1.PersistentVolumeReclaimDelete)
		s.RunPod(phase, harness.Mount(phase), harness.On(home))
		waitFilled(t, s, phase)
		erase(s, phase, v)
	}
	s.DeletePod("hard")
	s.RunPod("hard", harness.Mount("hard"), harness.On(to))
	waitFilled(t, s, "hard")

	t.Log("What the last release's plugin asks of today's driver is done too")
	s.DeletePod("hard")
	t.Log(r.start("move", "hard", "--to", from.Name, "--node-timeout=1m")())
	s.RunPod("hard", harness.Mount("hard"), harness.On(from))
	waitFilled(t, s, "hard")
	erase(s, "hard", s.WaitVolume("hard"))
}

func TestUpgradeFromTheLastReleaseWithHelm(t *testing.T) {
	r := withoutTheDriver(t)
	s, chart := r.Scenario, t.TempDir()+"/chart"
	s.Must(os.CopyFS(chart, os.DirFS(filepath.Join(r.dir, "deploy/chart"))))
	templates, err := filepath.Glob(chart + "/templates/*.yaml")
	s.Must(err)
	for _, name := range templates {
		text, err := os.ReadFile(name)
		s.Must(errors.Join(err, os.WriteFile(name, []byte(r.withSidecars(string(text))), 0o644)))
	}
	helm := func(args ...string) { s.Helm(append(args, "--namespace=kube-system")...) }
	helm("install", "localpath-csi", chart)
	s.Cleanup(func() { helm("uninstall", "localpath-csi", "--wait") })
	r.allowPriorities()
	s.WaitRollout()
	nodes := s.SharedNodes(2)
	fill(s, "data", nodes[0])
	s.DeletePod("data")

	helm("upgrade", "localpath-csi", s.Path("deploy/chart"))
	s.WaitRollout()
	asAdmin(t, s).run("move", "data", "--to", nodes[1].Name, "--yes")
	s.RunPod("data", harness.Mount("data"), harness.On(nodes[1]))
	waitFilled(t, s, "data")
	erase(s, "data", s.WaitVolume("data"))
}
