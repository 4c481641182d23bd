package agent

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/cluster/locate"
	"github.com/localpath-csi/localpath-csi/pkg/cluster/move/internal/crew"
	"github.com/localpath-csi/localpath-csi/pkg/cluster/move/internal/journal"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A volume that is kept is looked at less and less often. Its event comes with the slowest look, since its PV may be on its way.
const slowestLook = time.Minute

// stray settles a moving volume that no live journal names: its node was away when the move ended.
type stray struct {
	pause  time.Duration
	warned bool
}

// settle gives the time until the next look.
func (s *stray) settle(ctx context.Context, a *Agent, matches func(*volume.Volume) bool) time.Duration {
	v, exists := a.moving(matches)
	if !exists {
		return crew.Done
	}
	ctx, cancel := context.WithTimeout(ctx, apiPatience)
	defer cancel()
	s.pause = min(max(2*s.pause, time.Second), slowestLook)
	remedy, err := a.remedy(ctx, v)
	switch {
	case remedy != nil:
		if err = remedy(v.ID); err == nil {
			return crew.Done
		}
	case err == nil && s.pause == slowestLook && !s.warned:
		err = a.Warn(ctx, v.ID, fmt.Sprintf("A move has left a whole copy of volume %s (claim %s) at %s on node %s, and no PV says whether it is needed. "+
			"It is kept: see `kubectl localpath volumes --orphans`", v.Name, v.Claim, v.HostPath(), a.Node))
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
	names := func(id volume.ID) bool {
		return slices.ContainsFunc(pvs, func(pv corev1.PersistentVolume) bool { return locate.ID(&pv) == id })
	}
	switch fenced := v.State == volume.Fenced; {
	case err != nil:
		return nil, err
	case fenced && names(v.ID):
		return a.Engine.Unfence, nil
	case fenced && slices.ContainsFunc(pvs, func(pv corev1.PersistentVolume) bool { return journal.Succeeds(&pv, v.ID) }):
		return a.Engine.Depart, nil
	case !fenced && names(v.ID):
		return a.Engine.Activate, nil
	case !fenced && v.Source != "" && names(v.Source):
		return a.Engine.Discard, nil
	}
	return nil, nil
}

// candidates are the PVs that may name a volume. One that was written by hand has a name of its own.
func (a *Agent) candidates(ctx context.Context, v engine.Volume) ([]corev1.PersistentVolume, error) {
	if pv, err := a.Volumes.Get(ctx, v.ID.Key()); err == nil && locate.ID(pv) == v.ID {
		return []corev1.PersistentVolume{*pv}, nil
	} else if err != nil && !apierrors.IsNotFound(err) {
		return nil, err
	}
	var found []corev1.PersistentVolume
	for options := (metav1.ListOptions{Limit: 200}); ; {
		page, err := a.Volumes.List(ctx, options)
		if err != nil {
			return nil, err
		}
		for _, pv := range page.Items {
			if id := locate.ID(&pv); id.Valid() && id.Key() == v.ID.Key() {
				found = append(found, pv)
			}
		}
		if options.Continue = page.Continue; page.Continue == "" {
			return found, nil
		}
	}
}
