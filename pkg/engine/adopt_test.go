package engine

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// adoptable makes a directory as local-path would, under a base that is no disk.
func (n *node) adoptable() AdoptRequest {
	const name = "v"
	a := AdoptRequest{Name: name, Size: 1, Path: n.base + "/theirs/" + name, Bases: []string{n.base + "/theirs/"}}
	testenv.Write(n.t, a.Path+"/data", name)
	return a
}

func TestAdoptionLeavesTheDirectoryWhereItIs(t *testing.T) {
	n := startNode(t)
	a := n.adoptable()
	a.DryRun = true
	_, err := n.Adopt(a)
	testenv.Must(t, errors.Join(err, testenv.Holds(n.base+"/theirs", "v")))
	a.DryRun = false
	v, err := n.Adopt(a)
	testenv.Must(t, err)
	n.restart()
	if again, err := n.Adopt(a); err != nil || again.ID != v.ID || v.HostPath() != a.Path {
		t.Fatalf("got %+v, then %+v, %v", v, again, err)
	}
	n.wantIntact(v)
	if made := n.create("new"); made.Disk != n.disk {
		t.Errorf("a new volume went to %s", made.Disk)
	} else {
		wantError(t, n.Disown(made.ID), volume.ErrRefused)
	}

	// The pod from before the adoption keeps its own mount.
	testenv.NeedRoot(t)
	testenv.Must(t,
		errors.Join(os.Mkdir(n.target("old"), 0o755), unix.Mount(a.Path, n.target("old"), "", unix.MS_BIND, "")))
	testenv.Must(t, n.Publish(PublishRequest{ID: v.ID, Target: n.target("t"), Exclusive: true}))
	wantError(t, n.Publish(PublishRequest{ID: v.ID, Target: n.target("u"), Exclusive: true}), volume.ErrRefused)
	testenv.Must(t, errors.Join(n.Disown(v.ID), n.Disown(v.ID), n.Delete(v.ID), n.Unpublish(v.ID, n.target("t"))))
	testenv.WantFile(t, a.Path+"/data", "v")
}

func TestAdoptionRefusesWhatIsNotPlainlyTheDirectory(t *testing.T) {
	n := startNode(t)
	a := n.adoptable()
	testenv.Write(t, n.base+"/decoy/keep", "precious")
	testenv.Must(t, os.Symlink(n.base+"/decoy", n.base+"/theirs/link"))
	refusals := map[string]string{
		"decoy": "no configured path", "theirs": "no configured path", "theirs/link/../v": "no configured path",
		"theirs/link": "missing", "theirs/gone": "missing", "theirs/v/data": "",
	}
	for range 2 { // before the base is a disk, and after
		for path, want := range refusals {
			_, err := n.Adopt(AdoptRequest{Name: "w", Path: n.base + "/" + path, Bases: a.Bases})
			wantError(t, err, volume.ErrRefused, want)
		}
		_, err := n.Adopt(a)
		testenv.Must(t, err)
		refusals["theirs/v"] = "overlaps"
	}
	testenv.Must(t, testenv.Holds(n.base+"/decoy", "keep"))
}

func TestAdoptionSurvivesAFaultAtEveryStep(t *testing.T) {
	atEveryStep(t, func(n *node, during func(func())) {
		a := n.adoptable()
		during(func() { _, _ = n.Adopt(a) })
		v, err := n.Adopt(a)
		testenv.Must(n.t, err)
		n.restart()
		n.wantIntact(v)
	})
}

func TestOnlyANamedStrayIsRemoved(t *testing.T) {
	n := startNode(t)
	v := n.create("v", at("a/v")...)
	for _, path := range []string{"a/stray/file", "kept/file", "node2/.localpath/disk.json"} {
		testenv.Write(t, n.disk+"/"+path, "x")
	}
	for _, path := range []string{"", "/a", "/a/v", "/a/v/data", "/.localpath", "/kept/file", "/node2", "/../state"} {
		wantError(t, n.RemoveStray(n.disk+path), volume.ErrRefused)
	}
	testenv.Must(t, errors.Join(n.RemoveStray(n.disk+"/a/stray"), n.RemoveStray(n.disk+"/a/stray"),
		testenv.Holds(n.disk+"/a", "v"), testenv.Holds(n.disk, ".localpath", "a", "kept", "node2")))
	n.wantIntact(v)
}

func TestAnAdoptedVolumeCanBeArchivedOnDelete(t *testing.T) {
	n := startNode(t)
	a := n.adoptable()
	a.Archive = true
	v, err := n.Adopt(a)
	testenv.Must(t, err)
	testenv.Must(t, n.Delete(v.ID))
	n.restart()
	if trash := n.Trash(); len(trash) != 1 || !trash[0].Expires().IsZero() {
		t.Fatalf("the trash holds %+v", trash)
	}
	testenv.WantFile(t, n.base+"/theirs/.localpath/trash/"+string(v.ID)+"/data", "v")
}
