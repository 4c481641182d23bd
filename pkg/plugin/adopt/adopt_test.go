package adopt

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

type texts = map[string]string

// Node b's hostname label is node a's name.
var testNodes = []corev1.Node{
	{
		ObjectMeta: metav1.ObjectMeta{
			Name: "a", Labels: texts{corev1.LabelHostname: "host-a", "rack": "1", volume.TopologyKey: "a"},
		},
	},
	{
		ObjectMeta: metav1.ObjectMeta{
			Name: "b", Labels: texts{corev1.LabelHostname: "a", "rack": "1", volume.TopologyKey: "b"},
		},
	},
}

func peerPV(name, directory string, affinity *corev1.VolumeNodeAffinity) *corev1.PersistentVolume {
	return &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: texts{provisionedByAnnotation: "rancher.io/local-path"}},
		Spec: corev1.PersistentVolumeSpec{
			Capacity: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Mi")},
			PersistentVolumeSource: corev1.PersistentVolumeSource{
				HostPath: &corev1.HostPathVolumeSource{Path: directory},
			},
			NodeAffinity: affinity,
		},
	}
}

func byField(node string) *corev1.VolumeNodeAffinity {
	affinity := pinned("metadata.name", node)
	term := &affinity.Required.NodeSelectorTerms[0]
	term.MatchFields, term.MatchExpressions = term.MatchExpressions, nil
	return affinity
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestNodeOfEveryShape(t *testing.T) {
	for _, c := range []struct {
		affinity         *corev1.VolumeNodeAffinity
		annotation, want string
	}{
		{pinned(corev1.LabelHostname, "host-a"), "", "node a"},
		{pinned(corev1.LabelHostname, "a"), "", "node b"},
		{pinned(corev1.LabelHostname, "b"), "", "node b"},
		{pinned(corev1.LabelHostname, "a"), "a", "node a"},
		{byField("a"), "", "node a"},
		{pinned("rack", "1"), "b", "node b"},
		{pinned("rack", "1"), "", "2 nodes have rack=1"},
		{pinned(corev1.LabelHostname, "gone"), "gone", "no node has"},
		{nil, "a", "no node"},
	} {
		pv := peerPV("pv", "/base/pv", c.affinity)
		pv.Annotations[pvinfo.LocalPathNode] = c.annotation
		node, err := nodeOf(pv, testNodes)
		got := fmt.Sprint(err)
		if err == nil {
			got = "node " + node.Name
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%v, annotated %q: got %s, want %s", c.affinity, c.annotation, got, c.want)
		}
	}
}

func TestHandingBackKeepsGrowthAndNeverWritesMatchFields(t *testing.T) {
	recorded := nodeapi.Volume{ID: "id", Path: "/base/pv", Backend: volume.Dir}
	ours := must(adopted(peerPV("pv", "/base/pv", byField("a")), "a", recorded, 2<<20))
	want := peerPV("pv", "/base/pv", pinned(corev1.LabelHostname, "host-a"))
	want.Spec.Capacity[corev1.ResourceStorage] = resource.MustParse("2Mi")
	if got := must(handedBack(ours, &testNodes[0])); !equality.Semantic.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if _, err := handedBack(ours, &testNodes[1]); err == nil {
		t.Error("a volume on another node was handed back")
	}
}

func TestOverlapsAndStrayPods(t *testing.T) {
	onA, onB := pinned(corev1.LabelHostname, "host-a"), pinned(corev1.LabelHostname, "a")
	static := func(directory string) *corev1.PersistentVolume {
		return &corev1.PersistentVolume{
			ObjectMeta: metav1.ObjectMeta{Name: "other"}, Spec: peerPV("", directory, nil).Spec,
		}
	}
	check := func(other *corev1.PersistentVolume, podNode string) error {
		pv, claim := peerPV("pv", "/base/x", onA), volume.Claim{Namespace: "shop", Name: "data"}
		pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: claim.Namespace, Name: claim.Name}
		s := &clusterState{Objects: inventory.Objects{
			Nodes: testNodes, PVByName: map[string]*corev1.PersistentVolume{"pv": pv, "other": other},
			Claims: map[volume.Claim]*corev1.PersistentVolumeClaim{
				claim: {Spec: corev1.PersistentVolumeClaimSpec{VolumeName: "pv"}},
			},
			Users: map[volume.Claim][]*corev1.Pod{claim: {{Spec: corev1.PodSpec{NodeName: podNode}}}},
		}}
		return checkAdoptable(s, &Volume{PV: "pv", Path: "/base/x", old: pv}, &testNodes[0], s.directories())
	}
	for other, refuses := range map[*corev1.PersistentVolume]bool{
		peerPV("other", "/base/x/", onA): true, peerPV("other", "/base/x/y", onA): true,
		peerPV("other", "/base", onA):   true,
		peerPV("other", "/base/x", onB): false, peerPV("other", "/base/xy", onA): false,
		static("/base/x"): true, static("/base"): false,
	} {
		if err := check(other, "a"); refuses != (err != nil) {
			t.Errorf("beside %s: got %v", other.Spec.HostPath.Path, err)
		}
	}
	if err := check(static("/elsewhere"), "b"); !strings.Contains(fmt.Sprint(err), "runs on node b") {
		t.Errorf("with a pod on another node: got %v", err)
	}
}

