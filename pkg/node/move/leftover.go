package move

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/workers"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A volume that is kept is looked at less and less often. Its event comes with the slowest check, since its PV may
// be on its way.
const slowestCheck = time.Minute

// leftover settles a copy that no active move names: its move has ended, or was deleted.
type leftover struct {
	nextDelay wait.DelayFunc
	warned    bool
}

// settle gives the time until the next look.
func (l *leftover) settle(ctx context.Context, a *Agent, matches func(*volume.Volume) bool) time.Duration {
	// Moving is read first, so that a volume that is activated between the two calls is still found.
	v, exists := find(slices.Concat(a.Engine.Moving(), a.Engine.MovedIn()), matches)
	if !exists {
		return workers.Done
	}
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	if l.nextDelay == nil {
		l.nextDelay = doubling(time.Second, slowestCheck)
	}
	delay := l.nextDelay()
	remedy, err := a.remedy(ctx, v)
	switch {
	case remedy != nil:
		if err = remedy(v.ID); err == nil {
			if v.Diverged && !a.InService(v.ID) {
				a.Failovers.Trashed(ctx, v)
			}
			return workers.Done
		}
	case err == nil && delay == slowestCheck && !l.warned && v.State != volume.Ready:
		err = a.Warn(ctx, v.ID, fmt.Sprintf("A move has left a whole copy of volume %s (claim %s) at %s on node %s, "+
			"and no other copy is known to be in service. It is kept: see `kubectl localpath volumes --orphans`",
			v.Name, v.Claim, v.HostPath(), a.Node))
		l.warned = err == nil
	}
	if err != nil {
		klog.ErrorS(err, "Cannot settle what a move has left yet", "volume", v.ID)
	}
	return delay
}

// remedy gives the action that settles a leftover, or nil to keep it, since it may be the only copy.
func (a *Agent) remedy(ctx context.Context, v engine.Volume) (func(volume.ID) error, error) {
	if v.State == volume.Incoming {
		return a.Engine.DeleteIncoming, nil
	}
	pvs, err := a.candidates(ctx, v)
	if err != nil {
		return nil, err
	}
	serve, giveUp := a.Engine.Unfence, a.Engine.TrashAsSpare
	switch v.State {
	case volume.Arrived:
		serve = a.Engine.Activate
	case volume.Ready:
		serve, giveUp = func(volume.ID) error { return nil }, a.Engine.TrashReverted
	default:
	}
	naming := func(id volume.ID) int {
		return slices.IndexFunc(pvs, func(pv *corev1.PersistentVolume) bool { return pvinfo.ID(pv) == id })
	}
	after := func(id volume.ID) int {
		return slices.IndexFunc(pvs, func(pv *corev1.PersistentVolume) bool { return pvinfo.Succeeds(pv, id) })
	}
	if naming(v.ID) >= 0 {
		return serve, nil
	}
	if v.State == volume.Arrived && v.Standby != nil && naming(v.Source) >= 0 {
		return a.demote, nil
	}
	if i := after(v.ID); i >= 0 && !v.Diverged && slices.Contains(pvinfo.FailedOverFrom(pvs[i]), v.ID) {
		return nil, nil // package standby marks it first
	}
	successors := []int{after(v.ID)}
	if v.State == volume.Arrived {
		successors = append(successors, naming(v.Source), after(v.Source))
	}
	for _, i := range successors {
		if i < 0 {
			continue
		}
		if proven, err := a.provenInService(ctx, pvs[i]); err != nil || !proven {
			return nil, err
		}
		return giveUp, nil
	}
	return nil, nil
}

// candidates are the PVs that may name a volume. One that was written by hand has a name of its own.
func (a *Agent) candidates(ctx context.Context, v engine.Volume) ([]*corev1.PersistentVolume, error) {
	pv, err := a.Volumes.Get(ctx, v.ID.Key())
	exists := err == nil
	switch {
	case !exists && !apierrors.IsNotFound(err):
		return nil, err
	case exists && pvinfo.ID(pv) == v.ID:
		return []*corev1.PersistentVolume{pv}, nil
	case v.State == volume.Ready && (!exists || !pvinfo.Succeeds(pv, v.ID)):
		return nil, nil // it stays whatever the others say, and there may be many like it
	}
	return pvinfo.Filter(ctx, a.Volumes, func(pv *corev1.PersistentVolume) bool {
		return pvinfo.ID(pv).Valid() && pvinfo.ID(pv).Key() == v.ID.Key()
	})
}
