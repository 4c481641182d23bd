package move

import (
	"context"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	drainPoll = 50 * time.Millisecond
	// The same drain may have evicted the controller. This is less than a kubelet waits for one call.
	awaitMoveFor = 100 * time.Second
	// A move that gets nowhere for so long lets the drain go on.
	drainStall = 2 * time.Minute
)

// progress is how far one volume of a move is.
type progress struct {
	phase   v1alpha1.MovePhase
	stage   v1alpha1.MoveStage
	pending int64
}

// drainHold outlasts the kubelet's calls, each of which ends after two minutes.
type drainHold struct {
	last  progress
	since time.Time
}

// HoldDrain returns once an unmounted volume is safe on another node, or is not about to be. A kubelet ends no pod
// before that, and `kubectl drain` waits for the pod. pending is what its snapshots have yet to send.
func (a *Agent) HoldDrain(ctx context.Context, id volume.ID, pending func(volume.ID) int64) error {
	var hold *drainHold
	for start := time.Now(); ; {
		now, known := a.progressOf(id)
		if now.pending = pending(id); known != nil {
			hold = known
		}
		switch {
		case hold == nil && (time.Since(start) > awaitMoveFor || !a.InService(id)):
			return nil
		case hold == nil:
		case (known == nil || !now.phase.Undoable()) && now.pending == 0, now.phase == v1alpha1.MoveUndoing:
			return nil
		case a.isStalled(hold, now):
			klog.InfoS("A move gets nowhere, so the drain goes on without it", "volume", id, "phase", now.phase)
			return nil
		}
		select {
		case <-ctx.Done():
			return volume.ErrBusy.Errorf("volume %s is unmounted, and is on its way to another node: "+
				"see `kubectl get volumemoves`", id)
		case <-time.After(drainPoll):
		}
	}
}

// progressOf gives a nil hold for a volume that no active move takes away.
func (a *Agent) progressOf(id volume.ID) (progress, *drainHold) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, m := range a.active {
		i := slices.IndexFunc(m.volumes, func(v v1alpha1.MoveVolume) bool { return v.Source == id })
		if i < 0 {
			continue
		}
		if m.holds[id] == nil {
			m.holds[id] = &drainHold{since: time.Now()}
		}
		return progress{phase: m.phase, stage: a.reports.get(m.id + "/" + m.volumes[i].PV).Stage}, m.holds[id]
	}
	return progress{}, nil
}

func (a *Agent) isStalled(hold *drainHold, now progress) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	// A stream ends by itself when it gets nowhere.
	if sending := now.stage != "" && now.stage != v1alpha1.StageCaughtUp; sending && now.stage == hold.last.stage ||
		now.phase != hold.last.phase || now.pending < hold.last.pending {
		hold.since = time.Now()
	}
	hold.last = now
	return time.Since(hold.since) > drainStall
}
