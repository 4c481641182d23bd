package admin

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/backend/builtin"
	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/node/history"
	"github.com/localpath-csi/localpath-csi/pkg/node/route"
	"github.com/localpath-csi/localpath-csi/pkg/shared"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func serve(t *testing.T, checkIdle IdleCheck) (*engine.Engine, noderpc.Target) {
	e, stateDir := serveWith(t, checkIdle, nil)
	return e, Target(stateDir)
}

func serveWith(t *testing.T, checkIdle IdleCheck, past *history.Service) (_ *engine.Engine, stateDir string) {
	dir := testenv.TempDir(t)
	disks, err := config.Everywhere([]string{dir + "/disk"})
	testenv.Must(t, err)
	e, err := engine.Open(engine.Options{
		Node: "a", Backends: builtin.All(), Config: disks, StateDir: dir + "/state", StateDirIsDefault: true,
		MemoryDisks: []string{dir + "/disk"}, Command: func(args ...string) string { return strings.Join(args, " ") },
	})
	testenv.Must(t, err)
	t.Cleanup(e.Close)
	listener, err := Listen(dir + "/state")
	testenv.Must(t, err)
	shares, err := shared.Open(shared.Options{Node: e.Node(), Name: "a", StateDir: dir + "/state", Config: disks})
	testenv.Must(t, err)
	t.Cleanup(shares.Close)
	server := NewServer(&route.Volumes{Engine: e, Shares: shares}, checkIdle, past, nil)
	go server.Serve(listener) //nolint:errcheck // the callers notice
	t.Cleanup(server.Stop)
	return e, dir + "/state"
}

func TestACopyIsSettledByHandOnlyOnceNoMoveNeedsIt(t *testing.T) {
	for method, remains := range map[noderpc.Method[volume.ID, noderpc.None]]int{
		noderpc.Delete: 0, noderpc.KeepCopy: 1,
	} {
		var ended atomic.Bool
		e, node := serve(t, func(context.Context, volume.ID) error {
			if ended.Load() {
				return nil
			}
			return volume.ErrRefused.Errorf("it is in a move")
		})
		class, err := volume.ParseClass(nil)
		testenv.Must(t, err)
		v, err := e.Create(t.Context(), engine.Request{Name: "v", Class: class})
		testenv.Must(t, err)
		testenv.Must(t, e.Fence(v.ID))

		if _, err := method.Call(t.Context(), node, v.ID); !errors.Is(err, volume.ErrRefused) || len(e.Moving()) != 1 {
			t.Errorf("%s during the move gave %v, and left %d fenced", method, err, len(e.Moving()))
		}
		ended.Store(true)
		if _, err := method.Call(t.Context(), node, v.ID); err != nil || len(e.Moving()) > 0 ||
			len(e.List()) != remains {
			t.Errorf("%s after the move gave %v, and left %+v", method, err, e.List())
		}
	}
}

func TestACallWithNoDriverSaysWhatToCheck(t *testing.T) {
	_, err := noderpc.ListDisks.Call(t.Context(), Target(t.TempDir()), noderpc.None{})
	if !errors.Is(err, errNoDriver) || !strings.Contains(err.Error(), "--state-dir") {
		t.Errorf("got %v", err)
	}
}
