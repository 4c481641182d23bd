package shared

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestASnapshotIsRestoredOnAnotherNode(t *testing.T) {
	a, b := newCluster(t).pair()
	v := a.create("data", nil)
	onA, onB := a.publish(v), b.publish(v)
	_, err := a.CreateSnapshot(t.Context(), "both", v.ID, volume.SnapshotClass{})
	wantError(t, err, volume.ErrRefused, "node a and node b")
	testenv.Must(t, b.Unpublish(v.ID, onB))
	snapshot, err := a.CreateSnapshot(t.Context(), "one", v.ID, volume.SnapshotClass{})
	testenv.Must(t, err)
	testenv.Must(t, errors.Join(a.Unpublish(v.ID, onA), a.Delete(v.ID)))

	request := b.request("restored", nil)
	request.Source = engine.Source{ID: snapshot.ID, Snapshot: true}
	restored, err := b.tryCreate(request)
	testenv.Must(t, err)
	testenv.WantFile(t, b.file(restored), "data")
	testenv.Must(t, errors.Join(b.DeleteSnapshot(snapshot.ID), b.Delete(restored.ID)))
	a.waitEmpty()
}

func TestAVolumeThatKeepsChangingIsNotCopied(t *testing.T) {
	a, b := newCluster(t).pair()
	v := a.create("data", nil)
	target := b.publish(v)
	ctx, stop := context.WithCancel(t.Context())
	var writing sync.WaitGroup
	writing.Go(func() {
		for task.Sleep(ctx, 10*time.Millisecond) {
			_ = os.WriteFile(target+"/file", fmt.Append(nil, time.Now()), 0o600)
		}
	})
	request := a.request("clone", nil)
	request.Source = engine.Source{ID: v.ID}
	_, err := a.tryCreate(request)
	stop()
	writing.Wait()
	wantError(t, err, volume.ErrNoSpace, "would be torn: its pods on node b")
	testenv.Must(t, errors.Join(b.Unpublish(v.ID, target), a.Delete(v.ID)))
	a.waitEmpty()
}

func TestAPassThatMissesAWriteIsRepeated(t *testing.T) {
	a, _ := newCluster(t).pair()
	v, passes := a.create("data", nil), 0
	testenv.Must(t, a.withOrigin(engine.Source{ID: v.ID}, func(o origin, _ engine.Volume) error {
		_, err := o.findInstant(t.Context(), 0, func(context.Context, mirror.Mode) (bool, error) {
			if passes++; passes == 1 {
				testenv.Write(t, a.file(v), "DATA")
			}
			return true, nil
		})
		return err
	}))
	if passes != 2 {
		t.Errorf("it took %d passes, want 2", passes)
	}
}

func TestDataIsReplacedOnlyOnceNoNodeHasItMounted(t *testing.T) {
	a, b := newCluster(t).pair()
	v := a.create("data", nil)
	target := b.publish(v)
	backup := &engine.Backup{Write: func(_ context.Context, to tree.Place, _ func(int64, bool) error) error {
		return to.Dir.WriteFile("file", []byte("backup"))
	}}
	var stopping sync.WaitGroup
	old, err := a.Replace(t.Context(), []engine.Replacement{{ID: v.ID, Backup: backup}}, func() {
		b.waitLiving(b.cluster, "a", "b")
		_, err := b.tryPublish(engine.PublishRequest{ID: v.ID})
		wantError(t, err, volume.ErrBusy, "being replaced")
		stopping.Go(func() {
			time.Sleep(2 * usersPoll)
			if text, _ := os.ReadFile(a.file(v)); string(text) != "data" {
				t.Errorf("a mounted volume has got %q", text)
			}
			if err := b.Unpublish(v.ID, target); err != nil {
				t.Error(err)
			}
		})
	})
	stopping.Wait()
	testenv.Must(t, err)
	testenv.WantFile(t, a.file(v), "backup")

	_, err = b.Replace(t.Context(), []engine.Replacement{{ID: v.ID, Trashed: old[0].ID}}, func() {})
	testenv.Must(t, err)
	testenv.WantFile(t, a.publish(v)+"/file", "data")
}

func TestRetriesJoinOneCopyWhileTheServerHangs(t *testing.T) {
	a, _ := newCluster(t).pair()
	request := a.request("clone", nil)
	request.Source = engine.Source{ID: a.create("data", nil).ID}
	class, err := a.ClassOf(t.Context(), request)
	testenv.Must(t, err)
	a.hang.Lock()
	ctx, cancel := context.WithTimeout(t.Context(), 2*a.hungAfter())
	defer cancel()
	_, err = class.Create(ctx, request)
	a.hang.Unlock()
	wantError(t, err, volume.ErrBusy, "still copying")
	testenv.Eventually(t, func() error { _, err := class.Create(t.Context(), request); return err })
}
