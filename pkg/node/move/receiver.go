package move

import (
	"context"
	"net"
	"slices"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// receiver looks after the copy that one move makes of one volume.
type receiver struct {
	*Agent
	key string

	release  func()             // nil unless it has a hold on a standby
	stopPull func()             // nil unless it is pulling
	done     v1alpha1.MovePhase // the last whose step it has taken
	retries  retries
	leftover leftover
}

func (r *receiver) report(change func(*v1alpha1.MoveReport)) { r.reports.edit(r.key, change) }

func (r *receiver) isCopy(v *volume.Volume) bool { return v.Move == r.key && v.State != volume.Fenced }

func (r *receiver) findCopy() (engine.Volume, bool) { return find(r.Engine.Moving(), r.isCopy) }

func (r *receiver) Stop() {
	if r.endPull(); r.release != nil {
		r.release()
		r.release = nil
	}
	r.reports.remove(r.key)
	r.done = ""
}

func (r *receiver) endPull() {
	if r.stopPull != nil {
		r.stopPull()
		r.stopPull = nil
	}
}

func (r *receiver) Step(ctx context.Context) time.Duration {
	m, v, err := r.findActive(ctx, func(m *v1alpha1.VolumeMove, v v1alpha1.MoveVolume) bool {
		return m.Key(v) == r.key
	})
	switch {
	case err != nil:
		return r.retries.failed(err, r.key, nil)
	case m == nil:
		r.Stop()
		return r.leftover.settle(ctx, r.Agent, r.isCopy)
	case m.Status.Phase.Undoable():
		r.startPull(ctx, m, v)
	case m.Status.Phase != v1alpha1.MoveCleaning && r.done != m.Status.Phase:
		r.endPull()
		if err := r.takePhase(m, v); err != nil {
			return r.retries.failed(err, r.key, r.report)
		}
		r.done = m.Status.Phase
		r.report(func(report *v1alpha1.MoveReport) { *report = v1alpha1.MoveReport{Done: m.Status.Phase} })
	}
	r.retries, r.leftover = retries{}, leftover{}
	return resyncInterval
}

func (r *receiver) takePhase(m *v1alpha1.VolumeMove, v v1alpha1.MoveVolume) error {
	switch found, exists := r.findCopy(); {
	case m.Status.Phase == v1alpha1.MoveCommitted:
		return r.Engine.Activate(v.Copy.ID)
	case exists && found.State == volume.Incoming,
		exists && found.Standby == nil && m.Spec.Failover != "": // no pod has had it, and it can be made again
		return r.Engine.DeleteIncoming(found.ID)
	case exists && found.Standby != nil:
		return r.demote(found.ID)
	}
	return nil // a whole copy waits for the move's end, and for proof that its source serves
}

func (r *receiver) startPull(ctx context.Context, m *v1alpha1.VolumeMove, moved v1alpha1.MoveVolume) {
	if r.stopPull != nil {
		return
	}
	pull := func(ctx context.Context) error { return r.pull(ctx, m.Status.From, moved) }
	if moved.Content != "" {
		pull = func(ctx context.Context) error { return r.takeContent(ctx, m, moved) }
	}
	if standbys := r.Failovers.Standbys; standbys != nil {
		if r.release = func() { standbys.Release(m.ID(), moved.PV) }; moved.Content != v1alpha1.ContentStandby {
			standbys.Yield(m, moved)
		}
	}
	ctx, cancel := context.WithCancel(ctx)
	ended := make(chan struct{})
	r.stopPull = func() { cancel(); <-ended }
	r.report(clearError)
	go func() {
		defer close(ended)
		for t := (retries{}); ; {
			err := pull(ctx)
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
func (r *receiver) pull(ctx context.Context, from string, moved v1alpha1.MoveVolume) error {
	v, exists := r.findCopy()
	if exists && v.State == volume.Arrived {
		// This takes nothing from the source, which may be dead. It syncs a record whose writer was killed.
		unused, _ := net.Pipe()
		return r.reportArrival(r.Engine.Receive(ctx, v.ID, unused))
	}
	asked := nodeapi.MoveRequest{Key: r.key, Source: moved.Source}
	like, err := r.Peers.Describe(ctx, from, asked)
	if err != nil {
		return err
	}
	if like.Volume == nil || like.Volume.ID != moved.Source {
		return volume.ErrInvalid.Errorf("node %s describes another volume than %s", from, moved.Source)
	}
	r.wakeLeftovers(moved.Source)
	if v, err = r.Engine.CreateIncoming(ctx,
		engine.IncomingRequest{
			Move: r.key, Source: like.Volume, UsedBytes: like.UsedBytes, Claim: moved.Claim,
		}); err != nil {
		return err
	}
	conn, err := r.Peers.Send(ctx, from, asked)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	r.report(clearError)
	return r.reportArrival(r.Engine.Receive(ctx, v.ID, conn))
}

// wakeLeftovers has another look taken at what earlier moves have left of a volume, since that holds its name.
func (r *receiver) wakeLeftovers(id volume.ID) {
	for _, v := range slices.Concat(r.Engine.Moving(), r.Engine.MovedIn()) {
		switch {
		case v.ID.Key() != id.Key():
		case v.State == volume.Fenced:
			r.senders.Wake(v.ID)
		case v.Move != r.key:
			r.receivers.Wake(v.Move)
		}
	}
}

func locationOf(v engine.Volume) v1alpha1.Location {
	return v1alpha1.Location{ID: v.ID, Path: v.HostPath(), Backend: v.Backend}
}

// reportArrival takes the result of a Receive.
func (r *receiver) reportArrival(err error) error {
	if err != nil {
		return err
	}
	v, exists := r.findCopy()
	if !exists || v.State != volume.Arrived {
		return volume.ErrOffline.Errorf("the disk of the copy has gone")
	}
	r.report(func(report *v1alpha1.MoveReport) { *report = v1alpha1.MoveReport{Arrived: locationOf(v)} })
	return nil
}
