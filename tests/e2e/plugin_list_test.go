//go:build e2e

package e2e

import (
	"fmt"
	"os/exec"
	"path"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// volumeList fits the JSON of volumes, orphans, disks and the trash.
type volumeList struct {
	Items            []listedVolume
	UnreachableNodes []struct{ Node, Reason string }
}

type listedVolume struct {
	Name, Kind, Node, Path, Health, State, Expires string
	Claim                                          struct{ Namespace, Name string }
	SizeBytes, UsedBytes, FreeBytes, ReservedBytes int64
}

func (a asker) list(args ...string) []listedVolume {
	a.t.Helper()
	var list volumeList
	a.s.Must(a.decode(&list, args...))
	return list.Items
}

func TestPluginListsVolumesAndDisks(t *testing.T) {
	s := parallel(t)
	admin, nodes := asAdmin(t, s), s.SharedNodes(2)
	soft := fill(s, "soft", nodes[0])
	s.Exec("soft", "dd if=/dev/zero of=/soft/big bs=1M count=8 conv=fsync")
	hard := provision(s, "hard", nodes[1], harness.Class(harness.SizedClass), harness.Size("64Mi"))

	listed := admin.list("volumes")
	equal(t, "the volumes in the namespace", len(listed), 2)
	for i, v := range []harness.Volume{hard, soft} {
		got := listed[i]
		equal(t, "a volume", fmt.Sprint(got.Name, got.Claim.Name, got.Node, got.Path, got.Health, got.SizeBytes),
			fmt.Sprint(v.PV.Name, v.PV.Spec.ClaimRef.Name, v.Node.Name, v.Path, "ok",
				v.PV.Spec.Capacity.Storage().Value()))
	}
	var fromYAML volumeList
	s.Must(yaml.Unmarshal([]byte(admin.run("volumes", "-o", "yaml", "--node", nodes[0].Name)), &fromYAML))
	equal(t, "the volumes on one node", len(fromYAML.Items), 1)
	contains(t, "the list of all namespaces",
		admin.with("-n", "default").run("volumes", "-A", "-o", "wide", "--node", nodes[0].Name), soft.PV.Name)

	disk := admin.list("disks", "--node", nodes[1].Name)[0]
	if disk.Path != harness.DefaultDisk || disk.State != "online" || disk.ReservedBytes < 64<<20 ||
		disk.FreeBytes == 0 {
		t.Fatalf("the disk is %+v, want it online with 64Mi reserved", disk)
	}
	contains(t, "the disks", admin.run("disks", "--node", nodes[1].Name), "online")
	admin.refuses(`no node "nosuch"`, "disks", "--node=nosuch")
	admin.refuses("use json, yaml or wide", "volumes", "-o", "xml")
	admin.refuses(`"nosuch" does not exist`, "volumes", "--context=nosuch")
	asTenant(t, s).refuses("you may not", "disks")

	s.Eventually("the use to be measured", func() error {
		if used := admin.list("volumes", "--node", nodes[0].Name)[0].UsedBytes; used < 8<<20 || used > 9<<20 {
			return fmt.Errorf("it is %d bytes", used)
		}
		return nil
	})
	contains(t, "the list", admin.run("volumes"), "[#####.....] 50%")
}

func TestPluginCompletesThroughKubectl(t *testing.T) {
	s := parallel(t)
	s.CreateClaim("data")
	s.CreatePod("app", harness.Mount("absent"))
	complete := func(words ...string) string {
		out := asAdmin(t, s).shell(`ln -s "$(command -v kubectl-localpath)" "$1/kubectl_complete-localpath"
			PATH=$1:$PATH; shift; kubectl __complete localpath "$@" 2>/dev/null`, append([]string{t.TempDir()},
			words...)...)
		offers, _, _ := strings.Cut(out, "\n:")
		return offers
	}
	contains(t, "a command", complete("exp"), "explain")
	equal(t, "a claim", complete("explain", "-n", s.Namespace, "d"), "data")
	equal(t, "a pod", complete("explain", "-n", s.Namespace, "pod/"), "pod/app")
	equal(t, "a namespace", complete("volumes", "-n", s.Namespace), s.Namespace)
}

func TestPluginRemovesOnlyNamedOrphans(t *testing.T) {
	s := parallel(t)
	admin := asAdmin(t, s)
	node := s.AddNode(harness.NodeConfig{Name: s.Namespace + ".example.com"})
	live := provision(s, "live", node)
	var records []harness.Volume
	retain := s.CreateClass(harness.Retain)
	for _, name := range []string{"orphan", "adopting"} {
		v := fill(s, name, node, harness.Class(retain)) // a node clears by itself what was never mounted
		s.DeletePod(name)
		s.DeleteClaim(name)
		deletePV(s, v.PV.Name)
		records = append(records, v)
	}
	// The controller leaves alone an operation that it does not know.
	replacement := "VolumeReplacement " + decoyObject(s, replacementResource,
		replacementText(records[1].PV.Name, "later")).name

	on := func(name string) string { return path.Join(harness.DefaultDisk, name) }
	stray, hostile, foreign, parent := on("stray"), on("x\x1b[2J"), on("foreign"), on("parent")
	young := on("pvc-" + string(s.CreateClaim("young").UID) + "_a_b")
	node.Run(`for dir; do mkdir -p "$dir"; echo kept >"$dir/file"; done`, stray, hostile, foreign, parent, young)
	for name, dir := range map[string]string{"foreign": foreign, "nested": parent + "/a/b"} {
		createHostPathPV(s, name, s.Namespace, dir, func(pv *corev1.PersistentVolume) {
			pv.Spec.NodeAffinity = live.PV.Spec.NodeAffinity.DeepCopy()
			rule := &pv.Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions[0]
			rule.Key, rule.Values = corev1.LabelHostname, []string{node.Hostname}
		})
	}

	orphans := func() (found []string) {
		for _, o := range admin.list("volumes", "--orphans", "--node", node.Name) {
			found = append(found, o.Kind+" "+o.Path)
		}
		return found
	}
	equal(t, "the orphans", fmt.Sprint(orphans()),
		fmt.Sprint([]string{"record " + records[0].Path, "directory " + stray, "directory " + hostile}))
	contains(t, "the list", admin.run("volumes", "--orphans", "--node", node.Name), `/x\x1b[2J`)

	remove := func(paths ...string) []string {
		args := []string{"volumes", "--orphans", "--remove"}
		for _, p := range paths {
			args = append(args, node.Name+":"+p)
		}
		return args
	}
	sure := admin.with("--yes")
	for p, why := range map[string]string{
		live.Path: "volume of PV " + live.PV.Name, foreign: "-foreign names", parent: "-nested names",
		young:           "still being provisioned",
		records[1].Path: replacement, harness.DefaultDisk: "no orphan", on(".localpath"): "no orphan",
	} {
		sure.refuses(why, remove(stray, p)...)
	}
	sure.refuses("takes the names", remove()...)
	admin.refuses("pass --yes", remove(stray)...)
	sure.with("--dry-run").run(remove(stray)...)
	equal(t, "the orphans after all refusals", len(orphans()), 3)

	sure.run(remove(stray, records[0].Path)...)
	equal(t, "the orphans that were not named", fmt.Sprint(orphans()), "[directory "+hostile+"]")
	node.Run(`test ! -e "$1"; test ! -e "$2"; test -d "$3"; test -d "$4"`, stray, records[0].Path, live.Path,
		records[1].Path)
	equal(t, "the other files", node.Run(`for dir; do cat "$dir/file"; done | xargs`, hostile, foreign, parent, young),
		"kept kept kept kept")

	node.Run(`mkdir "$1"`, stray)
	answer := func(reply string) string {
		if _, err := exec.LookPath("script"); err != nil {
			t.Fatalf("a terminal is made with util-linux's script: %v", err)
		}
		return admin.shell(`export NAME="$2"; echo "$1" |
			script -qec 'kubectl localpath volumes --node-timeout=1m --orphans --remove "$NAME"' /dev/null ||
			echo failed`, reply, node.Name+":"+stray)
	}
	contains(t, "the answer no", answer("n"), "nothing was changed")
	equal(t, "the orphan stays", slices.Contains(orphans(), "directory "+stray), true)
	contains(t, "the answer yes", answer("y"), stray+" removed")
	equal(t, "the orphans at the end", len(orphans()), 1)
}
