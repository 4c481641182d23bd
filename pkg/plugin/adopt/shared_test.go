package adopt

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	k8stesting "k8s.io/client-go/testing"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

const nfsName = "cluster.local/x-" + nfsSubdir

// site is nodes a and b, which have nas:/srv at /mnt/nas. nfs-subdir has made PV pv in /srv/k8s, for class nfs.
type site struct {
	objects []runtime.Object
	said    map[string]*nodeapi.Shared
	lacking string // a node that has no such directory
	nodes   map[string]*corev1.Node
	pv      *corev1.PersistentVolume
	class   *storagev1.StorageClass
	driver  *corev1.ConfigMap
	theirs  []corev1.ConfigMap
	nfsEnv  *[]corev1.EnvVar
}

func nfsPV(name, server, directory string) *corev1.PersistentVolume {
	pv := peerPV(name, "", nil)
	pv.Annotations[provisionedByAnnotation], pv.Spec.StorageClassName = nfsName, "nfs"
	pv.Spec.HostPath, pv.Spec.NFS = nil, &corev1.NFSVolumeSource{Server: server, Path: directory}
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete
	pv.Spec.MountOptions = []string{"nfsvers=4.1,noatime", "hard"}
	return pv
}

func newSite() *site {
	s := &site{said: map[string]*nodeapi.Shared{}, nodes: map[string]*corev1.Node{}}
	s.pv = nfsPV("pv", "nas", "/srv/k8s/x")
	for _, node := range testNodes {
		node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
		s.objects, s.nodes[node.Name] = append(s.objects, &node), &node
		s.said[node.Name] = &nodeapi.Shared{
			Exports: []nodeapi.Export{{Server: "nas", Address: "10.0.0.1", Remote: "/srv", Path: "/mnt/nas"}},
		}
	}
	s.class = &storagev1.StorageClass{
		ObjectMeta: metav1.ObjectMeta{Name: "nfs"}, Provisioner: nfsName, Parameters: texts{},
	}
	s.driver = configMap(`{"nodePathMap": [{"node": "a", "paths": ["/own"]}]}`)
	s.driver.ObjectMeta = metav1.ObjectMeta{Namespace: v1alpha1.Namespace, Name: ourConfigName, UID: "uid"}
	deployment := &appsv1.Deployment{}
	deployment.Spec.Template.Spec.Containers = []corev1.Container{{Env: []corev1.EnvVar{
		{Name: "PROVISIONER_NAME", Value: nfsName}, {Name: "NFS_SERVER", Value: "nas"},
		{Name: "NFS_PATH", Value: "/srv/k8s/"},
	}}}
	s.nfsEnv = &deployment.Spec.Template.Spec.Containers[0].Env
	s.objects = append(s.objects, s.pv, s.class, s.driver, deployment)
	return s
}

// asLocalPath makes the PV and the class local-path's, on the share /mnt/nas.
func (s *site) asLocalPath() {
	*s.pv, s.class.Provisioner = *peerPV("pv", "/mnt/nas/x", nil), "rancher.io/local-path"
	theirs := configMap(`{"nodePathMap": [], "sharedFileSystemPath": "/mnt/nas/"}`)
	theirs.Name = sourceConfigName
	s.theirs = append(s.theirs, *theirs)
}

func (s *site) useOn(node string) {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "data"}}
	claim.Spec.VolumeName, s.pv.Spec.ClaimRef = "pv", &corev1.ObjectReference{Namespace: "shop", Name: "data"}
	pod := &corev1.Pod{ObjectMeta: claim.ObjectMeta, Spec: corev1.PodSpec{NodeName: node, Volumes: []corev1.Volume{{
		VolumeSource: corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "data"},
		},
	}}}}
	s.objects = append(s.objects, claim, pod)
}

func (s *site) Run(_ context.Context, node string, stdin, answer any, _ ...string) error {
	if s.said[node] == nil {
		return errors.New("no answer")
	}
	asked, adopts := stdin.([]nodeapi.Adoption)
	if !adopts {
		return json.Unmarshal(must(json.Marshal(s.said[node])), answer)
	}
	if slices.ContainsFunc(asked, func(a nodeapi.Adoption) bool { return !a.DryRun }) {
		panic("nothing is to be adopted")
	}
	said := nodeapi.Adopted{Revision: nodeapi.AdoptionRevision}
	if node == s.lacking {
		said.Refusal = "it is missing on node " + node
	}
	return json.Unmarshal(must(json.Marshal(slices.Repeat([]nodeapi.Adopted{said}, len(asked)))), answer)
}

