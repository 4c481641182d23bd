package engine

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// Each archive here is the / of a node that a release has written to, and its .json is what that node holds.
// Neither is ever changed: a later driver that fails this test would fail its users.
const (
	keptDisks  = "testdata/disks/"
	keptDisk   = "/mnt/disk"
	keptTheirs = "/opt/local-path-provisioner"
	keptState  = "/var/lib/localpath-state"
)

// keptVolume has names of its own for the fields of a record, so that it notices if those are renamed.
type keptVolume struct {
	Fate    string   `json:"fate"` // once the driver has started: a state, "in the trash" or "gone"
	Facts   []string `json:"facts"`
	Content string   `json:"content,omitempty"`
}

const gone = "gone"

func factsOf(v Volume) []string {
	facts := []string{
		"id " + string(v.ID), "at " + v.HostPath(), fmt.Sprint("size ", v.Size), fmt.Sprint("backend ", v.Backend),
		fmt.Sprintf("mode %o", v.Root.Mode),
	}
	add := func(holds bool, format string, args ...any) {
		if holds {
			facts = append(facts, fmt.Sprintf(format, args...))
		}
	}
	add(v.Block, "raw device")
	add(v.FSType != "", "filesystem %s", v.FSType)
	add(v.Claim != volume.Claim{}, "claim %s", v.Claim)
	add(v.Parameters != nil, "parameters %v", v.Parameters)
	add(v.MadeParents != 0, "made %d parents", v.MadeParents)
	add(v.KeepSeconds != 0, "kept for %d s", v.KeepSeconds)
	add(v.Adopted, "adopted")
	add(v.Filled, "filled")
	add(v.Source != "", "from %s", v.Source)
	add(v.Move != "", "brought by %s", v.Move)
	add(v.Snapshot, "snapshot of %d bytes", v.Used)
	add(v.MixedAccess, "mixed access")
	if b := v.Binding; b != nil {
		add(true, "bound in class %s as %v, with options %v and labels %v, ephemeral %t", b.Class, b.AccessModes,
			b.MountOptions, b.Labels, b.Ephemeral)
	}
	return facts
}

// newHost prepares a node that has a folder of the test's as its /.
func newHost(t *testing.T, root string) *node {
	n := newNode(t, keptDisk)
	n.options.HostRoot, n.options.StateDir, n.options.Cluster = root, root+keptState, owners{}
	n.options.KeepFreePercent = anyRoom
	return n
}

func TestTheDisksOfEveryReleaseStillOpen(t *testing.T) {
	testenv.NeedRoot(t)
	archives, err := filepath.Glob(keptDisks + "*.tar.gz")
	if err != nil || len(archives) == 0 {
		t.Fatalf("there is no disk in %s: %v", keptDisks, err)
	}
	for _, archive := range archives {
		t.Run(filepath.Base(archive), func(t *testing.T) {
			var want map[string]keptVolume
			text, err := os.ReadFile(strings.TrimSuffix(archive, ".tar.gz") + ".json")
			testenv.Must(t, errors.Join(err, json.Unmarshal(text, &want)))
			root := testenv.TempDir(t)
			testenv.Run(t, "tar", "-xzpf", archive, "--numeric-owner", "-C", root)
			n := newHost(t, root)
			n.restart()
			n.wantFates(want)
			if unconfirmed := n.NewVolumes(); len(unconfirmed) != 1 || unconfirmed[0].Name != "unconfirmed" {
				t.Errorf("the unconfirmed volumes are %v", unconfirmed)
			}
			n.wantUsable(want)
			n.disk = root + keptDisk
			n.wantNoImages()
			testenv.Eventually(t, func() error { return testenv.Holds(root+keptTheirs, volume.MetaDir) })
		})
	}
}

func (n *node) wantFates(want map[string]keptVolume) {
	want = maps.Clone(want)
	maps.DeleteFunc(want, func(_ string, v keptVolume) bool { return v.Fate == gone })
	found := map[string]keptVolume{}
	for _, v := range slices.Concat(n.List(), n.Snapshots(), n.Moving()) {
		found[v.Name] = keptVolume{Fate: string(v.State), Facts: factsOf(v)}
	}
	for _, v := range n.Trash() {
		found[v.Name] = keptVolume{Fate: string(inTrash), Facts: factsOf(v)}
	}
	for name, v := range want {
		lost := slices.DeleteFunc(slices.Clone(v.Facts), func(fact string) bool {
			return slices.Contains(found[name].Facts, fact)
		})
		if found[name].Fate != v.Fate || len(lost) > 0 {
			n.t.Errorf("%s is %+v: want it %s, with %q", name, found[name], v.Fate, lost)
		}
	}
	if strays, err := n.StrayPaths(); len(found) != len(want) || len(strays) > 0 || err != nil {
		n.t.Fatalf("the node has %q and the strays %q: %v", slices.Sorted(maps.Keys(found)), strays, err)
	}
}

// wantUsable puts every volume in service, restores every snapshot, reads them, and deletes them.
func (n *node) wantUsable(want map[string]keptVolume) {
	for _, v := range n.Trash() {
		_, err := n.Restore(n.t.Context(), v.ID)
		testenv.Must(n.t, err)
	}
	for _, v := range n.Moving() {
		end := map[volume.State]func(volume.ID) error{
			volume.Incoming: n.DeleteIncoming, volume.Arrived: n.Activate, volume.Fenced: n.Unfence,
		}
		testenv.Must(n.t, end[v.State](v.ID))
	}
	for _, v := range append(n.List(), n.Snapshots()...) {
		readable := v
		if v.Snapshot {
			var err error
			readable, err = n.tryCopy("restored", v, 0)
			testenv.Must(n.t, errors.Join(err, n.DeleteSnapshot(v.ID)))
		}
		if content, err := n.contentOf(readable); err != nil || content != want[v.Name].Content {
			n.t.Errorf("%s holds %q (%v), want %q", v.Name, content, err, want[v.Name].Content)
		}
		testenv.Must(n.t, errors.Join(n.Delete(readable.ID), n.Purge(readable.ID)))
	}
}
