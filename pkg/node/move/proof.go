package move

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// provenInService is the proof on which another copy is given up: nothing is replacing the PV any more, and its own
// node says that it serves the PV's volume.
func (a *Agent) provenInService(ctx context.Context, pv *corev1.PersistentVolume) (bool, error) {
	id := pvinfo.ID(pv)
	if pending, err := a.mayBeReplaced(ctx, id); err != nil || pending {
		return false, err
	}
	node, err := a.Peers.NodeName(ctx, pvinfo.PinnedTo(pv))
	if err != nil {
		return false, err
	}
	if node == a.Node {
		return a.InService(id), nil
	}
	serves, err := a.Peers.InService(ctx, node, id)
	if err != nil { // it may be away for good
		klog.V(1).InfoS("Cannot ask whether a volume is in service", "volume", id, "node", node, "err", err)
	}
	return serves, nil
}

// mayBeReplaced reports whether a committed move of the volume, or a replacement that has changed one of its PVs,
// has yet to end.
func (a *Agent) mayBeReplaced(ctx context.Context, id volume.ID) (bool, error) {
	replacements, err := a.Swaps.Active(ctx)
	if err != nil {
		return false, err
	}
	for _, r := range replacements {
		old := pvinfo.ID(r.Spec.Old)
		if slices.Contains(r.Finalizers, v1alpha1.InProgressFinalizer) && old.Valid() && old.Key() == id.Key() {
			return true, nil
		}
	}
	moves, err := a.Store.All(ctx)
	return slices.ContainsFunc(moves, func(m v1alpha1.VolumeMove) bool {
		return m.Status.Committed() && movestore.Summarize(&m).Includes(id)
	}), err
}

// InService reports whether this node serves a volume.
func (a *Agent) InService(id volume.ID) bool {
	v, err := a.Engine.Describe(engine.Source{ID: id})
	return err == nil && v.State == volume.Ready
}