func (s *site) migration(t *testing.T, classes bool) *Migration {
	client := fake.NewSimpleClientset(s.objects...)
	// The fake applies no field selector.
	client.PrependReactor("list", "configmaps", func(action k8stesting.Action) (bool, runtime.Object, error) {
		return action.GetNamespace() == "", &corev1.ConfigMapList{Items: s.theirs}, nil
	})
	return &Migration{
		Kube: client, API: kubetest.NewServer(t).Client, Nodes: s, PVs: []string{"pv"},
		Classes: classes, shareTimeout: time.Millisecond,
	}
}

func TestPlansForSharedVolumes(t *testing.T) {
	const usual = `^/mnt/nas/k8s/x in \[/mnt/nas/k8s\] `
	set := func(name, value string) func(*site) { return func(s *site) { s.class.Parameters[name] = value } }
	beside := func(server, directory string, owned bool) func(*site) {
		return func(s *site) {
			other := nfsPV("other", server, directory)
			if s.objects = append(s.objects, other); !owned {
				other.Annotations = nil
			}
		}
	}
	controlPlane := func(s *site) {
		s.said["b"].Exports = nil
		s.nodes["b"].Spec.Taints = []corev1.Taint{{Key: "node-role.kubernetes.io/control-plane", Effect: "NoSchedule"}}
	}
	for name, c := range map[string]struct {
		change func(*site)
		want   string
	}{
		"archiving is the default": {func(*site) {}, usual + "archive$"},
		"no archive":               {set(archiveParameter, "false"), usual + "erase$"},
		"junk for archive":         {set(archiveParameter, "nope"), usual + "archive$"},
		"onDelete delete":          {set("onDelete", "delete"), usual + "erase$"},
		"onDelete retain":          {set("onDelete", "retain"), usual + "archive retain$"},
		"a nested directory": {
			func(s *site) { s.class.Parameters["onDelete"], s.pv.Spec.NFS.Path = "delete", "/srv/k8s/shop/x" },
			`in \[/mnt/nas/k8s\] archive retain$`,
		},
		"a class that is gone": {
			func(s *site) { s.class.Parameters["onDelete"], s.class.Name = "delete", "renamed" }, usual + "archive$",
		},
		"a class that was adopted": {
			func(s *site) {
				s.class.Parameters["onDelete"] = "delete"
				*s.class = *must(translateNFS(s.class)).class
			},
			usual + "erase$",
		},
		"no Deployment": {func(s *site) { *s.nfsEnv = nil }, "--base-path"},
		"no Deployment, and the usual name": {
			func(s *site) { *s.nfsEnv, s.pv.Spec.NFS.Path = nil, "/srv/k8s/shop-data-pv"; s.useOn("a") },
			`in \[/mnt/nas/k8s\] archive$`,
		},
		"the server by its address": {
			func(s *site) { s.pv.Spec.NFS.Server, (*s.nfsEnv)[1].Value = "10.0.0.1", "10.0.0.1" }, usual,
		},
		"a node without the mount": {
			func(s *site) { s.said["b"].Exports = nil },
			`on b, .*: mkdir -p /mnt/nas/k8s && mount -t nfs -o nfsvers=4.1,hard nas:/srv/k8s /mnt/nas/k8s$`,
		},
		"no node with it": {
			func(s *site) { s.said["a"].Exports, s.said["b"].Exports = nil, nil }, `on a, b, .* nas:/srv/k8s /mnt/k8s$`,
		},
		"another path on one node": {
			func(s *site) { s.said["b"].Exports[0].Path = "/nfs" }, "not mounted at /mnt/nas/k8s on b",
		},
		"another server's folder": {
			func(s *site) { s.said["b"].Exports[0].Server, s.said["b"].Exports[0].Address = "nas2", "10.0.0.2" },
			"not mounted at /mnt/nas/k8s on b",
		},
		"another server's over it": {
			func(s *site) {
				s.said["b"].Exports = append(s.said["b"].Exports,
					nodeapi.Export{Server: "nas2", Remote: "/srv/k8s", Path: "/mnt/nas/k8s"})
			}, "not mounted at /mnt/nas/k8s on b",
		},
		"an export that begins alike": {func(s *site) { s.said["b"].Exports[0].Remote = "/srv/k8" }, "not mounted"},
		"a silent node": {
			func(s *site) { s.said["b"] = nil }, "node b must have nas:/srv/k8s mounted",
		},
		"the control plane":           {controlPlane, usual},
		"a pod on the control plane":  {func(s *site) { controlPlane(s); s.useOn("b") }, "not mounted"},
		"two PVs of one directory":    {beside("nas", "/srv/k8s/x/", true), "PV other names"},
		"two, by name and by address": {beside("10.0.0.1", "/srv/k8s/x", false), "PV other names"},
		"two, by a name of no mount":  {beside("nas.example", "/srv/k8s/x", true), "PV other names"},
		"a PV inside":                 {beside("nas", "/srv/k8s/x/y", true), "PV other names"},
		"the provisioner's own PV":    {beside("nas", "/srv/k8s", false), usual},
		"the whole folder":            {func(s *site) { s.pv.Spec.NFS.Path = "/srv/k8s" }, "is the whole share"},
		"a share that the driver has": {
			func(s *site) { s.driver.Data[configKey] = `{"sharedFileSystemPath": "/mnt/nas"}` },
			`in \[/mnt/nas\] archive$`,
		},
		"a disk that overlaps": {
			func(s *site) { s.driver.Data[configKey] = `{"nodePathMap": [{"node": "a", "paths": ["/mnt"]}]}` },
			"overlaps",
		},
		"local-path":                 {(*site).asLocalPath, `^/mnt/nas/x in \[/mnt/nas\] erase$`},
		"local-path, a node without": {func(s *site) { s.asLocalPath(); s.lacking = "a" }, "erase$"},
		"local-path, and a pod on that": {
			func(s *site) { s.asLocalPath(); s.lacking = "a"; s.useOn("a") }, "missing on node a",
		},
		"local-path, outside its share": {
			func(s *site) { s.asLocalPath(); s.pv.Spec.HostPath.Path = "/else/x" }, "under no sharedFileSystemPath",
		},
	} {
		s := newSite()
		c.change(s)
		plan := must(s.migration(t, false).Plan(t.Context()))
		v := plan.Volumes[0]
		got := v.Reason
		if a := v.adoption; v.Status == Planned {
			got = fmt.Sprintf("%s in %s %s", a.Path, a.Bases,
				map[bool]string{true: "archive", false: "erase"}[a.Archive])
			if v.retain {
				got += " retain"
			}
			stored := s.driver
			if plan.config != nil {
				stored = plan.config
			}
			shares := must(config.ParseLenient([]byte(stored.Data[configKey]))).Shares()
			if !a.Shared || !a.IgnoreFSGroup || v.Node != "" || v.via == s.lacking || !slices.Equal(shares, a.Bases) {
				t.Errorf("%s: got %+v by way of %q, with the shares %q", name, a, v.via, shares)
			}
		} else if plan.config != nil {
			t.Errorf("%s: a refusal changes the configuration", name)
		}
		if !regexp.MustCompile(c.want).MatchString(got) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestAShareGoesOnlyToTheClassThatIsAdopted(t *testing.T) {
	for classes, want := range map[bool]string{false: "", true: "/mnt/nas/k8s"} {
		plan := must(newSite().migration(t, classes).Plan(t.Context()))
		result := must(config.ParseLenient([]byte(plan.config.Data[configKey])))
		if result.ClassShare("nfs") != want || result.ClassShare("localpath") != "" || len(result.Shares()) != 1 {
			t.Errorf("with --classes=%v: got %s", classes, plan.config.Data[configKey])
		}
	}
}

func TestNothingIsReplacedWhileANodeLacksTheShare(t *testing.T) {
	s := newSite()
	s.said["a"].Shares = []nodeapi.Share{{Disk: nodeapi.Disk{Path: "/mnt/nas/k8s", State: nodeapi.DiskOnline}}}
	s.said["b"].Shares = []nodeapi.Share{
		{Disk: nodeapi.Disk{Path: "/mnt/nas/k8s", State: nodeapi.DiskOffline, Problems: []string{"it is not shared"}}},
	}
	m := s.migration(t, true)
	var ended []string
	err := m.Apply(t.Context(), must(m.Plan(t.Context())), func(name string, o Outcome) {
		ended = append(ended, fmt.Sprint(name, o))
	})
	const why = "{failed node b needs share /mnt/nas/k8s: it is not shared}"
	if err != nil || !slices.Equal(ended, []string{"pv/pv" + why, "class nfs" + why}) {
		t.Errorf("got %q, %v", ended, err)
	}
}

func TestASharedPVComesBackAsItWas(t *testing.T) {
	readOnly, anywhere := nfsPV("pv", "nas", "/srv/x"), pinned(corev1.LabelHostname, "")
	readOnly.Spec.NFS.ReadOnly = true
	anywhere.Required.NodeSelectorTerms[0].MatchExpressions[0] = corev1.NodeSelectorRequirement{
		Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpExists,
	}
	recorded := nodeapi.Volume{ID: volume.SharedID(volume.NewShareID(), "pv"), Path: "/mnt/x", Backend: volume.Shared}
	for _, old := range []*corev1.PersistentVolume{
		readOnly, peerPV("pv", "/mnt/x", nil), peerPV("pv", "/mnt/x", anywhere),
	} {
		ours := must(adopted(old, "", recorded, 1))
		if _, err := volume.ParseMountFlags(ours.Spec.MountOptions); err != nil || !isShared(old) ||
			ours.Spec.NodeAffinity != nil || ours.Spec.CSI.ReadOnly != (old == readOnly) ||
			slices.Contains(ours.Spec.MountOptions, "noatime") != (old == readOnly) {
			t.Errorf("got %v, %v", ours.Spec, err)
		}
		if back := must(handedBack(ours, nil)); !equality.Semantic.DeepEqual(back, old) {
			t.Errorf("got %v, want %v", back, old)
		}
		ours.Spec.CSI.VolumeAttributes["path"] = "/mnt/restored"
		if _, err := handedBack(ours, nil); err == nil {
			t.Error("a volume at another path was handed back")
		}
	}
}

func TestAnNFSClassKeepsWhatNFSSubdirWould(t *testing.T) {
	const flat = "${.PVC.name}"
	for _, c := range []struct {
		parameters       texts
		archives, retain bool
	}{
		{nil, true, false},
		{texts{archiveParameter: "false"}, false, false},
		{texts{archiveParameter: "true", "onDelete": "delete", "pathPattern": "/" + flat}, false, false},
		{texts{archiveParameter: "false", "onDelete": "retain"}, true, true},
		{texts{"onDelete": "delete", "pathPattern": "${.PVC.namespace}/" + flat}, true, true},
		{texts{"onDelete": "delete", "pathPattern": "${.PVC.annotations.path}"}, true, true},
	} {
		old := &storagev1.StorageClass{
			ObjectMeta: metav1.ObjectMeta{Name: "c"}, Provisioner: nfsName, Parameters: c.parameters,
			MountOptions: []string{"vers=3", "noexec"},
		}
		got := must(translateNFS(old)).class
		if (got.Parameters[archiveParameter] == "true") != c.archives || (got.ReclaimPolicy != nil) != c.retain ||
			!slices.Equal(got.MountOptions, []string{"noexec"}) ||
			!equality.Semantic.DeepEqual(must(restored(got)), old) {
			t.Errorf("%v: got %v", c.parameters, got)
		}
	}
}

func TestATranslatedPatternGivesTheSamePath(t *testing.T) {
	pieces := texts{
		"${.PVC.name}": "data", "${.PVC.namespace}": "shop", "${.PVC.labels.app.example/name}": "web",
		"${.PVC.annotations.nfs.io/path}": "a/b", "${.PVC.labels.absent}": "", "${.PVC.uid}": "",
		"/": "/", "-": "-", "{": "{", "{{ .PVName }}": "{{ .PVName }}", `"`: `"`, "}": "}",
	}
	details := func() (volume.ClaimDetails, error) {
		return volume.ClaimDetails{
			Labels: texts{"app.example/name": "web"}, Annotations: texts{"nfs.io/path": "a/b"},
		}, nil
	}
	random, choices := rand.New(rand.NewPCG(1, 2)), slices.Sorted(maps.Keys(pieces))
	for range 2000 {
		var pattern, want string
		for range 1 + random.IntN(4) {
			piece := choices[random.IntN(len(choices))]
			pattern, want = pattern+piece, want+pieces[piece]
		}
		old := &storagev1.StorageClass{
			ObjectMeta: metav1.ObjectMeta{Name: "c"}, Parameters: texts{"pathPattern": pattern},
		}
		class := must(volume.ParseClass(must(translateNFS(old)).class.Parameters))
		class.Claim = volume.Claim{Namespace: "shop", Name: "data"}
		got, err := class.Directory("pv", details)
		if want == "" {
			want = "shop-data-pv"
		}
		// A missing last name would give the parent of other claims' directories, and is refused.
		refusable := strings.Trim(want, "/") == "" ||
			strings.HasSuffix(want, "/") && strings.Contains(pattern, "absent")
		if want = path.Join("/", want); "/"+got != want && (err == nil || !refusable) {
			t.Fatalf("%s: got %q, %v, want %q", pattern, got, err, want)
		}
	}
}
