package engine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func at(path string, more ...string) []string {
	return append(more, "pathPattern", path, "allowUnsafePathPattern", "true")
}

func reusing(path string) []string { return at(path, "reuseDirectory", "true") }

// owners is a cluster in which some directories have a PV.
type owners map[string]string

func (owners) Claim(context.Context, volume.Claim) (volume.ClaimDetails, error) {
	return volume.ClaimDetails{Class: "fast"}, nil
}

func (o owners) Owner(_ context.Context, hostPath string, _ *volume.Volume) (string, error) {
	return o[hostPath], nil
}

func TestParentsThatWeMadeGoOnceEmpty(t *testing.T) {
	n := startNode(t)
	testenv.Must(t, os.Mkdir(n.disk+"/theirs", 0o700))
	one, two := n.create("one", at("theirs/a/x/one")...), n.create("two", at("theirs/a/x/two")...)
	n.restart()
	testenv.Must(t, n.Delete(one.ID))
	n.wantIntact(two)
	testenv.Must(t, errors.Join(n.Delete(two.ID), testenv.Holds(n.disk+"/theirs")))
}

func TestSiblingsComeAndGoAtOnce(t *testing.T) {
	n := startNode(t)
	var callers sync.WaitGroup
	for caller := range 4 {
		callers.Go(func() {
			for range 10 {
				v, err := n.tryCreate(fmt.Sprint("v", caller), 1, at("a/b/{{ .PVName }}")...)
				if err == nil {
					err = n.Delete(v.ID)
				}
				if err != nil {
					t.Error(err)
				}
			}
		})
	}
	callers.Wait()
}

func TestANestedVolumeSurvivesAFaultAtEveryStep(t *testing.T) {
	atEveryStep(t, func(n *node, during func(func())) {
		var v Volume
		life := func() (err error) {
			if v.Volume == nil {
				if v, err = n.tryCreate("v", 1, at("a/b/v")...); err != nil {
					return err
				}
			}
			return n.Delete(v.ID)
		}
		during(func() { _ = life() })
		testenv.Eventually(n.t, life)
		n.wantOnly()
	})
}

func TestAPatternReachesNoOtherData(t *testing.T) {
	n := newNode(t)
	n.disks = append(n.disks, n.disk+"/inner")
	n.options.Cluster = owners{n.disk + "/unadopted/sub": "PV old"}
	n.restart()
	v := n.create("v", at("a/v", "nodePath", n.disk)...)
	testenv.Write(t, n.base+"/decoy/keep", "precious")
	testenv.Write(t, n.disk+"/unadopted/keep", "precious")
	testenv.Must(t, os.Symlink(n.base+"/decoy", n.disk+"/link"))
	for path, want := range map[string]string{
		"a": string(v.ID), "a/v/inside": string(v.ID), "link": "link", "link/x": "link", "inner/x": "overlaps disk",
		"inner": "overlaps disk", "unadopted/sub": "PV old",
	} {
		for _, reuse := range []string{"false", "true"} {
			_, err := n.tryCreate("w", 1, at(path, "nodePath", n.disk, "reuseDirectory", reuse)...)
			wantError(t, err, volume.ErrRefused, want)
		}
	}
	testenv.Must(t, errors.Join(testenv.Holds(n.base+"/decoy", "keep"), testenv.Holds(n.disk+"/unadopted", "keep"),
		testenv.Holds(v.HostPath(), "data")))
}

