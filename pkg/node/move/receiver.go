package move

import (
	"context"
	"net"
	"slices"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/workers"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// receiver looks after the copy that one move makes of one volume.
type receiver struct {
	*Agent
	key string

	stopPull func()          // nil unless it is pulling
	done     movestore.Phase // the last whose step it has taken
	tries    tries
	stray    stray
}

func (a *Agent) hireReceiver(key string) func() workers.Worker {
	return func() workers.Worker { return &receiver{Agent: a, key: key} }
}

func (r *receiver) report(change func(*movestore.Report)) { r.board.edit(r.key, change) }

func (r *receiver) isCopy(v *volume.Volume) bool { return v.Move == r.key && v.State != volume.Fenced }

func (r *receiver) Stop() {
	r.endPull()
	r.board.erase(r.key)
	r.done = ""
}

func (r *receiver) endPull() {
	if r.stopPull != nil {
		r.stopPull()
		r.stopPull = nil
	}
}

func (r *receiver) Step(ctx context.Context) time.Duration {
	j, e, err := r.live(ctx, func(j *movestore.Journal, e movestore.Entry) bool {
		return movestore.Key(j.Name, e.PV) == r.key
	})
	switch {
	case err != nil:
		return r.tries.failed(err, r.key, func(func(*movestore.Report)) {})
	case j == nil:
		r.Stop()
		return r.stray.settle(ctx, r.Agent, r.isCopy)
	case j.Phase.Undoable():
		r.startPull(ctx, j.From, e)
	case j.Phase != movestore.Cleaning && r.done != j.Phase:
		r.endPull()
		if j.Phase == movestore.Committed {
			err = r.Engine.Activate(e.Copy.ID)
		} else if v, exists := r.moving(r.isCopy); exists && v.State == volume.Incoming {
			err = r.Engine.Discard(v.ID) // a whole copy waits for the move's end, and for proof that its source serves
		}
		if err != nil {
			return r.tries.failed(err, r.key, r.report)
		}
		r.done = j.Phase
		r.report(func(report *movestore.Report) { *report = movestore.Report{Done: j.Phase} })
	}
	r.tries, r.stray = tries{}, stray{}
	return recheck
}

func (r *receiver) startPull(ctx context.Context, from string, e movestore.Entry) {
	if r.stopPull != nil {
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	ended := make(chan struct{})
	r.stopPull = func() { cancel(); <-ended }
	r.report(untroubled)
	go func() {
		defer close(ended)
		for t := (tries{}); ; {
			err := r.pull(ctx, from, e)
			if err == nil || ctx.Err() != nil {
				return
			}
			select {
			case <-ctx.Done():
				return
			case <-time.After(t.failed(err, r.key, r.report)):
			}
		}
	}()
}

// pull gives nil once it has reported that the copy is whole.
func (r *receiver) pull(ctx context.Context, from string, e movestore.Entry) error {
	v, exists := r.moving(r.isCopy)
	if exists && v.State == volume.Arrived {
		// This takes nothing from the source, which may be dead. It syncs a record whose writer was killed.
		unused, _ := net.Pipe()
		return r.arrive(r.Engine.Receive(ctx, v.ID, unused))
	}
	asked := request{Key: r.key, Source: e.Source}
	var like description
	conn, err := r.Endpoint.Call(ctx, from, describeKind, asked, &like)
	if err != nil {
		return err
	}
	if _ = conn.Close(); like.Volume == nil || like.Volume.ID != e.Source {
		return volume.ErrInvalid.Errorf("node %s describes another volume than %s", from, e.Source)
	}
	r.hastenLeftovers(e.Source)
	if v, err = r.Engine.Expect(ctx,
		engine.Arrival{Move: r.key, Like: like.Volume, UsedBytes: like.UsedBytes, Claim: e.Claim}); err != nil {
		return err
	}
	if conn, err = r.Endpoint.Call(ctx, from, sendKind, asked, nil); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	r.report(untroubled)
	return r.arrive(r.Engine.Receive(ctx, v.ID, conn))
}

// hastenLeftovers has another look taken at what earlier moves have left of a volume, since that holds its name.
func (r *receiver) hastenLeftovers(id volume.ID) {
	for _, v := range slices.Concat(r.Engine.Moving(), r.Engine.MovedIn()) {
		switch {
		case v.ID.Key() != id.Key():
		case v.State == volume.Fenced:
			r.crew.Nudge(string(v.ID))
		case v.Move != r.key:
			r.crew.Nudge(v.Move)
		}
	}
}

func copyOf(v engine.Volume) movestore.Copy {
	return movestore.Copy{ID: v.ID, Path: v.HostPath(), Backend: v.Backend}
}

// arrive takes the result of a Receive.
func (r *receiver) arrive(err error) error {
	if err != nil {
		return err
	}
	v, exists := r.moving(r.isCopy)
	if !exists || v.State != volume.Arrived {
		return volume.ErrOffline.Errorf("the disk of the copy has gone")
	}
	r.report(func(report *movestore.Report) { *report = movestore.Report{Arrived: copyOf(v)} })
	return nil
}
