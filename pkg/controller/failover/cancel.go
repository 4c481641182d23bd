package failover

import (
	"context"
	"errors"
	"slices"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
)

// silenceTimeout is how long a move's source may miss its heartbeat and still count as running.
const silenceTimeout = 3 * v1alpha1.MoveHeartbeatInterval

// cancelMoves turns back a move that keeps a failover from beginning, and a failover that is no longer needed.
func (r *rescuer) cancelMoves(ctx context.Context, now *cluster) {
	for _, m := range now.moves {
		if !m.Status.Phase.Undoable() || m.Spec.Cancel || len(m.Status.Volumes) == 0 ||
			!r.stranded(now, m) && !r.needless(now, m) {
			continue
		}
		klog.InfoS("Cancelling a move", "move", m.Name, "from", m.Status.From, "failover", m.Spec.Failover)
		if err := r.Moves.Cancel(ctx, m.Name); kube.IgnoreNotFound(err) != nil &&
			!errors.Is(err, movestore.ErrCommitted) {
			klog.ErrorS(err, "Will try again", "move", m.Name)
		}
	}
}

// arrived reports whether the destination has all of a move, which then needs its source no more.
func (c *cluster) arrived(m *v1alpha1.VolumeMove) bool {
	return !slices.ContainsFunc(m.Status.Volumes, func(v v1alpha1.MoveVolume) bool {
		return c.status(m.Spec.To).Moves[m.Key(v)].Arrived.ID == ""
	})
}

// stranded reports whether an ordinary move has lost its source.
func (r *rescuer) stranded(now *cluster, m *v1alpha1.VolumeMove) bool {
	if m.Spec.Failover != "" || now.arrived(m) {
		return false
	}
	from := m.Status.From
	silent := r.since(from, "beat at "+now.status(from).MoveHeartbeat.String()) >= silenceTimeout
	return slices.ContainsFunc(m.Status.Volumes, func(moved v1alpha1.MoveVolume) bool {
		v := now.byPV[moved.PV]
		if v == nil { // the move has taken the PV away, and only an undo shows its policy
			return silent && (now.gone(from) ||
				moved.Content == v1alpha1.ContentStandby && !schedule.Ready(now.nodes[from]))
		}
		if !v.covered() || v.id != moved.Source {
			return false
		}
		verdict := r.judge(now, v)
		return verdict.acts() && !verdict.switchOver && (silent || verdict.cause == v1alpha1.CauseDiskLost)
	})
}

// needless reports whether a failover's cause has ended. Package move sees to those that the Node alone shows.
func (r *rescuer) needless(now *cluster, m *v1alpha1.VolumeMove) bool {
	from, node := m.Status.From, now.nodes[m.Status.From]
	some := func(holds func(v1alpha1.MoveVolume) bool) bool { return slices.ContainsFunc(m.Status.Volumes, holds) }
	switch cause := m.Spec.Failover; {
	case node == nil:
		return false
	case cause == v1alpha1.CauseDrained:
		return !node.Spec.Unschedulable
	case cause == v1alpha1.CauseDeleted || cause == v1alpha1.CauseDiskLost:
		return !schedule.OutOfService(node) &&
			!some(func(v v1alpha1.MoveVolume) bool { return v.Source.Valid() && !now.hasDisk(from, v.Source.Disk()) })
	case cause == v1alpha1.CauseTainted && !now.arrived(m) && some(func(v v1alpha1.MoveVolume) bool {
		report := now.status(m.Spec.To).Standbys[v.PV]
		return v.Content == v1alpha1.ContentStandby && report.Whole && !report.Quiet
	}):
		return r.since(from, "heard in "+m.Name) >= hearingTimeout
	}
	return false
}
