package plugin

import (
	"fmt"
	"testing"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/history"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (f *fixture) restoreData(at, to string, r history.Request) error {
	r.Claim = shop("data")
	return f.restore(f.t.Context(),
		restoreFlags{at: at, to: to, Request: &r, claimFlags: &claimFlags{}})
}

func (f *fixture) expectReplaced(want ...nodeapi.Replacement) {
	f.t.Helper()
	if got := f.tasks[len(f.tasks)-1].Replace.Volumes; fmt.Sprint(got) != fmt.Sprint(want) {
		f.t.Errorf("it replaced %+v, want %+v", got, want)
	}
}

func TestARestoreTakesTheNewestCompleteGroupAndThePodsOfThatMoment(t *testing.T) {
	f := newFixture(t)
	f.addPod("unscheduled", "", false)
	f.prepare = func() {
		if got := f.pods(); got != "db-0 unscheduled" {
			t.Errorf("before the data is ready the pods are %s", got)
		}
		f.addPod("late", "b", true)
	}
	f.expect(f.restoreData("latest", "", history.Request{}), "passed over", "T02:00:00Z", "shop/data", "shop/wal",
		"restart pod shop/db-0", "7 days", "shop/late was deleted", "revert -n shop data --undo", success)
	f.expectReplaced(nodeapi.Replacement{Volume: "id-data", Backup: point("data", 2).ID},
		nodeapi.Replacement{Volume: "id-wal", Backup: point("wal", 2).ID})
	if got := f.pods(); got != "unscheduled" {
		t.Errorf("the pods are %s", got)
	}
}

func TestAGroupIsSplitOnlyOnRequest(t *testing.T) {
	f := newFixture(t)
	f.expect(f.restoreData("2026-03-01", "", history.Request{}), "error: ", "no backup of the instant", "--only")
	f.deleteClaim("wal")
	f.expect(f.restoreData("latest", "", history.Request{}), "error: ", "no claim shop/wal", "--only")
	f.addClaim("wal", "a")
	f.expect(f.restoreData("latest", "", history.Request{}), "error: ", "is on node a", "--only")
	f.expect(f.restoreData("latest", "", history.Request{Only: true}), success)
	f.expectReplaced(nodeapi.Replacement{Volume: "id-data", Backup: point("data", 3).ID})
}

func TestNoPodIsDeletedForARestoreThatDoesNotHappen(t *testing.T) {
	f := newFixture(t)
	f.dryRun = true
	f.expect(f.restoreData("latest", "", history.Request{}), "Dry run", success)
	f.dryRun, f.problem = false, "a snapshot is unreadable"
	f.expect(f.restoreData("latest", "", history.Request{}), "error: ", "unreadable")
	f.problem, f.refusal = "", "no room"
	f.expect(f.restoreData("latest", "", history.Request{}), "error: node b: no room")
	f.refusal, f.prepare = "", func() { f.addPod("debug", "b", false) }
	f.expect(f.restoreData("latest", "", history.Request{}), "7 days", "error: pod shop/debug", "--force")
	f.prepare = func() {}
	f.expect(f.restoreData("latest", "", history.Request{}), "error: pod shop/debug", "--force")
	if got := f.pods(); got != "db-0 debug" || len(f.tasks) != 2 {
		t.Errorf("after %d tasks the pods are %s", len(f.tasks), got)
	}
	f.expect(f.restoreData("latest", "", history.Request{Force: true}), "Nothing makes it again", success)
}

