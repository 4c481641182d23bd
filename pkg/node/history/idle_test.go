package history

import (
	"errors"
	"net"
	"os"
	"sync"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestAMovedVolumeAwaitsOnlySnapshotsThatAreOnTheirWay(t *testing.T) {
	from, to := newFixture(t, "cluster", "", nil), newFixture(t, "cluster", "", nil)
	v := from.add("data", nil)
	moved, err := to.Engine.CreateIncoming(t.Context(), engine.IncomingRequest{Move: "move", Source: v.Volume})
	testenv.Must(t, errors.Join(err, from.Engine.Fence(v.ID)))
	near, far := net.Pipe()
	var sending sync.WaitGroup
	defer sending.Wait()
	sending.Go(func() { _ = from.Engine.SendMove(t.Context(), v.ID, near, engine.MoveWatcher{}) })
	testenv.Must(t, errors.Join(to.Engine.Receive(t.Context(), moved.ID, far), to.Engine.Activate(moved.ID)))

	repository := moved.Disk + "/.localpath/history/" + string(moved.ID) + "/snapshots"
	for _, step := range []struct {
		made   string
		awaits bool
	}{{"", false}, {"/config", true}, {"/snapshots", false}} {
		testenv.Must(t, os.MkdirAll(repository+step.made, 0o700))
		if to.awaitsEarlier(moved.ID) != step.awaits {
			t.Errorf("once %q is there, want %v", step.made, step.awaits)
		}
	}
}
