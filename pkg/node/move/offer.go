package move

import (
	"context"
	"encoding/json"
	"io"
	"sync"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// The requests that a destination sends to a source.
const (
	describeKind = "move/describe"
	sendKind     = "move/send"
)

type request struct {
	Key    string    `json:"key"`
	Source volume.ID `json:"source"`
}

type description struct {
	Volume    *volume.Volume `json:"volume"`
	UsedBytes int64          `json:"usedBytes"`
}

// offer lets the destination of a move fetch one volume.
type offer struct {
	key, to string
	order   *order

	mu        sync.Mutex
	withdrawn bool
	stop      func() // ends its last stream, and waits for that
}

var stages = map[engine.MoveStage]movestore.Stage{
	engine.MoveCopying: movestore.FirstPass, engine.MoveVerifying: movestore.Verifying,
	engine.MoveCaughtUp: movestore.CaughtUp, engine.MoveLastPass: movestore.LastPass,
}

func (a *Agent) offer(id volume.ID, key string, j *movestore.Journal) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.offers[id] == nil {
		a.offers[id] = &offer{key: key, to: j.To, order: a.orderOf(j), stop: func() {}}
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

func (a *Agent) offered(peer string, text json.RawMessage) (*offer, volume.ID, error) {
	var r request
	if err := json.Unmarshal(text, &r); err != nil {
		return nil, "", volume.ErrInvalid.Errorf("malformed request: %w", err)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if o := a.offers[r.Source]; o != nil && o.key == r.Key && o.to == peer {
		return o, r.Source, nil
	}
	return nil, "", a.notOffered(peer)
}

// notOffered is ErrBusy because the destination may have read the journal first.
func (a *Agent) notOffered(peer string) error {
	return volume.ErrBusy.Errorf("node %s is not moving this volume to node %s now", a.Node, peer)
}

func (a *Agent) describe(
	_ context.Context, peer string, text json.RawMessage,
) (any, func(context.Context, io.ReadWriteCloser) error, error) {
	_, id, err := a.offered(peer, text)
	if err != nil {
		return nil, nil, err
	}
	v, err := a.Engine.Describe(engine.Source{ID: id})
	return description{v.Volume, v.UsedBytes}, nil, err
}

func (a *Agent) send(
	_ context.Context, peer string, text json.RawMessage,
) (any, func(context.Context, io.ReadWriteCloser) error, error) {
	o, id, err := a.offered(peer, text)
	if err != nil {
		return nil, nil, err
	}
	return nil, func(ctx context.Context, conn io.ReadWriteCloser) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		ended := make(chan struct{})
		defer close(ended)
		if !o.takeOver(func() { cancel(); <-ended }) {
			return a.notOffered(peer)
		}
		return a.stream(ctx, o, id, conn)
	}, nil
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
	report := func(change func(*movestore.Report)) { a.board.edit(o.key, change) }
	if v, err := a.Engine.Describe(engine.Source{ID: id}); err == nil {
		report(func(r *movestore.Report) { r.Bytes, r.Total = 0, v.UsedBytes })
	}
	err := a.Engine.SendMove(ctx, id, o.order.pace.limit(ctx, conn), engine.MoveWatcher{
		Progress:    func(bytes int64) { report(func(r *movestore.Report) { r.Bytes += bytes }) },
		Holder:      func(holder string) { report(func(r *movestore.Report) { r.Holder = printable(holder) }) },
		PodsStopped: o.order.podsStopped.Load,
		Stage: func(stage engine.MoveStage) {
			report(func(r *movestore.Report) {
				if r.Stage = stages[stage]; r.Stage != movestore.FirstPass {
					r.Bytes = max(r.Bytes, r.Total)
				}
			})
		},
	})
	if err != nil {
		report(func(r *movestore.Report) { r.Stage = "" })
	}
	return err
}
