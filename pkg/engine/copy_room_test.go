package engine

import (
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestASnapshotThatDoesNotFitLeavesNothing(t *testing.T) {
	n := startNode(t, testenv.NewFilesystem(t, "ext4", 128*mebibyte).Path+"/disk")
	v := n.create("v")
	for i := range 70 {
		testenv.Write(t, fmt.Sprint(v.HostPath(), "/", i), strings.Repeat("x", mebibyte))
	}
	_, err := n.trySnapshot("s", v)
	wantError(t, err, volume.ErrRefused, "no room")
	_, err = n.tryCopy("clone", v, 0)
	wantError(t, err, volume.ErrNoSpace, "no room")
	n.wantOnly("v")
	s, err := n.pool.Acquire(v.ID)
	testenv.Must(t, err)
	defer s.Release()
	if owed := s.Reservation(); owed != (catalog.Reservation{}) {
		t.Errorf("room is still set aside: %+v", owed)
	}
}

func TestAReflinkedSnapshotLeavesItsSourceItsBlocks(t *testing.T) {
	for _, fstype := range []string{"xfs", "btrfs"} {
		t.Run(fstype, func(t *testing.T) {
			t.Parallel()
			filesystem := testenv.NewFilesystem(t, fstype, 400*mebibyte)
			n := startNode(t, filesystem.Path+"/disk")
			v, err := n.tryBlock("v", 64*mebibyte)
			testenv.Must(t, err)
			before := strings.Repeat("a", 32*mebibyte)
			n.put(v, before)
			room := n.hardCapacity().Largest
			snapshot := n.snapshotOf(v, "s")
			if left := n.hardCapacity().Largest; snapshot.Shared != 32*mebibyte || left > room-31*mebibyte {
				t.Errorf("it shares %d bytes, and the room went from %d to %d", snapshot.Shared, room, left)
			}
			n.restart()
			testenv.Eventually(t, func() error {
				if now, err := n.GetSnapshot(snapshot.ID); err != nil || now.Shared != 0 {
					return fmt.Errorf("it still shares blocks: %w", err)
				}
				return nil
			})
			testenv.Run(t, "sync", "-f", filesystem.Path)
			testenv.Must(t, os.Mkdir(filesystem.Path+"/others", 0o755))
			if fstype == "xfs" { // a full btrfs refuses even the change of a file's time
				testenv.Fill(t, filesystem.Path+"/others")
			}
			n.withContent(v, func(file *os.File) {
				_, err := file.WriteString(strings.Repeat("b", 32*mebibyte))
				testenv.Must(t, err)
				testenv.Must(t, file.Sync())
			})
			testenv.Must(t, os.RemoveAll(filesystem.Path+"/others"))
			var restored Volume
			testenv.Eventually(t, func() (err error) { restored, err = n.tryCopy("restored", snapshot, 0); return err })
			n.wantContent(restored, before)
		})
	}
}

func TestReflinkedSnapshotsOfAHardVolumeStopWhereItsRoomEnds(t *testing.T) {
	n := startNode(t, testenv.NewFilesystem(t, "xfs", 400*mebibyte).Path+"/disk")
	v, err := n.tryBlock("v", 100*mebibyte)
	testenv.Must(t, err)
	n.put(v, strings.Repeat("a", 100*mebibyte))
	n.snapshotOf(v, "first")
	_, err = n.trySnapshot("second", v)
	wantError(t, err, volume.ErrRefused, "no room")
}

func TestASnapshotIsDeletedWhileItsRecordIsRewrittenInTheBackground(t *testing.T) {
	t.Parallel()
	n := newNode(t, testenv.NewFilesystem(t, "xfs", 400*mebibyte).Path+"/disk")
	var armed atomic.Bool
	rewriting := make(chan struct{})
	n.options.hook = func(op, _ string) error {
		if op == "replace" && armed.CompareAndSwap(true, false) {
			close(rewriting)
			time.Sleep(task.UpdateTimeout / 10)
		}
		return nil
	}
	n.restart()
	v, err := n.tryBlock("v", 8*mebibyte)
	testenv.Must(t, err)
	n.put(v, strings.Repeat("a", mebibyte))
	snapshot := n.snapshotOf(v, "s")
	armed.Store(true)
	<-rewriting
	testenv.Must(t, n.DeleteSnapshot(snapshot.ID))
}
