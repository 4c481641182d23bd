package plugin

import (
	"slices"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/history"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func TestACaptureNamesEachClaimsPoint(t *testing.T) {
	f := newFixture(t)
	f.result = nodeapi.TaskResult{
		Points: []volume.Point{point("data", 4), point("wal", 4)}, Paused: 41 * time.Millisecond,
		Warnings: []string{"prune\x1b[2J"},
	}
	f.expect(f.capture(t.Context(), volume.Backups, shop("data"), true), "reading", `warning: prune\x1b`,
		"shop/data has backup 46461746 of 2026-03-01T04:00:00Z", "shop/wal", "41ms", success)
	want := nodeapi.Capture{Keeping: volume.Backups, Volume: "id-data", TakeOver: true}
	if got := *f.tasks[0].Capture; got != want {
		t.Errorf("the task was %+v", got)
	}
}

func TestBackupsAreListedByTheirOwnNodeOrElseByAnother(t *testing.T) {
	f := newFixture(t)
	f.points["data"][0].Cluster = "there"
	f.expect(f.listPoints(t.Context(), volume.Backups, shop("data")), "T01:", "data,wal", "other-cluster", success)
	f.down = "b"
	f.expect(f.listPoints(t.Context(), volume.Backups, shop("data")), "T03:", success)
	f.deleteClaim("wal")
	f.expect(f.listPoints(t.Context(), volume.Backups, shop("")), "data", "\nwal", success)
	if !slices.Equal(f.asked, []string{"b", "a", "a"}) {
		t.Errorf("it asked %v", f.asked)
	}
	f.problem, f.output = "wrong password", "json"
	f.expect(f.listPoints(t.Context(), volume.Backups, shop("wal")), `"problems"`, "error: ", "wrong password")
}

func TestSnapshotsAreListedByTheNodesWithTheVolumes(t *testing.T) {
	f := newFixture(t)
	f.expect(f.listPoints(t.Context(), volume.Snapshots, shop("")), "data", "\nwal", success)
	f.down = "b"
	f.expect(f.listPoints(t.Context(), volume.Snapshots, shop("")), "node b is unreachable", success)
	f.expect(f.verify(t.Context(), volume.Snapshots, shop("")), "error: not all snapshots")
	if !slices.Equal(f.asked, []string{"b"}) {
		t.Errorf("it asked %v", f.asked)
	}
}

func TestVerifyFailsUnlessAllIsWhole(t *testing.T) {
	f := newFixture(t)
	f.result.Points = f.points["data"]
	f.expect(f.verify(t.Context(), volume.Backups, shop("")), "data: 3 of 3 backups are whole", "wal", success)
	f.expect(f.verify(t.Context(), volume.Backups, shop("other")), "error: claim shop/other has no backups")
	f.result.Damaged, f.result.Faults = []string{point("data", 2).ID}, []string{"pack 9f is missing"}
	f.expect(f.verify(t.Context(), volume.Backups, shop("data")), "1 of 3", "26461746 of 2026-03-01T02", "pack 9f",
		"error: ", "localpath backup CLAIM` uploads the lost data again")
	f.refusal = "no bucket"
	f.expect(f.verify(t.Context(), volume.Backups, shop("")), "data could not", "wal could not", "error: not all")
}

func TestVolumesShowTheLastGoodBackupOnlyIfOneHasBackups(t *testing.T) {
	f := newFixture(t)
	show := func(s *nodeapi.Scheduled) error {
		v := inventory.Volume{Claim: shop("data"), Health: inventory.Healthy, Backups: s}
		return f.printVolumes(inventory.List[inventory.Volume]{Items: []inventory.Volume{v}})
	}
	f.expect(show(nil), "USAGE   PATH", success)
	f.expect(show(&nodeapi.Scheduled{}), "BACKUP", "never ", success)
	f.expect(show(&nodeapi.Scheduled{Last: time.Now().Add(-9 * time.Hour), Late: true}), "9h,late", success)
	f.expect(show(&nodeapi.Scheduled{Problem: "no bucket"}), "never,failing", "are failing: no bucket", success)
}

func TestADamagedPointIsAWarningAndBlocksNoOther(t *testing.T) {
	f := newFixture(t)
	f.damage = []string{"snapshot 9f is damaged"}
	const warning = "warning: a backup of claim shop/data cannot be read"
	f.expect(f.listPoints(t.Context(), volume.Backups, shop("data")), "T03:", warning, "9f", success)
	f.expect(f.restoreLatest(), warning, "has the data of", success)
}

func (f *fixture) restoreLatest() error {
	return f.restore(f.t.Context(), restoreFlags{at: history.Latest, Request: &history.Request{Claim: shop("data")}})
}

func TestAReplaceMayEndWithoutWaitingForPods(t *testing.T) {
	f := newFixture(t)
	f.unused, f.output = true, "json"
	f.expect(f.restoreLatest(), `"pods": []`, `"done": true`, success)
	f.cut = true
	if f.expect(f.restoreLatest(), "The node may have gone on"); f.pods() != "db-0" {
		t.Errorf("the pods are %q", f.pods())
	}
}

func TestSnapshotsAreDeletedOnlyOnceThatIsConfirmed(t *testing.T) {
	f := newFixture(t)
	f.yes = false
	f.expect(f.deleteSnapshots(t.Context(), shop("data")), "it has 3", "--only", "error: nothing was changed")
	f.yes, f.dryRun = true, true
	if f.expect(f.deleteSnapshots(t.Context(), shop("data")), "Dry run", success); len(f.tasks) > 0 {
		t.Fatalf("the tasks were %+v", f.tasks)
	}
	f.dryRun, f.problem = false, "its key is damaged"
	f.expect(f.deleteSnapshots(t.Context(), shop("data")), "warning: ", "are erased", success)
	if len(f.tasks) != 1 || f.tasks[0].DeleteSnapshots != "id-data" {
		t.Errorf("the tasks were %+v", f.tasks)
	}
}
