package pvswap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
)

// WaitError says what Kubernetes has yet to do, as in "for pvc-1 to bind". Call again.
type WaitError string

func (w WaitError) Error() string { return "waiting " + string(w) }

// RefusalError is a replacement that will not happen. The old PV, if there is one, stands.
type RefusalError string

func (r RefusalError) Error() string { return string(r) }

// IsRefusal reports whether an error is a RefusalError.
func IsRefusal(err error) bool { return errors.As(err, new(RefusalError)) }

const (
	errDeleted RefusalError = "the PV was deleted meanwhile"
	errTaken   RefusalError = "someone else made a PV of this name meanwhile"
)

// Advance takes a PV's replacement as far as it can go now. It gives nil once nothing is left to do, and
// kube.ErrWaiting for one that its move drives.
func (s Store) Advance(ctx context.Context, pv string) error {
	r, err := s.load(ctx, pv)
	if err != nil {
		return kube.IgnoreNotFound(err)
	}
	switch r.Spec.Operation {
	case v1alpha1.OperationMove:
		return s.unlockIfMoveIsGone(ctx, r)
	case v1alpha1.OperationAdopt, v1alpha1.OperationUndo, v1alpha1.OperationRecover:
	default:
		return fmt.Errorf("%w %s: operation %q needs a newer driver", ErrUnreadable, pv, r.Spec.Operation)
	}
	if err = s.Remove(ctx, r); err == nil {
		err = s.Create(ctx, r)
	}
	if IsRefusal(err) {
		return nil // its status says so
	}
	return err
}

// Remove is the first half. When it gives nil the old PV is gone, so its claim is Lost and no new pod can use it.
func (s Store) Remove(ctx context.Context, r *Replacement) error {
	for {
		var err error
		switch r.Status.Phase {
		case v1alpha1.ReplacementRequested, v1alpha1.ReplacementRemoving:
			err = s.removeStep(ctx, r)
		case v1alpha1.ReplacementCreating:
			return nil
		case v1alpha1.ReplacementRefused:
			return cmp.Or(s.unprotect(ctx, r), refusalOf(r))
		default:
			return fmt.Errorf("%w %s: phase %q needs a newer driver", ErrUnreadable, r.Name, r.Status.Phase)
		}
		if err != nil {
			return err
		}
	}
}

// removeStep decides from the PV as it is now, and its write fails if the PV has changed since.
func (s Store) removeStep(ctx context.Context, r *Replacement) error {
	pv, err := s.Volumes.Get(ctx, r.Name)
	if kube.IgnoreNotFound(err) != nil {
		return err
	}
	gone := err != nil || pv.UID != r.Spec.Old.UID
	switch {
	case gone && r.Status.Phase == v1alpha1.ReplacementRequested:
		return s.refuse(ctx, r, errDeleted.Error())
	case gone:
		return s.Enter(ctx, r, v1alpha1.ReplacementCreating, "")
	case pv.DeletionTimestamp != nil && r.Status.Phase == v1alpha1.ReplacementRemoving && holds(r, pv):
		return s.dropPVProtection(ctx, pv)
	}
	claim, err := s.claimOf(ctx, pv)
	if err != nil {
		return err
	}
	if reason := obstacle(r, pv, claim); reason != nil {
		if err := s.release(ctx, r, pv, claim); err != nil {
			return err
		}
		if r.Spec.Old.Spec.PersistentVolumeReclaimPolicy != pv.Spec.PersistentVolumeReclaimPolicy && retained(pv) {
			reason = fmt.Errorf("%w (the PV is now Retain, and keeps its data)", reason)
		}
		return s.refuse(ctx, r, reason.Error())
	}
	switch {
	case !holds(r, pv):
		refresh(r, pv)
		if err := s.protect(ctx, r); err != nil {
			return err
		}
		hold(r, pv)
		return s.Volumes.Update(ctx, pv)
	case slices.ContainsFunc(pv.Finalizers, func(f string) bool { return f != ProtectionFinalizer }):
		return WaitError("for the provisioner of " + pv.Name + " to see Retain")
	case r.Status.Phase == v1alpha1.ReplacementRequested:
		refresh(r, pv)
		if err := s.protect(ctx, r); err != nil {
			return err
		}
		return s.Enter(ctx, r, v1alpha1.ReplacementRemoving, "")
	}
	return s.Volumes.Delete(ctx, pv)
}

func obstacle(r *Replacement, pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) error {
	asPlanned := pv.DeepCopy()
	if holds(r, pv) && retained(pv) {
		asPlanned.Spec.PersistentVolumeReclaimPolicy = r.Spec.Old.Spec.PersistentVolumeReclaimPolicy
	}
	if !equality.Semantic.DeepEqual(asPlanned.Spec, r.Spec.Old.Spec) || holds(r, pv) && !retained(pv) {
		return errors.New("the PV changed meanwhile: try again")
	}
	// No pod can finish a growth on a node that has lost the disk. The new PV has the true size, so the growth starts
	// over.
	if err := Check(asPlanned, claim); r.Spec.Operation != v1alpha1.OperationRecover && !r.Spec.NodeLost ||
		!errors.Is(err, ErrGrowing) {
		return err
	}
	return nil
}