func TestClassParameters(t *testing.T) {
	const safe, flat = "{{ .PVC.Namespace }}/{{ .PVC.Name }}/{{ .PVName }}", "{{ .PVC.Name }}"
	for _, c := range []struct {
		parameters, annotations texts
		setup                   string
		want                    texts
		difference              string
	}{
		{
			parameters: texts{
				"nodePath": "/a", "pathPattern": safe, unsafeParameter: "junk",
			}, want: texts{"nodePath": "/a", "pathPattern": safe},
		},
		{
			parameters: texts{"pathPattern": flat}, annotations: texts{unsafeParameter: "T"},
			want: texts{
				"pathPattern": flat, unsafeParameter: "true", "reuseDirectory": "true",
			}, difference: "takes over",
		},
		{
			parameters: texts{
				"pathPattern": "{{ .PVName }}",
			}, want: texts{"pathPattern": "{{ .PVName }}", unsafeParameter: "true"}, difference: "v0.0.33",
		},
		{parameters: texts{"nodeAffinityKey": "rack"}, want: texts{}, difference: "no longer by rack"},
		{parameters: texts{"sizeLimit": "hard"}, want: texts{}, difference: "sizeLimit is dropped"},
		{parameters: texts{"userPattern": "5"}, want: texts{}, difference: "did not use it"},
		{
			parameters: texts{"userPattern": "5"}, annotations: texts{"permPattern": "0750"},
			setup: "$VOL_USER $VOL_PERM", want: texts{"uid": "5", "mode": "0750"},
		},
		{
			parameters: texts{
				"groupPattern": "{{ .PVC.Labels.gid }}",
			}, setup: "$VOL_GROUP", want: texts{}, difference: "only a number",
		},
	} {
		old := &storagev1.StorageClass{
			ObjectMeta: metav1.ObjectMeta{
				Name: "c", Annotations: c.annotations,
			}, Provisioner: "p", Parameters: c.parameters,
		}
		got := must(translate(old, &sourceConfig{scripts: texts{"setup": c.setup}}))
		c.want[entryParameter] = "c"
		differences := strings.Join(got.differences, "\n")
		if !maps.Equal(got.class.Parameters, c.want) || !strings.Contains(differences, c.difference) ||
			c.difference == "" && differences != "" {
			t.Errorf("%v: got %v and %q, want %v and %q", c.parameters, got.class.Parameters, differences, c.want,
				c.difference)
		}
		if back := must(restored(got.class)); !equality.Semantic.DeepEqual(back, old) {
			t.Errorf("restored %v, want %v", back, old)
		}
	}
}

func TestClassKeepsItsNodesAndLosesItsInstallersMarks(t *testing.T) {
	term := func(key, value string) []corev1.TopologySelectorTerm {
		return []corev1.TopologySelectorTerm{
			{MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{{Key: key, Values: []string{value}}}},
		}
	}
	old := &storagev1.StorageClass{
		ObjectMeta: metav1.ObjectMeta{
			Name: "c", Labels: texts{"objectset.rio.cattle.io/hash": "1", "team": "x"},
		},
		AllowedTopologies: term(corev1.LabelHostname, "a"),
	}
	got := must(translate(old, &sourceConfig{})).class
	if !equality.Semantic.DeepEqual(got.AllowedTopologies, old.AllowedTopologies) ||
		!maps.Equal(got.Labels, texts{"team": "x"}) {
		t.Errorf("got %v", got)
	}
}

