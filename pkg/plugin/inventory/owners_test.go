package inventory

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
)

func hostPathPV(name, path string, term *corev1.NodeSelectorTerm) owners {
	pv := corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name}}
	pv.Spec.HostPath = &corev1.HostPathVolumeSource{Path: path}
	if term != nil {
		pv.Spec.NodeAffinity = &corev1.VolumeNodeAffinity{
			Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{*term}},
		}
	}
	return owners{pvs: []corev1.PersistentVolume{pv}}
}

func in(key, value string) []corev1.NodeSelectorRequirement {
	return []corev1.NodeSelectorRequirement{{Key: key, Operator: corev1.NodeSelectorOpIn, Values: []string{value}}}
}

func hostname(value string) *corev1.NodeSelectorTerm {
	return &corev1.NodeSelectorTerm{MatchExpressions: in(corev1.LabelHostname, value)}
}

func claimWith(change func(*corev1.PersistentVolumeClaim)) owners {
	claim := corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "db", UID: "2"}}
	change(&claim)
	return owners{claims: []corev1.PersistentVolumeClaim{claim}}
}

func replacement(name, path string) owners {
	old := &corev1.PersistentVolume{}
	old.Spec.HostPath = &corev1.HostPathVolumeSource{Path: path}
	return owners{replacements: map[string]*pvswap.Replacement{name: {Spec: v1alpha1.VolumeReplacementSpec{Old: old}}}}
}

func TestWhatOwnsData(t *testing.T) {
	const dir = "/disk/pvc-1_shop_db"
	stray := Orphan{Kind: OrphanDirectory, Node: "one", Path: dir}
	record := Orphan{Kind: OrphanRecord, Node: "one", Path: "/disk/shop/db", ID: "id", Volume: "pvc-1"}
	for name, c := range map[string]struct {
		data   Orphan
		owners owners
		owned  bool
	}{
		"nothing":                     {stray, owners{}, false},
		"a PV at the path":            {stray, hostPathPV("x", dir, hostname("host-one")), true},
		"a PV at a record's path":     {record, hostPathPV("x", record.Path, hostname("host-one")), true},
		"a PV at the path, uncleaned": {stray, hostPathPV("x", "/disk//./pvc-1_shop_db/", hostname("host-one")), true},
		"a PV above":                  {stray, hostPathPV("x", "/disk", hostname("host-one")), true},
		"a PV of the root":            {stray, hostPathPV("x", "/", nil), true},
		"a PV below":                  {stray, hostPathPV("x", dir+"/a/b", hostname("host-one")), true},
		"a PV through a link":         {stray, hostPathPV("pvc-1", "/link/pvc-1_shop_db", hostname("host-one")), true},
		"a PV of a longer name":       {stray, hostPathPV("x", dir+"2", hostname("host-one")), false},
		"a PV on another node":        {stray, hostPathPV("x", dir, hostname("host-two")), false},
		"a PV with no affinity":       {stray, hostPathPV("x", dir, nil), true},
		"a PV with the node's name":   {stray, hostPathPV("x", dir, hostname("one")), true},
		"a PV of an unknown node":     {stray, hostPathPV("x", dir, hostname("renamed")), true},
		"a PV pinned by field": {
			stray, hostPathPV("x", dir, &corev1.NodeSelectorTerm{MatchFields: in("metadata.name", "one")}), true,
		},
		"a PV pinned elsewhere by one": {
			stray, hostPathPV("x", dir, &corev1.NodeSelectorTerm{MatchFields: in("metadata.name", "two")}), false,
		},
		"a replacement by name": {record, replacement("pvc-1", ""), true},
		"a replacement by path": {stray, replacement("x", dir), true},
		"another replacement":   {record, replacement("pvc-2", ""), false},
		"another pending claim": {record, claimWith(func(*corev1.PersistentVolumeClaim) {}), false},
		"its pending claim": {
			record, claimWith(func(c *corev1.PersistentVolumeClaim) { c.UID = "1" }), true,
		},
		"a directory's pending claim": {stray, claimWith(func(c *corev1.PersistentVolumeClaim) { c.UID = "1" }), true},
		"its lost claim": {
			record, claimWith(func(c *corev1.PersistentVolumeClaim) { c.Spec.VolumeName = "pvc-1" }), true,
		},
		"a claim that bound elsewhere": {record, claimWith(func(c *corev1.PersistentVolumeClaim) {
			c.UID, c.Spec.VolumeName, c.Status.Phase = "1", "pvc-1", corev1.ClaimBound
		}), false},
		"a claim under another's pattern": {Orphan{
			Kind: OrphanDirectory, Node: "one", Path: "/disk/shop",
		}, claimWith(func(c *corev1.PersistentVolumeClaim) {
			c.Annotations = map[string]string{pvinfo.SelectedNode: "one"}
		}), true},
	} {
		for _, node := range []string{"one", "two"} {
			c.owners.nodes = append(c.owners.nodes, corev1.Node{
				ObjectMeta: metav1.ObjectMeta{
					Name: node, Labels: map[string]string{corev1.LabelHostname: "host-" + node},
				},
			})
		}
		if owner := c.owners.of(c.data); (owner != "") != c.owned {
			t.Errorf("%s: the owner is %q, want owned = %t", name, owner, c.owned)
		}
	}
}
