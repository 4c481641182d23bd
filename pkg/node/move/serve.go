package move

import (
	"context"
	"io"
	"sync"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// offer lets the destination of a move fetch one volume.
type offer struct {
	key, to string
	move    *activeMove

	mu        sync.Mutex
	withdrawn bool
	stop      func() // ends its last stream, and waits for that
}

func (a *Agent) offer(id volume.ID, key string, m *v1alpha1.VolumeMove) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.offers[id] == nil {
		a.offers[id] = &offer{key: key, to: m.Spec.To, move: a.activeMove(m), stop: func() {}}
	}
}

// withdraw returns once no stream of a volume runs, and none can start.
func (a *Agent) withdraw(id volume.ID) {
	a.mu.Lock()
	o := a.offers[id]
	delete(a.offers, id)
	a.mu.Unlock()
	if o != nil {
		o.mu.Lock()
		defer o.mu.Unlock()
		o.withdrawn = true
		o.stop()
	}
}

func (a *Agent) offered(peer string, r nodeapi.MoveRequest) (*offer, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if o := a.offers[r.Source]; o != nil && o.key == r.Key && o.to == peer {
		return o, nil
	}
	return nil, a.notOffered(peer)
}

// notOffered is ErrBusy because the destination may have read the move first.
func (a *Agent) notOffered(peer string) error {
	return volume.ErrBusy.Errorf("node %s is not moving this volume to node %s now", a.Node, peer)
}

// Describe tells a move's destination of its source.
func (a *Agent) Describe(peer string, r nodeapi.MoveRequest) (nodeapi.MoveSource, error) {
	if _, err := a.offered(peer, r); err != nil {
		return nodeapi.MoveSource{}, err
	}
	v, err := a.Engine.Describe(engine.Source{ID: r.Source})
	return nodeapi.MoveSource{Volume: v.Volume, UsedBytes: v.UsedBytes}, err
}

// Send gives the function that streams a source to its move's destination.
func (a *Agent) Send(peer string, r nodeapi.MoveRequest) (func(context.Context, io.ReadWriteCloser) error, error) {
	o, err := a.offered(peer, r)
	return func(ctx context.Context, conn io.ReadWriteCloser) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		ended := make(chan struct{})
		defer close(ended)
		if !o.takeOver(func() { cancel(); <-ended }) {
			return a.notOffered(peer)
		}
		return a.stream(ctx, o, r.Source, conn)
	}, err
}

// takeOver ends the stream before this one, which may not know yet that its far end is dead.
func (o *offer) takeOver(stop func()) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.withdrawn {
		o.stop()
		o.stop = stop
	}
	return !o.withdrawn
}

// stream reports no failure: the destination hears of it, and retries.
func (a *Agent) stream(ctx context.Context, o *offer, id volume.ID, conn io.ReadWriteCloser) error {
	report := func(change func(*v1alpha1.MoveReport)) { a.reports.edit(o.key, change) }
	if v, err := a.Engine.Describe(engine.Source{ID: id}); err == nil {
		report(func(r *v1alpha1.MoveReport) { r.Bytes, r.Total = 0, v.UsedBytes })
	}
	err := a.Engine.SendMove(ctx, id, o.move.limit.wrap(ctx, conn), newWatcher(o.move, report))
	if err != nil {
		report(func(r *v1alpha1.MoveReport) { r.Stage = "" })
	}
	return err
}

func newWatcher(move *activeMove, report func(func(*v1alpha1.MoveReport))) engine.MoveWatcher {
	return engine.MoveWatcher{
		Progress:    func(bytes int64) { report(func(r *v1alpha1.MoveReport) { r.Bytes += bytes }) },
		Holder:      func(holder string) { report(func(r *v1alpha1.MoveReport) { r.Holder = printable(holder) }) },
		PodsStopped: move.podsStopped.Load,
		Stage: func(stage engine.MoveStage) {
			report(func(r *v1alpha1.MoveReport) {
				r.Stage = v1alpha1.MoveStage(stage)
				if r.Stage != v1alpha1.StageCopying {
					r.Bytes = max(r.Bytes, r.Total)
				}
			})
		},
	}
}