func configMap(text string) *corev1.ConfigMap { return &corev1.ConfigMap{Data: texts{configKey: text}} }

func TestCarryingPathsChangesNoOtherClass(t *testing.T) {
	source := must(readSourceConfig(configMap(
		`{"setupCommand": "/x", "nodePathMap": [{"node": "a", "paths": ["/ignored"]}], "storageClassConfigs": {
		"fast": {"NodePathMap": [{"node": "a", "paths": ["/ssd"]}]},
		"slow": {"nodePathMap": [{"node": "a", "paths": ["/hdd"]}]},
		"nfs": {"sharedFilesystemPath": "/nfs"}}}`)))
	ours := must(readConfig(configMap(`{"nodePathMap": [{"node": "a", "paths": ["/own"]}],
		"storageClassConfigs": {"slow": {"nodePathMap": [{"node": "a", "paths": ["/other"]}]}}}`)))
	if _, err := source.entry("unlisted"); !strings.Contains(fmt.Sprint(err), "no nodePathMap") {
		t.Errorf("a class with no entry: got %v", err)
	}
	if got := must(source.entry("nfs")).paths(); !slices.Equal(got, []string{"/nfs"}) {
		t.Errorf("a class with a share: got %q", got)
	}
	if _, err := ours.add("slow", must(source.entry("slow"))); err == nil {
		t.Error("a different entry was replaced")
	}
	if !must(ours.add("fast", must(source.entry("fast")))) || must(ours.add("fast", must(source.entry("fast")))) {
		t.Error("want only the first add to change the file")
	}
	result := must(config.ParseLenient([]byte(must(ours.encode()).Data[configKey])))
	for class, want := range (texts{"fast": "/ssd", "slow": "/other", "localpath": "/own"}) {
		if got := must(result.ClassPaths("a", class)); !slices.Equal(got, []string{want}) {
			t.Errorf("class %s: got %v, want %s", class, got, want)
		}
	}
}

func TestCustomScriptsAreToldFromStockOnes(t *testing.T) {
	for script, want := range map[string]bool{
		"#!/bin/sh\nset -eu\nrm -rf \"$VOL_DIR\"":                        true,
		"mkdir -m 0777 -p \"${VOL_DIR}\"\nchmod 700 \"${VOL_DIR}/..\"\n": true,
		"mv \"$VOL_DIR\" /archive":                                       false,
		"rm -rf \"$VOL_DIR\"; true":                                      false,
		"mkdir -m 0700 -p \"$VOL_DIR\"":                                  false,
	} {
		if isStock(script) != want {
			t.Errorf("%q: want stock to be %t", script, want)
		}
	}
}

func TestATeardownThatKeptDataIsReplacedByTheTrash(t *testing.T) {
	stored := configMap(`{"nodePathMap": []}`)
	stored.Data["teardown"] = "#!/bin/sh\n# rm -rf \"$VOL_DIR\"\n"
	var plan Plan
	source := must(readSourceConfig(stored))
	source.noteScripts(&plan)
	if len(plan.Differences) != 1 || !strings.Contains(plan.Differences[0], archiveParameter) {
		t.Fatalf("got %q", plan.Differences)
	}
	old := &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "c"}}
	if class := must(translate(old, source)).class; class.Parameters[archiveParameter] != "true" {
		t.Errorf("the class has %v", class.Parameters)
	}
	if !new(Migration).adoption(&clusterState{source: source}, &Volume{old: &corev1.PersistentVolume{}}).Archive {
		t.Error("an adopted volume would be erased")
	}
}

func TestFlagsAreReadAsTheDriverGetsThem(t *testing.T) {
	pod := corev1.PodSpec{
		Containers: []corev1.Container{{Args: []string{"--data-dir=/a$$b", "--data-dir", "/c", "--config-json={}"}}},
	}
	if got := inventory.FlagValues(pod, "--data-dir"); !slices.Equal(got, []string{"/a$b", "/c"}) {
		t.Fatalf("got %q", got)
	}
}
