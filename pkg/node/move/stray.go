package move

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/workers"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A volume that is kept is looked at less and less often. Its event comes with the slowest look, since its PV may
// be on its way.
const slowestLook = time.Minute

// stray settles a copy that no live journal names: its move has ended, or its journal was deleted.
type stray struct {
	pause  time.Duration
	warned bool
}

// settle gives the time until the next look.
func (s *stray) settle(ctx context.Context, a *Agent, matches func(*volume.Volume) bool) time.Duration {
	// In this order, one that is put in service meanwhile is still found.
	all := slices.Concat(a.Engine.Moving(), a.Engine.MovedIn())
	i := slices.IndexFunc(all, func(v engine.Volume) bool { return matches(v.Volume) })
	if i < 0 {
		return workers.Done
	}
	v := all[i]
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	s.pause = min(max(2*s.pause, time.Second), slowestLook)
	remedy, err := a.remedy(ctx, v)
	switch {
	case remedy != nil:
		if err = remedy(v.ID); err == nil {
			return workers.Done
		}
	case err == nil && s.pause == slowestLook && !s.warned && v.State != volume.Ready:
		err = a.Warn(ctx, v.ID, fmt.Sprintf("A move has left a whole copy of volume %s (claim %s) at %s on node %s, "+
			"and no other copy is known to be in service. It is kept: see `kubectl localpath volumes --orphans`",
			v.Name, v.Claim, v.HostPath(), a.Node))
		s.warned = err == nil
	}
	if err != nil {
		klog.ErrorS(err, "Cannot settle what a move has left yet", "volume", v.ID)
	}
	return s.pause
}

// remedy gives nil for a volume that may be the only copy of its data.
func (a *Agent) remedy(ctx context.Context, v engine.Volume) (func(volume.ID) error, error) {
	if v.State == volume.Incoming {
		return a.Engine.Discard, nil
	}
	pvs, err := a.candidates(ctx, v)
	if err != nil {
		return nil, err
	}
	serve, giveUp := a.Engine.Unfence, a.Engine.Supersede
	switch v.State {
	case volume.Arrived:
		serve = a.Engine.Activate
	case volume.Ready:
		serve, giveUp = func(volume.ID) error { return nil }, a.Engine.Forfeit
	default:
	}
	naming := func(id volume.ID) int {
		return slices.IndexFunc(pvs, func(pv *corev1.PersistentVolume) bool { return pvinfo.ID(pv) == id })
	}
	after := func(id volume.ID) int {
		return slices.IndexFunc(pvs, func(pv *corev1.PersistentVolume) bool { return movestore.Succeeds(pv, id) })
	}
	if naming(v.ID) >= 0 {
		return serve, nil
	}
	heirs := []int{after(v.ID)}
	if v.State == volume.Arrived {
		heirs = append(heirs, naming(v.Source), after(v.Source))
	}
	for _, i := range heirs {
		if i < 0 {
			continue
		}
		if proven, err := a.inService(ctx, pvs[i]); err != nil || !proven {
			return nil, err
		}
		return giveUp, nil
	}
	return nil, nil
}

// candidates are the PVs that may name a volume. One that was written by hand has a name of its own.
func (a *Agent) candidates(ctx context.Context, v engine.Volume) (found []*corev1.PersistentVolume, err error) {
	pv, err := a.Volumes.Get(ctx, v.ID.Key())
	exists := err == nil
	switch {
	case !exists && !apierrors.IsNotFound(err):
		return nil, err
	case exists && pvinfo.ID(pv) == v.ID:
		return []*corev1.PersistentVolume{pv}, nil
	case v.State == volume.Ready && (!exists || !movestore.Succeeds(pv, v.ID)):
		return nil, nil // it stays whatever the others say, and there may be many like it
	}
	for options := (metav1.ListOptions{Limit: 200}); ; {
		page, err := a.Volumes.List(ctx, options)
		if err != nil {
			return nil, err
		}
		for _, pv := range page.Items {
			if id := pvinfo.ID(&pv); id.Valid() && id.Key() == v.ID.Key() {
				found = append(found, &pv)
			}
		}
		if options.Continue = page.Continue; page.Continue == "" {
			return found, nil
		}
	}
}
