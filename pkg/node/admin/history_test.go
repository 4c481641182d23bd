package admin

import (
	"context"
	"errors"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/node/history"
	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

type noWatches struct{}

func (noWatches) PendingClaim(volume.Claim) *corev1.PersistentVolumeClaim { return nil }
func (noWatches) Class(string) (*storagev1.StorageClass, bool)            { return nil, true }

// taskNode is a driver with one bound claim, whose file says "first".
type taskNode struct {
	engine.Volume
	t        *testing.T
	engine   *engine.Engine
	stateDir string
}

func newTaskNode(t *testing.T) taskNode {
	t.Setenv("GORACE", "atexit_sleep_ms=0") // else each worker takes a second to end
	folder := testenv.TempDir(t)
	testenv.Write(t, folder+"/"+storage.Marker, "")
	api := kubetest.NewServer(t, &corev1.Namespace{
		ObjectMeta: metav1.ObjectMeta{Name: metav1.NamespaceSystem, UID: "here"},
	}, &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Namespace: v1alpha1.Namespace, Name: v1alpha1.BackupSecret},
		Data:       map[string][]byte{"RESTIC_REPOSITORY": []byte(folder), "RESTIC_PASSWORD": []byte("hush")},
	})
	past := history.New(api.Client, "a", v1alpha1.Namespace, "/")
	e, stateDir := serveWith(t, nil, past)
	past.Engine, past.Watches = e, noWatches{}

	request, err := importRequest(nodeapi.Import{Name: "pv", Claim: volume.Claim{Namespace: "shop", Name: "data"}})
	testenv.Must(t, err)
	v, err := e.Create(t.Context(), request)
	testenv.Must(t, err)
	testenv.Write(t, v.HostPath()+"/file", "first")
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "data", UID: "1"}}
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: v.Name}}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: volume.DriverName, VolumeHandle: string(v.ID)}
	pv.Spec.ClaimRef, claim.Spec.VolumeName = &corev1.ObjectReference{UID: claim.UID}, pv.Name
	api.Put(claim, pv)
	return taskNode{v, t, e, stateDir}
}

func (n taskNode) do(task nodeapi.Task) nodeapi.TaskResult {
	n.t.Helper()
	lines := 0
	result, err := RunTask(n.t.Context(), n.stateDir, task, func(nodeapi.Progress) { lines++ })
	if err != nil || lines == 0 {
		n.t.Fatalf("got %v after %d lines of progress", err, lines)
	}
	return result
}

func (n taskNode) capture(keeping volume.Keeping) string {
	n.t.Helper()
	return n.do(nodeapi.Task{Capture: &nodeapi.Capture{Keeping: keeping, Volume: n.ID}}).Points[0].ID
}

func (n taskNode) replace(with nodeapi.Replacement, want string) (trashed volume.ID) {
	n.t.Helper()
	with.Volume = n.ID
	result := n.do(nodeapi.Task{Replace: &nodeapi.Replace{Volumes: []nodeapi.Replacement{with}}})
	testenv.WantFile(n.t, n.HostPath()+"/file", want)
	return result.Trashed[0].ID
}

func TestABackupIsMadeCheckedAndRestored(t *testing.T) {
	n := newTaskNode(t)
	id := n.capture(volume.Backups)
	found := n.do(nodeapi.Task{Verify: &nodeapi.Verify{Keeping: volume.Backups, Claim: n.Claim}})
	if len(found.Points) != 1 || len(found.Damaged)+len(found.Faults) > 0 {
		t.Errorf("it found %+v", found)
	}
	testenv.Write(t, n.HostPath()+"/file", "second")
	n.replace(nodeapi.Replacement{Backup: id}, "first")
	made := n.do(nodeapi.Task{Create: &nodeapi.Create{
		Import: nodeapi.Import{Name: "pv-2", Claim: volume.Claim{Namespace: "shop", Name: "copy"}},
		From:   n.Claim, Backup: id,
	}})
	testenv.WantFile(t, made.Volume.Path+"/file", "first")
}

func TestASnapshotIsRevertedToAndDeleted(t *testing.T) {
	n := newTaskNode(t)
	id := n.capture(volume.Snapshots)
	testenv.Write(t, n.HostPath()+"/file", "second")
	n.replace(nodeapi.Replacement{Trashed: n.replace(nodeapi.Replacement{Snapshot: id}, "first")}, "second")
	for _, want := range []int{1, 0, 0} {
		query := nodeapi.PointsQuery{Keeping: volume.Snapshots}
		if found, err := noderpc.ListPoints.Call(t.Context(), Target(n.stateDir), query); err != nil ||
			len(found) != want {
			t.Fatalf("it lists %v, %v, want %d", found, err, want)
		}
		n.do(nodeapi.Task{DeleteSnapshots: n.ID})
	}
	testenv.WantFile(t, n.HostPath()+"/file", "second")
	n.capture(volume.Snapshots)
}

func TestAReplaceWaitsForItsUsersAndCanBeGivenUp(t *testing.T) {
	testenv.NeedRoot(t)
	n := newTaskNode(t)
	id := n.capture(volume.Snapshots)
	testenv.Write(t, n.HostPath()+"/file", "second")
	target := testenv.TempDir(t) + "/mount"
	testenv.Must(t, n.engine.Publish(engine.PublishRequest{ID: n.ID, Target: target}))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	task := nodeapi.Task{Replace: &nodeapi.Replace{Volumes: []nodeapi.Replacement{{Volume: n.ID, Snapshot: id}}}}
	_, err := RunTask(ctx, n.stateDir, task, func(p nodeapi.Progress) {
		if p.Stage == nodeapi.Waiting {
			cancel()
		}
	})
	if err == nil {
		t.Fatal("it did not wait")
	}
	testenv.WantFile(t, target+"/file", "second")

	var stages []string
	testenv.Eventually(t, func() error { // once the first has let go
		_, err := RunTask(t.Context(), n.stateDir, task, func(p nodeapi.Progress) {
			if stages = append(stages, p.Stage); p.Stage == nodeapi.Waiting {
				_ = n.engine.Unpublish(n.ID, target) // the next line tries again
			}
		})
		return err
	})
	if testenv.WantFile(t, n.HostPath()+"/file", "first"); stages[len(stages)-1] != nodeapi.Waiting {
		t.Errorf("the stages were %v", stages)
	}
}

func TestABadTaskIsRefused(t *testing.T) {
	n := newTaskNode(t)
	for _, task := range []nodeapi.Task{
		{}, {Replace: &nodeapi.Replace{}}, {Capture: &nodeapi.Capture{Keeping: "copy", Volume: n.ID}},
		{Verify: &nodeapi.Verify{Keeping: volume.Backups}},
	} {
		_, err := RunTask(t.Context(), n.stateDir, task, func(nodeapi.Progress) {})
		if !errors.Is(err, volume.ErrInvalid) {
			t.Errorf("%+v gave %v", task, err)
		}
	}
}
