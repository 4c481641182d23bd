package adopt

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const nfsSubdir = "nfs-subdir-external-provisioner"

// isNFSSubdir reports whether a provisioner has one of that program's usual names.
func isNFSSubdir(provisioner string) bool {
	return provisioner == "k8s-sigs.io/"+nfsSubdir ||
		strings.HasPrefix(provisioner, "cluster.local/") && strings.Contains(provisioner, nfsSubdir)
}

// remote is a folder of an NFS server.
type remote struct{ server, path string }

func (r remote) String() string { return r.server + ":" + r.path }

func remoteOf(source *corev1.NFSVolumeSource) remote {
	return remote{source.Server, path.Join("/", source.Path)}
}

// findNFSRoots gives the folder in which each nfs-subdir makes its volumes, by provisioner, from its Deployment.
func (m *Migration) findNFSRoots(ctx context.Context) (map[string]remote, error) {
	all, err := m.Kube.AppsV1().Deployments(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	roots := map[string]remote{}
	for _, deployment := range all.Items {
		for _, container := range deployment.Spec.Template.Spec.Containers {
			env := map[string]string{}
			for _, variable := range container.Env {
				env[variable.Name] = variable.Value
			}
			name, root := env["PROVISIONER_NAME"], remote{env["NFS_SERVER"], path.Join("/", env["NFS_PATH"])}
			if name == "" || root.server == "" || env["NFS_PATH"] == "" {
				continue
			}
			if other, found := roots[name]; found && other != root {
				root = remote{} // either may be the one that serves a claim
			}
			roots[name] = root
		}
	}
	return roots, nil
}

// servesNFS tells a class of nfs-subdir's from one of local-path's, under whatever name.
func (s *clusterState) servesNFS(provisioner string) bool {
	_, deployed := s.nfsRoots[provisioner]
	return deployed || isNFSSubdir(provisioner) || slices.ContainsFunc(s.PVs, func(pv corev1.PersistentVolume) bool {
		return pv.Spec.NFS != nil && pv.Annotations[provisionedByAnnotation] == provisioner
	})
}

// rootOf is the folder in which nfs-subdir made a PV's directory. If there is no telling, it is the one just above.
func (s *clusterState) rootOf(pv *corev1.PersistentVolume) (root remote, known bool) {
	directory, root := remoteOf(pv.Spec.NFS), s.nfsRoots[pv.Annotations[provisionedByAnnotation]]
	if root.server == directory.server && pvinfo.Within(directory.path, root.path) {
		return root, true
	}
	claim := pvinfo.Claim(pv)
	return remote{directory.server, path.Dir(directory.path)},
		path.Base(directory.path) == claim.Namespace+"-"+claim.Name+"-"+pv.Name
}

// fate is what nfs-subdir does with the directory of a PV that is deleted.
type fate int

const (
	archived fate = iota // it is renamed
	erased
	leftInPlace // where the next claim of that path finds it
)

// fateOf takes nil for a class that is gone. Release 4.0.2 looks for a directory only at the top of its folder, and so
// leaves a nested one alone, whatever the class says.
func fateOf(class *storagev1.StorageClass, nested bool) fate {
	switch {
	case nested:
		return leftInPlace
	case class == nil:
		return archived
	case class.Parameters["onDelete"] == "retain":
		return leftInPlace
	case class.Parameters["onDelete"] == "delete":
		return erased
	}
	if archives, err := strconv.ParseBool(class.Parameters[archiveParameter]); err == nil && !archives {
		return erased
	}
	return archived
}

// formerClass is a PV's class as its provisioner had it, or nil.
func (s *clusterState) formerClass(pv *corev1.PersistentVolume) *storagev1.StorageClass {
	i := slices.IndexFunc(s.Classes, func(c storagev1.StorageClass) bool { return c.Name == pv.Spec.StorageClassName })
	if i < 0 {
		return nil
	}
	class := &s.Classes[i]
	if class.Provisioner == volume.DriverName {
		class, _ = restored(class) // nil unless it was adopted
	}
	if class == nil || class.Provisioner != pv.Annotations[provisionedByAnnotation] {
		return nil
	}
	return class
}

// splitMountOptions tells the options of one mount, which the driver applies, from those of the NFS client.
func splitMountOptions(options []string) (ours, clients []string) {
	for option := range strings.FieldsSeq(strings.ReplaceAll(strings.Join(options, " "), ",", " ")) {
		if _, err := volume.ParseMountFlags([]string{option}); err == nil {
			ours = append(ours, option)
		} else {
			clients = append(clients, option)
		}
	}
	return ours, clients
}

func translateNFS(old *storagev1.StorageClass) (*translation, error) {
	t, err := beginTranslation(old)
	if err != nil {
		return nil, err
	}
	ours, pattern := t.class.Parameters, old.Parameters["pathPattern"]
	var dropped []string
	if t.class.MountOptions, dropped = splitMountOptions(old.MountOptions); dropped != nil {
		t.addDifference("the mount options %s are dropped: give them to the nodes' own mounts of the export.",
			strings.Join(dropped, ","))
	}
	if pattern != "" {
		ours["pathPattern"], ours[unsafeParameter], ours["reuseDirectory"] = translatePattern(pattern), "true", "true"
		t.addDifference(reuseDifference)
	} else {
		t.addDifference("new directories are named PV_NAMESPACE_CLAIM.")
	}
	// A slash may also come from an annotation.
	mayNest := strings.Contains(strings.Trim(nfsField.ReplaceAllString(pattern, "x"), "/"), "/") ||
		strings.Contains(pattern, "${.PVC.annotations.")
	switch fateOf(old, mayNest) {
	case leftInPlace:
		t.class.ReclaimPolicy = new(corev1.PersistentVolumeReclaimRetain)
		t.addDifference("its reclaim policy is Retain, as nfs-subdir left a deleted claim's directory in place.")
		ours[archiveParameter] = "true"
	case archived:
		ours[archiveParameter] = "true"
	case erased:
	}
	for _, name := range slices.Sorted(maps.Keys(old.Parameters)) {
		if !slices.Contains([]string{"pathPattern", "onDelete", archiveParameter}, name) {
			t.addDifference("parameter %s is dropped, as nfs-subdir ignored it.", name)
		}
	}
	return t, t.check()
}

// The fields of nfs-subdir's patterns, and the driver's names for them.
var (
	nfsField = regexp.MustCompile(`\$\{\.PVC\.(.*?)\}`)
	nfsNames = map[string]string{"name": "Name", "namespace": "Namespace"}
	nfsMaps  = map[string]string{"labels": "Labels", "annotations": "Annotations"}
)

// translatePattern makes a template that gives the same path. To nfs-subdir an unknown field is empty, and an empty
// path stands for its usual name.
func translatePattern(pattern string) string {
	var text strings.Builder
	var optional []string // the fields that may be empty
	certain := false      // that the path is not
	literal := func(words string) {
		if certain = certain || words != ""; strings.Contains(words, "{") {
			words = "{{ " + strconv.Quote(words) + " }}"
		}
		text.WriteString(words)
	}
	end := 0
	for _, at := range nfsField.FindAllStringSubmatchIndex(pattern, -1) {
		literal(pattern[end:at[0]])
		end = at[1]
		field := pattern[at[2]:at[3]]
		kind, key, keyed := strings.Cut(field, ".")
		if ours := nfsNames[field]; ours != "" {
			certain = true
			text.WriteString("{{ .PVC." + ours + " }}")
		} else if ours := nfsMaps[kind]; keyed && ours != "" {
			lookup := fmt.Sprintf("index .PVC.%s %q", ours, key)
			optional = append(optional, "("+lookup+")")
			text.WriteString("{{ " + lookup + " }}")
		}
	}
	if literal(pattern[end:]); certain {
		return text.String()
	}
	return fmt.Sprintf(`{{ or (print %s) (print .PVC.Namespace "-" .PVC.Name "-" .PVName) }}`,
		cmp.Or(strings.Join(optional, " "), `""`))
}

func noteNFSDifferences(v *Volume, plan *Plan) {
	plan.addDifference("Pods reach an nfs volume through their node's own mount of the export, with that mount's " +
		"options. A node that joins later needs that mount too.")
	if v.retain {
		plan.addDifference("A PV whose directory nfs-subdir would have left in place gets the reclaim policy Retain.")
	} else if v.adoption.Archive {
		plan.addDifference("What nfs-subdir would have renamed to archived-NAME waits in `kubectl localpath trash`.")
	}
}
