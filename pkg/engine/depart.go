package engine

import (
	"context"
	"io"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/tree/stream"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	fencePoll = 50 * time.Millisecond
	// While a move waits, it catches up again after this long, or after as long as its last pass took.
	catchUpEvery = 10 * time.Second
)

// MoveStage is how far the source of a move has come.
type MoveStage string

// The stages, in their order.
const (
	MoveCopying   MoveStage = "copying"
	MoveVerifying MoveStage = "verifying"
	MoveCaughtUp  MoveStage = "caught-up" // and waiting until the volume is fenced and has no writer
	MoveLastPass  MoveStage = "last-pass"
)

// MoveWatcher hears how a move goes. Its functions may be nil.
type MoveWatcher struct {
	Progress func(bytes int64) // of the first pass, from several goroutines
	Stage    func(MoveStage)
	// Holder hears what still uses the volume once the driver's mounts are gone, or "".
	Holder func(string)
	// PodsStopped reports whether every pod that had the volume before its fence has ended.
	PodsStopped func() bool
}

func beingMoved(v *volume.Volume) error {
	return volume.ErrRefused.Errorf("volume %s is being moved to or from another node: wait for that to end, "+
		"or see `kubectl localpath explain`", nameOf(v))
}

// Fence durably keeps new mounts off a volume.
func (e *Engine) Fence(id volume.ID) error { return e.turn(id, volume.Ready, volume.Fenced) }

// Unfence puts a fenced volume back in service. The caller is sure that its copy will never be used.
func (e *Engine) Unfence(id volume.ID) error { return e.turn(id, volume.Fenced, volume.Ready) }

// turn changes memory last: a last pass must never rely on a fence that a restart would lift.
func (e *Engine) turn(id volume.ID, from, to volume.State) error {
	return e.change(id, func(s *store) error {
		v, err := s.get(id)
		switch {
		case err != nil:
			return err
		case v.Snapshot || v.State != from && v.State != to:
			return volume.ErrRefused.Errorf("%s %s is %s, not %s", noun(v), id, v.State, from)
		case v.State == to:
			return s.disk.SetState(v) // the driver that turned it may have been killed before its sync
		}
		if v = withState(v, to); from == volume.Arrived {
			if err := s.checkData(v); err != nil {
				return err
			}
		}
		if err := s.disk.SetState(v); err != nil {
			return err
		}
		s.set(v)
		klog.InfoS("Changed the state of a moving volume", "volume", id, "claim", v.Claim.String(), "from",
			from, "to", to)
		return nil
	})
}

// Depart erases a fenced volume that a person has given up. A move ends with Supersede.
func (e *Engine) Depart(id volume.ID) error { return e.dropMoving(id, volume.Fenced, volume.Fenced) }

func (e *Engine) dropMoving(id volume.ID, state, orState volume.State) error {
	return unlessGone(e.change(id, func(s *store) error {
		v, err := s.get(id)
		if err != nil {
			return err
		}
		if v.State != state && v.State != orState && (v.State == volume.Ready || v.State.Moving()) {
			return volume.ErrRefused.Errorf("%s %s is %s, so it is kept", noun(v), id, v.State)
		}
		return s.retire(v)
	}))
}

// SendMove streams a volume to a Receive while pods use it, and checks the copy by content. It then keeps up until the
// volume is fenced and has no writer, and sends the rest. It returns nil once the destination has all of it durably,
// and closes the connection.
func (e *Engine) SendMove(ctx context.Context, id volume.ID, conn io.ReadWriteCloser, watcher MoveWatcher) error {
	defer conn.Close()
	began := false
	o, err := e.pin(ctx, Source{ID: id})
	if err == nil {
		defer o.unpin()
		err = o.open(ctx, func(ctx context.Context, o opened) error {
			began = true
			d := &departure{opened: o, watcher: watcher}
			d.send = stream.NewSender(o.from, conn, mirror.Options{Progress: d.progress, Stamping: o.stamping()})
			defer d.send.Close()
			return d.run(ctx)
		})
	}
	if err != nil && !began {
		stream.Refuse(ctx, conn, err)
	}
	return err
}

type departure struct {
	opened
	send     *stream.Sender
	watcher  MoveWatcher
	stage    MoveStage
	searched time.Time // for mounts in other namespaces
}

func (d *departure) progress(bytes int64) {
	if d.stage == MoveCopying && d.watcher.Progress != nil {
		d.watcher.Progress(bytes)
	}
}

func (d *departure) enter(stage MoveStage) {
	if d.stage != stage && d.watcher.Stage != nil {
		d.watcher.Stage(stage)
	}
	d.stage = stage
}

func (d *departure) run(ctx context.Context) error {
	fenced, err := d.catchUp(ctx)
	if err != nil {
		return err
	}
	d.enter(MoveLastPass)
	if err := d.backend.Flush(d.data); err != nil {
		return err
	}
	return lastPass(ctx, d.send, mirror.Held, func() error {
		// Each change of state replaces the record in memory.
		if now, err := d.s.get(d.v.ID); err != nil || now != fenced {
			return volume.ErrRefused.Errorf("volume %s was put back in service", d.v.ID)
		}
		return d.checkSize()
	})
}

// catchUp gives the volume once it is fenced and has no writer. A resumed move may find it so at once, with its pod
// waiting.
func (d *departure) catchUp(ctx context.Context) (*volume.Volume, error) {
	type step struct {
		stage MoveStage
		mode  mirror.Mode
	}
	steps := []step{{MoveCopying, mirror.Live}, {MoveVerifying, mirror.Thorough}, {MoveVerifying, mirror.Live}}
	for due := time.Now(); ; {
		now, err := d.s.get(d.v.ID)
		if err != nil {
			return nil, err
		}
		if err := d.checkSize(); err != nil { // early, so that the copy starts again while the pod still runs
			d.send.Fail(ctx, err)
			return nil, err
		}
		if now.State == volume.Fenced {
			if stopped, err := d.stopped(ctx); err != nil || stopped {
				return now, err
			}
		}
		if len(steps) == 0 {
			if d.enter(MoveCaughtUp); time.Now().Before(due) {
				if err := d.send.Wait(ctx, fencePoll); err != nil {
					return nil, err
				}
				continue
			}
			steps = []step{{MoveCaughtUp, mirror.Live}}
		}
		d.enter(steps[0].stage)
		start := time.Now()
		if err := d.backend.Flush(d.data); err != nil {
			return nil, err
		}
		if _, err := d.send.Pass(ctx, steps[0].mode); err != nil {
			return nil, err
		}
		steps, due = steps[1:], time.Now().Add(max(catchUpEvery, time.Since(start)))
	}
}
