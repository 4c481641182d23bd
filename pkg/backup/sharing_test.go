package backup_test

import (
	"encoding/json"
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/backup"
	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

func TestStockResticInBetween(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.write("stays", noise(1, 200_000), 0)
	r.write("goes", noise(2, 200_000), 0)
	first := r.capture()
	r.must(os.Remove(r.source + "/goes"))
	second := r.capture()
	testenv.Write(t, r.disk+"/foreign/file", "someone else's")
	r.restic("backup", "--host", r.member.Like.Line, "--tag", "foreign", r.disk+"/foreign")
	r.restic("forget", "--prune", "--max-unused", "0", first.ID)
	r.restic("tag", "--add", "audited", second.ID)
	tagged := r.points()
	if second.ID, r.models[tagged[0].ID] = tagged[0].ID, r.models[second.ID]; len(tagged) != 1 ||
		tagged[0].Bytes != second.Bytes || tagged[0].Line != second.Line || !tagged[0].Time.Equal(second.Time) {
		t.Fatalf("got %v, want %v", tagged, second)
	}
	r.wantRestores(second.ID)

	r.write("goes", noise(2, 200_000), 0)
	r.keep("1y")
	r.makePruneDue()
	third := r.capture()
	wantIDs(t, r.points(), third)
	r.wantRestores(third.ID)
	if r.check(); r.restic("dump", "--no-lock", "--tag=foreign", "latest", r.disk+"/foreign/file") != "someone else's" {
		t.Error("the foreign snapshot has changed")
	}
}

func TestRetentionKeepsToItsLine(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.write("data", noise(1, 9000), 0)
	old := r.capture()
	r.must(os.Remove(r.source + "/data"))
	r.member.Like.Volume, r.member.Like.Line = "pv-2", "pv-2"
	r.keep("1y")
	r.capture()
	r.makePruneDue()
	last := r.capture()
	wantIDs(t, r.points(), old, last)
	r.wantRestores(old.ID)
}

// asSecondCluster has another volume for the same claim.
func (r *rig) asSecondCluster() *rig {
	second := newBareRig(r.t, r.disk, r.client.Remote, r.member.Claim.Name)
	second.client.Cluster, second.member.Volume, second.models = "second", "volume-2", r.models
	return second
}

func TestOthersOnlyRead(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.write("data", noise(1, 9000), 0)
	point := r.capture()
	r.write("more", noise(2, 9000), 0)
	_, added := r.newFiles()
	r.must(flipByte(added["data"])) // which only its owner may note
	before := treetest.Inventory(t, r.client.Remote.Repository)

	readOnly := r.asSecondCluster()
	readOnly.client.Cluster, readOnly.client.Remote.ReadOnly = r.client.Cluster, true
	for _, other := range []*rig{r.asSecondCluster(), readOnly} {
		other.wantRestores(point.ID)
		if found := other.verify(); len(found.Damaged) != 1 {
			t.Errorf("Verify has found %v", found)
		}
		r.must(other.client.Renew(t.Context(), other.member.Repository))
		_, err := other.try(other == readOnly)
		wantKind(t, err, backup.ErrNotOwner)
	}

	wrong := r.asSecondCluster()
	wrong.client.Remote.Password = "another"
	_, err := wrong.try(true)
	wantError(t, err, "RESTIC_PASSWORD")
	_, err = wrong.restore(point.ID)
	wantError(t, err, "RESTIC_PASSWORD")
	listings, err := wrong.client.List(t.Context(), wrong.member.Repository)
	if r.must(err); len(listings) != 1 || !strings.Contains(listings[0].Problem, "password") {
		t.Errorf("with a wrong password the list is %v", listings)
	}
	wantSame(t, before, treetest.Inventory(t, r.client.Remote.Repository))
}

func TestTakeOver(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.capture()
	second := r.asSecondCluster()
	ago := func(hours int) time.Time { return time.Now().Add(-time.Duration(hours) * time.Hour) }
	for name, c := range map[string]struct {
		renewed, made time.Time
		volume        volume.ID
		asked, want   bool
	}{
		"lost before the volume was made": {renewed: ago(3), made: ago(1), want: true},
		"silent for too short a time":     {renewed: ago(1), made: ago(0)},
		"seen beside a rehearsal":         {renewed: ago(30), made: ago(40)},
		"its very volume was adopted":     {renewed: ago(3), made: ago(40), volume: second.member.Volume, want: true},
		"asked for":                       {renewed: ago(0), made: ago(1), asked: true, want: true},
	} {
		owner, err := json.Marshal(map[string]any{"cluster": "first", "volume": c.volume, "renewed": c.renewed})
		r.must(errors.Join(err, os.WriteFile(r.folder()+"/owner", owner, 0o600)))
		second.member.Made = c.made
		if _, err := second.try(c.asked); c.want != (err == nil) || err != nil && !errors.Is(err, backup.ErrNotOwner) {
			t.Errorf("%s: got %v", name, err)
		}
	}

	_, err := r.try(true)
	r.must(err)
	c := r.start()
	r.pass(c, idle, true)
	_, err = second.try(true)
	r.must(err)
	_, _, err = c.Commit(t.Context())
	wantKind(t, err, backup.ErrNotOwner)
}

func TestLostConfigIsNoEmptyRepository(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.capture()
	r.must(os.Remove(r.folder() + "/config"))
	before := treetest.Inventory(t, r.folder())
	_, err := r.try(true)
	wantError(t, err, "Put that file back")
	wantSame(t, before, treetest.Inventory(t, r.folder()))
}

func TestTheSnapshotsOfAHardVolumeHaveALimit(t *testing.T) {
	t.Parallel()
	r := newBareRig(t, newDisk(t, "ext4"), storage.Config{}, "db")
	r.member.Like.Hard, r.member.Like.Size, r.member.Like.Class = true, 2<<20, "sized"
	var made []volume.Point
	var told error
	for round := range 6 {
		r.member.Like.Manual = round == 0
		r.write("data", noise(round, 1900<<10), 0)
		point, err := r.try(false)
		made, told = append(made, point), err
	}
	wantError(t, told, "their limit of 8Mi")
	wantIDs(t, r.points(), made[0], made[3], made[4], made[5])
	r.wantAllRestore()
	if class := r.points()[0].Class; class != "sized" {
		t.Errorf("the class is %q", class)
	}
}
