package copyin

// The steps after the commit.

import (
	"cmp"
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
)

var errFenceLifted = finalf("a PV was given back to its claim after the copy, which may now lack writes")

// checkStillExact is for a commit that a dead command has left. Until an old PV goes, it can be taken back.
func (r *run) checkStillExact(ctx context.Context) (lifted error) {
	for _, e := range r.Entries {
		pv, err := r.oldPV(ctx, e)
		if pv == nil || pv.DeletionTimestamp != nil {
			return err
		}
		if !r.isFenced(e, pv) {
			lifted = errFenceLifted
		}
	}
	return lifted
}

// retainTarget keeps the new volume from going with the claim that it was made for, and from being moved.
func (r *run) retainTarget(ctx context.Context, e *entry) error {
	pv, err := r.pv(ctx, e.Target)
	if pv == nil || r.marks(pv) && pv.Spec.PersistentVolumeReclaimPolicy == retain {
		return err
	}
	r.mark(pv)
	return r.API.Volumes().Update(ctx, pv)
}

func (r *run) removeClaims(ctx context.Context, e *entry) error {
	return cmp.Or(r.removeOwn(ctx, e.targetClaim()), r.removeOwn(ctx, e.sourceClaim()))
}

func (r *run) removeOld(ctx context.Context, e *entry) error {
	pv, err := r.oldPV(ctx, e)
	if pv == nil {
		return err
	}
	if !r.isFenced(e, pv) {
		return fmt.Errorf("%w: if its pods have written nothing, set the claimRef of PV %s to %s/%s with no uid",
			errFenceLifted, pv.Name, v1alpha1.Namespace, e.fenceClaim())
	}
	return r.deletePV(ctx, pv)
}

// removeTarget waits only for a PV of ours, since a node goes by one PV for each volume.
func (r *run) removeTarget(ctx context.Context, e *entry) error {
	pv, err := r.pv(ctx, e.Target)
	if pv == nil {
		return err
	}
	if err := r.deletePV(ctx, pv); err != nil || pvinfo.ID(pv) == "" {
		return err
	}
	return fmt.Errorf("PV %s is still being deleted", pv.Name)
}

func (r *run) createNew(ctx context.Context, e *entry) error {
	pv, err := r.pv(ctx, e.New.Name)
	switch {
	case err != nil:
		return err
	case pv == nil:
		pv = e.New.DeepCopy()
		r.mark(pv) // Delete would erase it if the claim had gone meanwhile
		return r.API.Volumes().Create(ctx, pv)
	case pv.UID == e.Old.UID:
		return fmt.Errorf("PV %s is still being deleted, and has finalizers %v", pv.Name, pv.Finalizers)
	case !sameVolume(pv, e.New):
		return finalf("something else has made a PV %s, as a tool that applies it from Git would: "+
			"pause that, set the PV to Retain and delete it", pv.Name)
	}
	return nil
}

func sameVolume(a, b *corev1.PersistentVolume) bool {
	if x, y := a.Spec.CSI, b.Spec.CSI; x != nil && y != nil {
		return x.Driver == y.Driver && x.VolumeHandle == y.VolumeHandle
	}
	return equality.Semantic.DeepEqual(a.Spec.PersistentVolumeSource, b.Spec.PersistentVolumeSource) &&
		equality.Semantic.DeepEqual(a.Spec.NodeAffinity, b.Spec.NodeAffinity)
}

func (r *run) bindNew(ctx context.Context, e *entry) error {
	claim, claimErr := r.appClaim(ctx, e)
	pv, err := r.pv(ctx, e.New.Name)
	if err = cmp.Or(claimErr, err); err != nil || !r.marks(pv) {
		return err
	}
	return r.unmark(ctx, claim, pv, e.New.Spec.PersistentVolumeReclaimPolicy)
}

// keepOld leaves the volume that the claim had with a PV.
func (r *run) keepOld(ctx context.Context, e *entry) error {
	pv, err := r.pv(ctx, e.Kept)
	switch {
	case err != nil:
		return err
	case pv == nil:
		pv = r.secondPV(e)
		keep(pv, e)
		return r.API.Volumes().Create(ctx, pv)
	case !sameVolume(pv, e.Old):
		return finalf("PV %s is in the way: see `kubectl describe pv %[1]s`", pv.Name)
	case !r.marks(pv):
		return nil
	}
	keep(pv, e)
	return r.API.Volumes().Update(ctx, pv)
}

// secondPV is for the volume that the claim leaves.
func (r *run) secondPV(e *entry) *corev1.PersistentVolume {
	pv := likePV(e.Old, e.Kept)
	if r.Action == Copy {
		metav1.SetMetaDataAnnotation(&pv.ObjectMeta, v1alpha1.CopiedOnAnnotation, r.record.Node)
	}
	return pv
}

// keep makes a PV Released. It names the claim, so that a person can tell whose it was, with a UID that no claim has.
func keep(pv *corev1.PersistentVolume, e *entry) {
	pv.Spec.PersistentVolumeReclaimPolicy, pv.Spec.ClaimRef = retain, claimRef(e.Claim, "kept-"+e.ClaimUID)
	delete(pv.Annotations, v1alpha1.CopyingAnnotation)
	metav1.SetMetaDataLabel(&pv.ObjectMeta, v1alpha1.KeptForLabel, string(e.ClaimUID))
}

func isKept(pv *corev1.PersistentVolume, claim types.UID) bool {
	return pv.Labels[v1alpha1.KeptForLabel] == string(claim) && pv.DeletionTimestamp == nil
}
