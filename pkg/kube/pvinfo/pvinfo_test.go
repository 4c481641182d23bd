package pvinfo_test

import (
	"context"
	"fmt"
	"strconv"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// pagedPVs gives one PV to a page.
type pagedPVs struct {
	pvs   []corev1.PersistentVolume
	pages int
}

func (p *pagedPVs) add(name string, id volume.ID) {
	pv := corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name}}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: volume.DriverName, VolumeHandle: string(id)}
	p.pvs = append(p.pvs, pv)
}

func (p *pagedPVs) Get(_ context.Context, name string) (*corev1.PersistentVolume, error) {
	for _, pv := range p.pvs {
		if pv.Name == name {
			return &pv, nil
		}
	}
	return nil, apierrors.NewNotFound(corev1.Resource("persistentvolumes"), name)
}

func (p *pagedPVs) List(_ context.Context, options metav1.ListOptions) (*corev1.PersistentVolumeList, error) {
	p.pages++
	at, _ := strconv.Atoi(options.Continue)
	page := &corev1.PersistentVolumeList{Items: p.pvs[at : at+1]}
	if at+1 < len(p.pvs) {
		page.Continue = strconv.Itoa(at + 1)
	}
	return page, nil
}

func TestFindReadsNoMorePagesThanItMust(t *testing.T) {
	disk, api := volume.NewDiskID(), &pagedPVs{}
	named, renamed := volume.NewID(disk, "pvc-1"), volume.NewID(disk, "pvc-2")
	api.add(renamed.Key(), volume.NewID(volume.NewDiskID(), "pvc-2"))
	api.add("by-hand", renamed)
	api.add(named.Key(), named)
	for id, want := range map[volume.ID]struct {
		name  string
		pages int
	}{named: {named.Key(), 0}, renamed: {"by-hand", 2}, volume.NewID(disk, "pvc-3"): {"", 3}, "": {"", 0}} {
		api.pages = 0
		pv, err := pvinfo.Find(t.Context(), api, id)
		if err != nil || (pv == nil) != (want.name == "") || pv != nil && pv.Name != want.name ||
			api.pages != want.pages {
			t.Errorf("%s: got %v and %v after %d pages, want %v", id, pv, err, api.pages, want)
		}
	}
	found, err := pvinfo.Filter(t.Context(), api, func(pv *corev1.PersistentVolume) bool {
		return pv.Name != "by-hand"
	})
	if err != nil || len(found) != 2 || pvinfo.ID(found[0]) == named || pvinfo.ID(found[1]) != named {
		t.Errorf("Filter gave %v and %v", found, err)
	}
}

func TestPathsOverlapByWholeNames(t *testing.T) {
	for paths, want := range map[[2]string]bool{
		{"/a/b", "/a/b/"}: true, {"/a", "/a/b"}: true, {"/", "/a"}: true, {"/a/x/../b", "/a/b/c"}: true,
		{"/a/b", "/a/bc"}: false, {"", "/a"}: false,
	} {
		if pvinfo.Overlap(paths[0], paths[1]) != want || pvinfo.Overlap(paths[1], paths[0]) != want {
			t.Errorf("%q: want %v", paths, want)
		}
	}
}

func TestAPathIsWithinItselfAndWhatIsAboveIt(t *testing.T) {
	for paths, want := range map[[2]string]bool{
		{"/a", "/a/"}: true, {"/a/b", "/a"}: true, {"/a", "/"}: true, {"/", "/"}: true, {"a/b", "/a"}: true,
		{"/a", "/a/b"}: false, {"/ab", "/a"}: false, {"/a/../b", "/a"}: false, {"/a", ""}: false, {"", "/"}: false,
	} {
		if pvinfo.Within(paths[0], paths[1]) != want {
			t.Errorf("%q: want %v", paths, want)
		}
	}
}

func TestThePVsNodeIsFoundByNameOrByAnyLabel(t *testing.T) {
	index := pvinfo.NewIndex([]corev1.Node{
		{ObjectMeta: metav1.ObjectMeta{Name: "unlabelled"}},
		{ObjectMeta: metav1.ObjectMeta{Name: "second", Labels: map[string]string{corev1.LabelHostname: "host"}}},
	})
	for _, c := range []struct {
		key, value, want string
		exists           bool
	}{
		{volume.TopologyKey, "unlabelled", "unlabelled", true},
		{volume.TopologyKey, "gone", "gone", false},
		{corev1.LabelHostname, "host", "second", true},
		{corev1.LabelHostname, "gone", "gone", false},
	} {
		pv := &corev1.PersistentVolume{}
		pv.Spec.NodeAffinity = pvinfo.Affinity(c.value)
		pv.Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions[0].Key = c.key
		if node, name := index.Node(pv); name != c.want || (node != nil) != c.exists {
			t.Errorf("%v: got %v and %q", c, node, name)
		}
	}
}

func TestAPVRemembersItsLatestPredecessors(t *testing.T) {
	pv := &corev1.PersistentVolume{}
	for i := range 9 {
		pvinfo.MarkSuccessor(pv, volume.ID(fmt.Sprint("id", i)))
	}
	for id, want := range map[volume.ID]bool{"id0": false, "id1": true, "id8": true, "id": false} {
		if got := pvinfo.Succeeds(pv, id); got != want {
			t.Errorf("%s: got %v", id, got)
		}
	}
}
