package history

import (
	"bytes"
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/backup"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

var daily = settings{"backup": "@daily"}

// wantContent makes a claim, and checks its file. An empty text stands for none.
func (f *fixture) wantContent(name string, annotations settings, want string) engine.Volume {
	f.t.Helper()
	v, err := f.provision(f.apply(name, annotations))
	testenv.Must(f.t, err)
	if got, _ := os.ReadFile(v.HostPath() + "/file"); string(got) != want {
		f.t.Errorf("%s with %v has %q, want %q", name, annotations, got, want)
	}
	return v
}

func TestWhichClaimsLookForABackup(t *testing.T) {
	f := newFixture(t, "here", "", daily)
	for _, c := range []struct {
		annotations      settings
		ephemeral, looks bool
	}{
		{nil, false, true},
		{settings{"restore": "never"}, false, false},
		{settings{"backup": "never"}, false, false},
		{settings{"backup": "never", "restore": "latest"}, false, true},
		{settings{"backup": "dayly"}, false, true},
		{settings{"start-empty": "true"}, false, false},
		{settings{"start-empty": "true", "restore": "latest"}, false, true},
		{nil, true, false},
		{daily, true, true},
	} {
		claim := f.apply("data", c.annotations)
		if c.ephemeral {
			claim.OwnerReferences = []metav1.OwnerReference{{Kind: "Pod", Controller: new(true)}}
		}
		if find, err := f.Plan(t.Context(), f.request(claim)); err != nil || (find != nil) != c.looks {
			t.Errorf("%+v: got %v, %v", c, find != nil, err)
		}
	}
	for _, value := range []string{"bank/data", "../bank/data"} {
		_, err := f.provision(f.apply("data", settings{"restore": value}))
		wantError(t, err, "use auto, latest or never")
	}
}

func TestANewClaimGetsItsBackup(t *testing.T) {
	t.Parallel()
	old := newFixture(t, "old", newFolder(t), daily)
	source := old.add("source", nil)
	first := old.backUp(old.add("data", nil))[0]
	old.wantContent("data", nil, "")
	if v := old.wantContent("data", settings{"restore": "latest"}, "data"); v.History.Line != first.Line {
		t.Errorf("its line is %q, want %q", v.History.Line, first.Line)
	}
	old.wantEvents("data:NotRestored", "data:Restored")
	clone := func(f *fixture, source engine.Volume, want string) {
		request := f.request(f.apply("data", settings{"restore": "latest"}))
		request.Source.ID = source.ID
		v, err := f.Engine.Create(t.Context(), request)
		testenv.Must(t, err)
		testenv.WantFile(t, v.HostPath()+"/file", want)
	}
	clone(old, source, "source")

	f := newFixture(t, "new", old.folder, daily)
	f.wantContent("fresh", nil, "")
	v := f.wantContent("data", nil, "data")
	if _, err := f.capture(volume.Backups, v); !errors.Is(err, backup.ErrNotOwner) || v.History.Line != "" {
		t.Errorf("a backup beside the old cluster gave %v, in line %q", err, v.History.Line)
	}
	f.wantEvents("fresh:NoBackup", "data:Restored", "data:NotBackedUp")
	clone(f, f.add("source", nil), "data")
}

func TestAClaimWaitsWithTheCause(t *testing.T) {
	var log bytes.Buffer
	klog.LogToStderr(false)
	klog.SetOutput(&log)
	defer klog.LogToStderr(true)
	old := newFixture(t, "old", newFolder(t), daily)
	v := old.add("data", nil)
	old.backUp(v)

	f := newFixture(t, "new", "", daily)
	claim := f.apply("data", nil)
	waits := func(cause string) {
		t.Helper()
		_, err := f.provision(claim)
		if wantError(t, err, "waits, since it may have a backup", cause); len(f.Engine.List()) > 0 {
			t.Fatal("it has a volume")
		}
	}
	waits("localpath-backup does not exist")
	f.setSecret(old.folder, password+"2")
	waits("correct RESTIC_PASSWORD")
	f.setSecret(old.folder+"/absent", password)
	waits("does not exist on this node")
	f.setSecret(testenv.TempDir(t), password)
	waits("the backup folder")
	f.setSecret("s3:http://key:"+password+"@127.0.0.1:1/bucket", password) // refused as it is read
	waits("cannot use the Secret")
	f.setSecret(old.folder, password)
	damaged := old.folder + "/shop/data/snapshots/" + strings.Repeat("a", 64)
	testenv.Write(t, damaged, "may be the newest")
	waits("aaaaaaaa")
	testenv.Must(t, os.Remove(damaged))
	restored, err := f.provision(claim)
	testenv.Must(t, err)
	testenv.WantFile(t, restored.HostPath()+"/file", "data")

	old.setSecret(old.folder, password+"2")
	_, err = old.capture(volume.Backups, v)
	wantError(t, err, "correct RESTIC_PASSWORD")
	old.wantEvents("data:BackupFailed")
	if klog.LogToStderr(true); strings.Contains(log.String(), password) || !strings.Contains(log.String(), "Cannot") {
		t.Errorf("the log has %s", &log)
	}
}

func TestAGroupIsRestoredToOneInstant(t *testing.T) {
	t.Parallel()
	old := newFixture(t, "old", newFolder(t), daily)
	data, wal := old.add("data", nil), old.add("wal", nil)
	old.addPod("db", "Running", "data", "wal")
	backUp := func(content string) []volume.Point {
		testenv.Write(t, data.HostPath()+"/file", content)
		testenv.Write(t, wal.HostPath()+"/file", content)
		return old.backUp(data)
	}
	backUp("first")
	testenv.Must(t, os.Remove(old.folder+"/shop/wal/snapshots/"+backUp("incomplete")[1].ID))

	f := newFixture(t, "new", old.folder, daily)
	waiting := f.apply("wal", nil)
	f.wantContent("data", nil, "first")
	backUp("meanwhile")
	v, err := f.provision(waiting)
	testenv.Must(t, err)
	testenv.WantFile(t, v.HostPath()+"/file", "first")

	clear(f.chosen) // as after a restart
	f.wantContent("wal", nil, "first")
	testenv.Must(t, os.Remove(old.folder+"/shop/wal/snapshots/"+old.points(volume.Backups, "wal")[0].ID))
	_, err = f.provision(f.apply("wal", nil))
	wantError(t, err, "claim data of its group has been restored", "delete both claims")
}

func TestAPopulatorsClaimWaitsIfItsOwnerHasABackup(t *testing.T) {
	t.Parallel()
	old := newFixture(t, "old", newFolder(t), daily)
	old.backUp(old.add("disk", nil))
	f := newFixture(t, "new", old.folder, daily)
	populate := func(name string, annotations settings) error {
		prime := f.apply("prime-"+string(f.apply(name, annotations).UID), nil)
		prime.OwnerReferences = []metav1.OwnerReference{
			{Kind: "PersistentVolumeClaim", Name: name, Controller: new(true)},
		}
		_, err := f.provision(prime)
		return err
	}
	wantError(t, populate("disk", nil), "claim shop/disk waits", "kubectl localpath restore disk")
	testenv.Must(t, errors.Join(populate("disk", settings{"restore": "never"}), populate("fresh", nil)))
}

func TestOnlyTheEndOfALineIsInherited(t *testing.T) {
	from := source{worker: backup.Client{Cluster: "here"}}
	all := []volume.Point{
		{Cluster: "here", Line: "a", Time: noon}, {Cluster: "here", Line: "a", Time: noon.Add(time.Hour)},
		{Cluster: "there", Line: "b", Time: noon.Add(2 * time.Hour)},
	}
	for i, want := range []string{"", "a", ""} {
		if got := from.content(all[i], all, ignoreProgress).Line; got != want {
			t.Errorf("point %d gives line %q, want %q", i, got, want)
		}
	}
}

func TestWhatCompletesAPoint(t *testing.T) {
	group, later := []string{"data", "wal"}, noon.Add(time.Hour)
	point := volume.Point{Claim: shop("data"), Time: noon, Cluster: "old", Group: group}
	for name, c := range map[string]struct {
		theirs volume.Point
		want   bool
	}{
		"the same instant":         {point, true},
		"an older one":             {volume.Point{Time: noon.Add(-time.Hour), Cluster: "old", Group: group}, false},
		"half of a later run":      {volume.Point{Time: later, Cluster: "old", Group: group}, false},
		"a later one alone":        {volume.Point{Time: later, Cluster: "old"}, true},
		"one of the newer cluster": {volume.Point{Time: later, Cluster: "new"}, false},
	} {
		if completes([]volume.Point{c.theirs}, point) != c.want {
			t.Errorf("%s: want %v", name, c.want)
		}
	}
}

func TestNoRequestReachesAnotherNamespace(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "here", newFolder(t), nil)
	id := f.backUp(f.add("data", nil))[0].ID
	request := f.request(f.apply("data", nil))
	request.Class.Claim.Namespace = "thief"
	for _, from := range []volume.Claim{
		shop("data"), {Name: "data"}, {Namespace: "thief"}, {Namespace: "thief", Name: "../shop/data"},
		{Namespace: "thief", Name: "data"},
	} {
		_, err := f.Create(t.Context(), request, nodeapi.Create{From: from, Backup: id}, func(nodeapi.Progress) {})
		if err == nil || len(f.Engine.List()) > 1 {
			t.Errorf("%v gave %v", from, err)
		}
	}
	other := nodeapi.Replace{Volumes: []nodeapi.Replacement{{Volume: f.add("other", nil).ID, Backup: id}}}
	_, err := f.Replace(t.Context(), other, func(nodeapi.Progress) {})
	wantError(t, err, "shop/other has no backup")
}