func TestReuseTakesOverOnlyWhatNobodyHas(t *testing.T) {
	n, cluster := newNode(t), owners{}
	n.options.Cluster = cluster
	n.restart()
	old := n.create("old", at("ns/claim")...)
	_, err := n.tryCreate("new", 1, at("ns/claim")...)
	wantError(t, err, volume.ErrRefused, string(old.ID), "reuseDirectory")

	cluster[old.HostPath()] = "PV old"
	_, err = n.tryCreate("new", 1, reusing("ns/claim")...)
	wantError(t, err, volume.ErrRefused, "PV old")
	clear(cluster)

	target := n.mount(old, "t")
	_, err = n.tryCreate("new", 1, reusing("ns/claim")...)
	wantError(t, err, volume.ErrRefused, target)
	testenv.Must(t, n.Unpublish(old.ID, target))

	v, err := n.tryCreate("new", 1, reusing("ns/claim")...)
	testenv.Must(t, errors.Join(err, n.Delete(old.ID)))
	n.restart()
	testenv.WantFile(t, n.mount(v, "t")+"/data", "old")
}

func TestReuseSurvivesAFaultAtEveryStep(t *testing.T) {
	atEveryStep(t, func(n *node, during func(func())) {
		n.create("old", at("new")...)
		during(func() { _, _ = n.tryCreate("new", 1, reusing("new")...) })
		_, err := n.tryCreate("new", 1, reusing("new")...)
		testenv.Must(n.t, err)
		n.wantOnly("new")
		testenv.WantFile(n.t, n.disk+"/new/data", "old")
	})
}

func TestReuseDoesNotStartEmptyWhileADiskIsAway(t *testing.T) {
	base := testenv.TempDir(t)
	n := startNode(t, base+"/a", base+"/b")
	testenv.Write(t, base+"/b/old/data", "kept")
	testenv.Must(t, os.Rename(base+"/b", base+"/away"))
	_, err := n.tryCreate("v", 1, reusing("old")...)
	wantError(t, err, volume.ErrOffline)
	testenv.Must(t, os.Rename(base+"/away", base+"/b"))
	v, err := n.tryCreate("v", 1, reusing("old")...)
	testenv.Must(t, err)
	testenv.WantFile(t, v.HostPath()+"/data", "kept")
}

func (n *node) configure(format string, args ...any) {
	c, _, err := config.Parse(fmt.Appendf(nil, format, args...))
	testenv.Must(n.t, err)
	n.options.Config = c
	n.Configure(c)
}

func TestARemovedPathServesItsVolumesUntilTheyAreGone(t *testing.T) {
	n := startNode(t)
	v := n.create("v")
	n.configure(`{"nodePathMap": [{"node": "node1", "paths": [%q]}]}`, n.base+"/next")
	n.restart()
	n.wantIntact(v)
	if w := n.create("w"); w.Disk != n.base+"/next" {
		t.Errorf("a new volume went to %s", w.Disk)
	}
	testenv.Must(t, n.Delete(v.ID))
	testenv.Eventually(t, func() error {
		if disks := n.Disks(); len(disks) != 1 {
			return fmt.Errorf("the node has %v", disks)
		}
		return n.Delete(v.ID)
	})
	n.configure(`{"nodePathMap": [{"node": "node1"}]}`)
	_, err := n.tryCreate("x", 1)
	wantError(t, err, volume.ErrNoSpace, "no disk configured")
}

func TestEachClassHasItsOwnPaths(t *testing.T) {
	n := newNode(t)
	n.options.Cluster = owners{}
	n.restart()
	n.configure(`{"storageClassConfigs": {"fast": {"nodePathMap": [{"node": "node1", "paths": [%q]}]},
		"slow": {"nodePathMap": [{"node": "node1", "paths": [%q]}]}, "none": {}}}`, n.base+"/fast", n.base+"/slow")
	byClaim, byParameter := n.create("a", "csi.storage.k8s.io/pvc/name", "claim"), n.create("b",
		"storageClassConfig", "slow")
	if byClaim.Disk != n.base+"/fast" || byParameter.Disk != n.base+"/slow" ||
		n.Capacity(volume.Class{ConfigEntry: "none"}) != (Capacity{}) {
		t.Errorf("they went to %s and %s", byClaim.Disk, byParameter.Disk)
	}
	_, err := n.tryCreate("c", 1, "storageClassConfig", "solw")
	wantError(t, err, volume.ErrInvalid, "fast, none, slow")
}
