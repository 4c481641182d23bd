package movesim

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/backend/builtin"
	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	agent "github.com/localpath-csi/localpath-csi/pkg/node/move"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// The simulator proves something only while its engine answers as the real one does. So both pass checkEngines.

func TestTheRealEngineKeepsTheAgentsContract(t *testing.T) {
	open := func(node string) *engine.Engine {
		dir := testenv.TempDir(t)
		disks, err := config.Everywhere([]string{dir + "/disk"})
		testenv.Must(t, err)
		e, err := engine.Open(engine.Options{
			Node: node, Backends: builtin.All(), Config: disks, StateDir: dir + "/state", StateDirIsDefault: true,
			MemoryDisks: []string{dir + "/disk"}, Command: func(args ...string) string {
				return strings.Join(args, " ")
			},
		})
		testenv.Must(t, err)
		t.Cleanup(e.Close)
		return e
	}
	a := open("a")
	class, err := volume.ParseClass(nil)
	testenv.Must(t, err)
	v, err := a.Create(t.Context(), engine.Request{Name: "moved", Class: class})
	testenv.Must(t, err)
	checkEngines(t, a, open("b"), v.ID)
}

func TestTheSimulatedEngineKeepsTheAgentsContract(t *testing.T) {
	simulate(t, 1, func(w *world) {
		var id volume.ID
		w.do(func() {
			w.stop("a", true)
			w.stop("b", true)
			id = w.store("a", "moved").ID
		})
		on := func(node string) disk { return disk{&process{w: w, name: node, ctx: w.ctx}} }
		checkEngines(w.t, on("a"), on("b"), id)
	})
}

// checkEngines moves a volume from a to b. It repeats each call, and at each state tries those that must be refused.
func checkEngines(t *testing.T, a, b agent.Engine, source volume.ID) {
	is := func(what string, got, want error) {
		t.Helper()
		if !errors.Is(got, want) {
			t.Fatalf("%s: got %v, want %v", what, got, want)
		}
	}
	twice := func(what string, call func(volume.ID) error, id volume.ID) {
		t.Helper()
		is(what, call(id), nil)
		is(what+" again", call(id), nil)
	}
	lists := func(e agent.Engine, want string) {
		t.Helper()
		var states []volume.State
		for _, v := range slices.Concat(e.Moving(), e.MovedIn()) {
			states = append(states, v.State)
		}
		if got := fmt.Sprint(states); got != want {
			t.Fatalf("its moving and moved volumes are %s, want %s", got, want)
		}
	}
	like, err := a.Describe(engine.Source{ID: source})
	is("describing the source", err, nil)
	expect := func(move string) (volume.ID, error) {
		v, err := b.CreateIncoming(t.Context(), engine.IncomingRequest{Move: move, Source: like.Volume})
		if err != nil {
			return "", err
		}
		return v.ID, nil
	}

	is("fencing another node's volume", b.Fence(source), volume.ErrNotFound)
	is("trashing a source that is not fenced", a.TrashAsSpare(source), volume.ErrRefused)
	is("reverting a volume that no move has brought", a.TrashReverted(source), volume.ErrRefused)
	is("deleting a source as incoming", a.DeleteIncoming(source), volume.ErrRefused)
	twice("fencing", a.Fence, source)
	lists(a, "[fenced]")
	is("activating a fenced source", a.Activate(source), volume.ErrRefused)
	twice("unfencing", a.Unfence, source)
	lists(a, "[]")

	half, err := expect("first")
	is("expecting a copy", err, nil)
	lists(b, "[incoming]")
	_, err = b.Describe(engine.Source{ID: half})
	is("describing half a copy", err, volume.ErrNotFound)
	is("activating half a copy", b.Activate(half), volume.ErrRefused)
	is("trashing half a copy", b.TrashAsSpare(half), volume.ErrRefused)
	_, err = expect("second")
	is("expecting another move's copy meanwhile", err, volume.ErrBusy)
	twice("deleting half a copy", b.DeleteIncoming, half)

	copied, err := expect("second")
	if again, _ := expect("second"); err != nil || again != copied || copied.Key() != source.Key() {
		t.Fatalf("the copy is %s (%v), and then %s", copied, err, again)
	}
	near, far := net.Pipe()
	caughtUp, sent, received := make(chan struct{}), make(chan error, 1), make(chan error, 1)
	reached := sync.OnceFunc(func() { close(caughtUp) })
	go func() {
		sent <- a.SendMove(t.Context(), source, near, engine.MoveWatcher{Stage: func(stage engine.MoveStage) {
			if v1alpha1.MoveStage(stage) == v1alpha1.StageCaughtUp {
				reached()
			}
		}})
	}()
	go func() { received <- b.Receive(t.Context(), copied, far) }()
	<-caughtUp
	lists(b, "[incoming]")
	is("fencing under a stream", a.Fence(source), nil)
	is("the stream", errors.Join(<-sent, <-received), nil)
	lists(b, "[arrived]")
	_, err = b.Describe(engine.Source{ID: copied})
	is("describing a copy that is not in service", err, volume.ErrRefused)
	unused, _ := net.Pipe()
	is("receiving a whole copy again", b.Receive(t.Context(), copied, unused), nil)

	twice("activating", b.Activate, copied)
	lists(b, "[ready]")
	is("deleting a copy in service", b.DeleteIncoming(copied), volume.ErrRefused)
	_, err = expect("third")
	is("expecting a copy under a name in service", err, volume.ErrExists)
	twice("trashing the source", a.TrashAsSpare, source)
	is("unfencing a trashed source", a.Unfence(source), volume.ErrNotFound)
	lists(a, "[]")
}