// dropPVProtection must follow the delete: before it, Kubernetes puts the finalizer back.
func (s Store) dropPVProtection(ctx context.Context, pv *corev1.PersistentVolume) error {
	if !slices.Contains(pv.Finalizers, ProtectionFinalizer) && retained(pv) {
		return WaitError(fmt.Sprintf("for finalizers %v to leave %s", pv.Finalizers, pv.Name))
	}
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	pv.Finalizers = slices.DeleteFunc(pv.Finalizers, func(f string) bool { return f == ProtectionFinalizer })
	return s.Volumes.Update(ctx, pv)
}

// Create is the second half, and deletes the replacement. The new PV is Retain until it is bound, because
// a PV whose claim has gone is Released at once, and Delete would then erase it.
func (s Store) Create(ctx context.Context, r *Replacement) error {
	if r.Status.Phase != v1alpha1.ReplacementCreating {
		return fmt.Errorf("PV %s has not been removed", r.Name)
	}
	pv, err := s.Volumes.Get(ctx, r.Name)
	if apierrors.IsNotFound(err) {
		if err := s.Volumes.Create(ctx, newPV(r)); err != nil {
			return err
		}
		pv, err = s.Volumes.Get(ctx, r.Name)
	}
	if err != nil {
		return err
	}
	if !replacedBy(r, pv) {
		return s.refuse(ctx, r, errTaken.Error())
	}
	claim, err := s.claimOf(ctx, pv)
	if err != nil {
		return err
	}
	if claim != nil {
		if err := s.bind(ctx, pv, claim); err != nil {
			return err
		}
	}
	if err := s.release(ctx, r, pv, claim); err != nil {
		return err
	}
	return s.delete(ctx, r)
}

func newPV(r *Replacement) *corev1.PersistentVolume {
	pv := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name:            r.Spec.New.Name,
			Labels:          r.Spec.New.Labels,
			Annotations:     maps.Clone(r.Spec.New.Annotations),
			OwnerReferences: r.Spec.New.OwnerReferences,
		},
		Spec: *r.Spec.New.Spec.DeepCopy(),
	}
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, v1alpha1.ReplacesAnnotation, string(r.Spec.Old.UID))
	hold(r, pv)
	return pv
}

func (s Store) bind(ctx context.Context, pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) error {
	if pv.Status.Phase == corev1.VolumeBound && claim.Status.Phase == corev1.ClaimBound {
		return nil
	}
	// Before the PV is Bound, Kubernetes may not know of it, and would find the claim still Lost.
	if pv.Status.Phase == corev1.VolumeBound && claim.Annotations[v1alpha1.ReboundToAnnotation] != string(pv.UID) {
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, v1alpha1.ReboundToAnnotation, string(pv.UID))
		if err := s.Claims(claim.Namespace).Update(ctx, claim); err != nil {
			return err
		}
	}
	return WaitError("for " + pv.Name + " to bind")
}

func hold(r *Replacement, pv *corev1.PersistentVolume) {
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, v1alpha1.RetainedForAnnotation, token(r))
}

// release gives a held PV its own reclaim policy back, unless that would erase it. A claim that was
// deleted meanwhile may have been deleted only because it looked Lost.
func (s Store) release(
	ctx context.Context, r *Replacement, pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim,
) error {
	if !holds(r, pv) {
		return nil
	}
	inUse := claim != nil && claim.DeletionTimestamp == nil && pv.Status.Phase == corev1.VolumeBound
	if retained(pv) && (inUse || !claimed(pv)) {
		pv.Spec.PersistentVolumeReclaimPolicy = r.Spec.Old.Spec.PersistentVolumeReclaimPolicy
	}
	delete(pv.Annotations, v1alpha1.RetainedForAnnotation)
	return s.Volumes.Update(ctx, pv)
}

func holds(r *Replacement, pv *corev1.PersistentVolume) bool {
	return pv.Annotations[v1alpha1.RetainedForAnnotation] == token(r)
}

// token ties a held PV to its replacement. In v0.1.0 it was the UID of the ConfigMap.
func token(r *Replacement) string {
	return cmp.Or(r.Annotations[v1alpha1.ImportedAnnotation], string(r.UID))
}

func replacedBy(r *Replacement, pv *corev1.PersistentVolume) bool {
	return pv.Annotations[v1alpha1.ReplacesAnnotation] == string(r.Spec.Old.UID)
}

func retained(pv *corev1.PersistentVolume) bool {
	return pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain
}