func TestARestoreMakesAClaimThatIsNotThere(t *testing.T) {
	f := newFixture(t)
	f.add(&storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "plain"}, Provisioner: volume.DriverName})
	f.client.PrependReactor("create", "*", func(clienttesting.Action) (bool, runtime.Object, error) {
		return true, nil, nil // each is a dry run
	})
	f.refusal = "no room"
	f.expect(f.restoreData("1", "old", history.Request{}), "claim shop/old on node a, with size 1Gi", "with wal",
		"no room\nNothing was restored")
	if c := f.tasks[0].Create; c.From != shop("data") || c.Claim != shop("old") || c.Backup != point("data", 1).ID ||
		!c.Provisional {
		t.Errorf("the task was %+v", c)
	}
	f.expect(f.restoreData("latest", "wal", history.Request{}), "error: claim shop/wal exists")
	f.deleteClaim("data")
	f.dryRun, f.output = true, "json"
	f.expect(f.restoreData("latest", "", history.Request{}), "make the claim shop/data", `"backup": {`, success)
	f.add(&corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "data"},
		Status:     corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimPending},
	})
	f.expect(f.restoreData("latest", "", history.Request{}), "error: ", "--to", "localpath.csi/restore=latest")
}

func TestARevertTakesAScheduledSnapshotOrAVolumeSnapshotOfItsClaim(t *testing.T) {
	f := newFixture(t)
	revert := func(claim, word string) error {
		return f.replace(t.Context(), "Reverting", func() (*history.Plan, error) {
			return f.history.PlanRevert(t.Context(), history.Request{Claim: shop(claim)}, word)
		})
	}
	f.expect(revert("data", "1646"), "from snapshot 16461746", success)
	f.expectReplaced(nodeapi.Replacement{Volume: "id-data", Snapshot: point("data", 1).ID},
		nodeapi.Replacement{Volume: "id-wal", Snapshot: point("wal", 1).ID})
	f.expect(revert("data", "before"), `error: namespace shop has no VolumeSnapshot "before"`)

	snapshot := &snapshotv1.VolumeSnapshot{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "before"}}
	snapshot.Spec.Source.PersistentVolumeClaimName = new("data")
	snapshot.Status = &snapshotv1.VolumeSnapshotStatus{ReadyToUse: new(true), BoundVolumeSnapshotContentName: new("c")}
	f.api.Put(snapshot, &snapshotv1.VolumeSnapshotContent{
		ObjectMeta: metav1.ObjectMeta{Name: "c"},
		Status:     &snapshotv1.VolumeSnapshotContentStatus{SnapshotHandle: new("id-snapshot")},
	})
	f.expect(revert("data", "before"), "error: ", "is not on node b")
	f.held.Snapshots = []nodeapi.Volume{{ID: "id-snapshot", Claim: shop("data"), Since: time.Now()}}
	f.expect(revert("wal", "before"), "error: ", "is not of claim shop/wal")
	f.expect(revert("data", "before"), "from VolumeSnapshot before", success)
	f.expectReplaced(nodeapi.Replacement{Volume: "id-data", VolumeSnapshot: "id-snapshot"})
}

func TestAnUndoBringsBackAllThatTheLastStepReplaced(t *testing.T) {
	f := newFixture(t)
	undo := func(only bool) error {
		return f.replace(t.Context(), "Reverting", func() (*history.Plan, error) {
			return f.history.PlanUndo(t.Context(), history.Request{Claim: shop("data"), Only: only})
		})
	}
	f.expect(undo(false), "error: the trash of node b has nothing")
	for _, hour := range []int{5, 4} {
		for _, name := range []string{"wal", "data"} {
			f.trash = append(f.trash, nodeapi.Trashed{
				Volume: nodeapi.Volume{
					ID: volume.ID(fmt.Sprint(name, hour)), Claim: shop(name), Since: point(name, hour).Time,
				},
				Replaced: &volume.Replaced{Volume: volume.ID("id-" + name), Token: fmt.Sprint(hour)},
			})
		}
	}
	f.expect(undo(false), "T05:00:00Z", "from the trash", success)
	f.expectReplaced(nodeapi.Replacement{Volume: "id-data", Trashed: "data5"},
		nodeapi.Replacement{Volume: "id-wal", Trashed: "wal5"})
	f.deleteClaim("wal")
	f.expect(undo(false), "error: ", "shop/wal", "--only")
	f.expect(undo(true), success)
}
