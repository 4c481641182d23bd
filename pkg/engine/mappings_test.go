package engine

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// On tmpfs a write through a mapping moves no time, just as one to a dirty page does not elsewhere.
func TestAWriterThatMovesNoTimeStopsACopy(t *testing.T) {
	testenv.NeedRoot(t)
	memory := testenv.TempDir(t)
	testenv.Must(t, unix.Mount("tmpfs", memory, "tmpfs", 0, ""))
	n := newNode(t, memory+"/disk")
	n.options.MemoryDisks = n.disks
	n.restart()
	v := n.create("v")
	stop := count(t, v.HostPath())
	defer stop()
	_, err := n.CreateSnapshot(t.Context(), "torn", v.ID, volume.SnapshotClass{})
	wantError(t, err, volume.ErrRefused, "not one of its pods")
	stop()
	wantOneInstant(t, n.snapshotOf(v, "quiet").HostPath())
}
