package backup_test

import (
	"crypto/sha256"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/backup/scan"
	"github.com/localpath-csi/localpath-csi/pkg/restic"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/s3test"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

func flipByte(path string) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	data[40] ^= 1
	return os.WriteFile(path, data, 0o600)
}

var harms = map[string]func(path string) error{
	"flipped": flipByte, "cut": func(path string) error { return os.Truncate(path, 50) }, "missing": os.Remove,
}

// newFiles gives what a capture adds to the repository, by kind.
func (r *rig) newFiles() (volume.Point, map[string]string) {
	before := r.files("")
	point, added := r.capture(), map[string]string{}
	for _, kind := range []string{"data", "index", "snapshots"} {
		for _, path := range r.files(kind) {
			if info, err := os.Stat(path); err != nil || slices.Contains(before, path) {
				continue
			} else if kind == "data" && info.Size() < 5000 {
				added["trees"] = path
			} else {
				added[kind] = path
			}
		}
	}
	return point, added
}

// wantHonest checks that exactly those Points restore which Verify calls whole, and gives the others.
func (r *rig) wantHonest() (damaged []string) {
	r.t.Helper()
	found := r.verify()
	for _, point := range found.Points {
		if !slices.Contains(found.Damaged, point.ID) {
			r.wantRestores(point.ID)
			continue
		}
		_, err := r.restore(point.ID)
		wantError(r.t, err, "damaged")
	}
	return found.Damaged
}

func TestDamage(t *testing.T) {
	t.Parallel()
	disk, folder := newDisk(t, "ext4"), newFolder(t)
	for _, kind := range []string{"data", "trees", "index", "snapshots"} {
		for how := range harms {
			t.Run(kind+"-"+how, func(t *testing.T) {
				newBareRig(t, disk, folder, kind+"-"+how).withQuickKey().survivesDamage(kind, how)
			})
		}
	}
}

func (r *rig) survivesDamage(kind, how string) {
	t := r.t
	r.write("first", noise(1, 9000), 0)
	first := r.capture()
	r.write("second", noise(2, 9000), 0)
	second, added := r.newFiles()
	r.must(harms[how](added[kind]))
	if faults := r.verify().Faults; len(faults) == 0 && kind+how != "snapshotsmissing" {
		t.Error("Verify has found no fault")
	}
	var want []string
	if kind == "data" || kind == "trees" {
		want = []string{second.ID}
	}
	if got := r.wantHonest(); !slices.Equal(got, want) {
		t.Fatalf("the damaged points are %q, want %q", got, want)
	}

	r.makePruneDue()
	healed, err := r.try(false)
	if kind == "snapshots" && how != "missing" {
		wantError(t, err, "nothing was pruned")
		r.must(os.Remove(added[kind]))
	} else {
		r.must(err)
	}
	if found := r.wantWhole(); !found[first.ID] || !found[healed.ID] {
		t.Fatalf("the points are %v", found)
	}
	if found := r.verify(); len(found.Faults) > 0 {
		t.Errorf("still there: %q", found.Faults)
	}
}

func TestPruneWritesALostIndexAgain(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.write("only in the first", noise(1, 9000), 0)
	r.write("compressed", make([]byte, 9000), 0)
	r.capture()
	r.must(errors.Join(os.RemoveAll(r.folder()+"/index"), os.Remove(r.source+"/only in the first")))
	r.makePruneDue()
	r.capture()
	r.wantWhole()
	r.check()
}

// A prune that was cut short leaves a blob in two packs. Either may then rot unnoticed.
func TestPruneKeepsTheWholeCopy(t *testing.T) {
	t.Parallel()
	for rotten := range 2 {
		r := newRig(t)
		r.write("file", noise(1, 9000), 0)
		_, first := r.newFiles()
		r.must(os.Rename(first["index"], r.folder()+"/aside"))
		_, second := r.newFiles()
		r.must(os.Rename(r.folder()+"/aside", first["index"]))
		r.must(flipByte([]string{first["data"], second["data"]}[rotten]))
		for range 2 {
			r.makePruneDue()
			_, _ = r.try(false)
			if damaged := r.wantHonest(); len(damaged) > 0 {
				t.Fatalf("the prune has damaged %q", damaged)
			}
		}
		r.check()
	}
}

func TestHostileTrees(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t), t.Context()
	repository, err := restic.Open(ctx, r.storage().Sub(r.prefix()), s3test.Password)
	r.must(err)
	lock, err := repository.Lock(ctx, "test", false)
	r.must(errors.Join(err, repository.LoadIndex(ctx)))
	defer lock.Unlock()
	scratch, content := &restic.Scratch{}, restic.ID(sha256.Sum256([]byte("evil")))
	r.must(repository.Save(ctx, restic.DataBlob, content, []byte("evil"), scratch))
	dir := func(name restic.Name, nodes ...restic.Node) restic.Node {
		var w restic.TreeWriter
		for _, node := range nodes {
			r.must(w.Add(&node))
		}
		id, err := repository.SaveTree(ctx, &w, scratch)
		r.must(err)
		return restic.Node{Name: name, Type: restic.Dir, Subtree: &id}
	}
	file := func(name restic.Name, size int64) restic.Node {
		return restic.Node{Name: name, Type: restic.File, Size: size, Content: []restic.ID{content}}
	}
	decoy := r.disk + "/decoy"
	testenv.Write(t, decoy+"/secret", "precious")
	before := treetest.Inventory(t, decoy)
	link := restic.Node{Name: "a", Type: restic.Symlink, Target: decoy}
	for name, nodes := range map[string][]restic.Node{
		"parent": {dir("..", dir("decoy", file("secret", 4)))}, "dot": {dir(".")}, "no name": {file("", 4)},
		"slash": {file("../decoy/secret", 4)}, "absolute": {file(restic.Name(decoy+"/secret"), 4)},
		"through a link": {link, file("a/secret", 4)}, "twice": {link, dir("a", file("secret", 4))},
		"unordered": {link, file("b", 4), dir("a", file("secret", 4))}, "zero byte": {file("a\x00", 4)},
		"short": {file("a", 3)}, "long": {file("a", 1<<50)}, "negative": {file("a", -4)},
		"no type": {{Name: "a", Type: "door"}}, "no subtree": {{Name: "a", Type: restic.Dir}},
		"no blob": {{Name: "a", Type: restic.File, Size: 4, Content: []restic.ID{{1}}}},
	} {
		s := restic.Snapshot{
			Time: time.Now(), Tree: *dir("", dir(scan.TreeName, nodes...)).Subtree, Tags: []string{volume.DriverName},
		}
		r.must(errors.Join(repository.Flush(ctx), repository.SaveSnapshot(ctx, &s)))
		if _, err := r.restore(s.ID.String()); err == nil {
			t.Errorf("%s: it was restored", name)
		} else {
			wantError(t, err, "damaged")
		}
	}
	wantSame(t, before, treetest.Inventory(t, decoy))
	if strays, _ := filepath.Glob(r.disk + "/[^dhrs]*"); len(strays) > 0 {
		t.Errorf("it has made %q", strays)
	}
}
