package copyin

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	retain, erase = corev1.PersistentVolumeReclaimRetain, corev1.PersistentVolumeReclaimDelete

	provisionedBy     = "pv.kubernetes.io/provisioned-by"
	boundByController = "pv.kubernetes.io/bound-by-controller"
)

// orNil turns a missing object into nil.
func orNil[T any](object *T, err error) (*T, error) {
	if err != nil {
		return nil, kube.IgnoreNotFound(err)
	}
	return object, nil
}

func (r *Request) pv(ctx context.Context, name string) (*corev1.PersistentVolume, error) {
	return orNil(r.API.Volumes().Get(ctx, name))
}

// oldPV is nil once the PV that the claim had has gone.
func (r *run) oldPV(ctx context.Context, e *entry) (*corev1.PersistentVolume, error) {
	pv, err := r.pv(ctx, e.Old.Name)
	if pv != nil && pv.UID != e.Old.UID {
		return nil, nil
	}
	return pv, err
}

// appClaim is nil once the user's claim has gone.
func (r *run) appClaim(ctx context.Context, e *entry) (*corev1.PersistentVolumeClaim, error) {
	claim, err := orNil(r.API.Claims(e.Claim.Namespace).Get(ctx, e.Claim.Name))
	if claim != nil && claim.UID != e.ClaimUID {
		return nil, nil
	}
	return claim, err
}

// intact gives the claim and its old PV, or says that the copy has no point any more.
func (r *run) intact(ctx context.Context, e *entry) (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume, error) {
	claim, claimErr := r.appClaim(ctx, e)
	pv, err := r.oldPV(ctx, e)
	switch err = cmp.Or(claimErr, err); {
	case err != nil:
	case claim == nil || claim.DeletionTimestamp != nil:
		err = finalf("claim %s was deleted meanwhile", e.Claim)
	case pv == nil || pv.DeletionTimestamp != nil:
		err = finalf("PV %s was deleted or replaced meanwhile", e.Old.Name)
	}
	return claim, pv, err
}

// ownClaim gives a claim that this copy has made, or nil.
func (r *run) ownClaim(ctx context.Context, name string) (*corev1.PersistentVolumeClaim, error) {
	claim, err := orNil(r.API.Claims(v1alpha1.Namespace).Get(ctx, name))
	if claim != nil && claim.Labels[v1alpha1.CopyLabel] != r.name() {
		return nil, nil
	}
	return claim, err
}

func (r *run) marks(pv *corev1.PersistentVolume) bool {
	return pv != nil && pv.Annotations[v1alpha1.CopyingAnnotation] == r.name()
}

func (r *run) mark(pv *corev1.PersistentVolume) {
	pv.Spec.PersistentVolumeReclaimPolicy = retain
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, v1alpha1.CopyingAnnotation, r.name())
}

// likePV is a new PV of the same volume, under Retain and for no claim.
func likePV(pv *corev1.PersistentVolume, name string) *corev1.PersistentVolume {
	like := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name: name, Labels: maps.Clone(pv.Labels), Annotations: maps.Clone(pv.Annotations),
		},
		Spec: *pv.Spec.DeepCopy(),
	}
	like.Spec.PersistentVolumeReclaimPolicy, like.Spec.ClaimRef = retain, nil
	delete(like.Labels, v1alpha1.KeptForLabel)
	for _, key := range []string{
		boundByController, corev1.LastAppliedConfigAnnotation, v1alpha1.CopyingAnnotation,
		v1alpha1.OverwrittenAnnotation, v1alpha1.CopiedOnAnnotation, v1alpha1.StandbyAnnotation,
	} {
		delete(like.Annotations, key)
	}
	return like
}

func claimRef(claim volume.Claim, uid types.UID) *corev1.ObjectReference {
	return &corev1.ObjectReference{
		APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: claim.Namespace, Name: claim.Name, UID: uid,
	}
}

// reserve keeps a PV for a claim of the driver's namespace. Without a UID it is never Released, so nothing erases it.
func reserve(pv *corev1.PersistentVolume, claim string) {
	pv.Spec.ClaimRef = claimRef(volume.Claim{Namespace: v1alpha1.Namespace, Name: claim}, "")
	delete(pv.Annotations, boundByController) // or Kubernetes may take the reservation back
}

func reservedFor(pv *corev1.PersistentVolume, claim string) bool {
	ref := pv.Spec.ClaimRef
	return ref != nil && ref.Namespace == v1alpha1.Namespace && ref.Name == claim
}

// awaitPhase has Kubernetes look at a claim now, and not at its next sync. It must have seen the PV's change first.
func (r *run) awaitPhase(
	ctx context.Context, claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume,
	phase corev1.PersistentVolumeClaimPhase,
) error {
	bound := pv.Status.Phase == corev1.VolumeBound
	if claim.Status.Phase == phase && bound == (phase == corev1.ClaimBound) {
		return nil
	}
	if claim.Annotations[v1alpha1.ReboundToAnnotation] != pv.ResourceVersion {
		err := r.API.Claims(claim.Namespace).Annotate(ctx, claim.Name, v1alpha1.ReboundToAnnotation, pv.ResourceVersion)
		if err != nil {
			return err
		}
	}
	return fmt.Errorf("claim %s/%s is not yet %s", claim.Namespace, claim.Name, phase)
}

// deletePV deletes a PV, and never its volume. It does not wait until the PV has gone.
func (r *Request) deletePV(ctx context.Context, pv *corev1.PersistentVolume) error {
	if pv.Spec.PersistentVolumeReclaimPolicy != retain {
		pv.Spec.PersistentVolumeReclaimPolicy = retain
		if err := r.API.Volumes().Update(ctx, pv); err != nil {
			return err
		}
	}
	if pv.DeletionTimestamp != nil {
		return nil
	}
	if err := r.checkFinalizers(ctx, pv); err != nil {
		return err
	}
	return kube.IgnoreNotFound(r.API.Volumes().Delete(ctx, pv))
}

// lastWarning gives an object's newest warning for the end of a sentence, or "".
func (r *Request) lastWarning(ctx context.Context, object metav1.Object) (text string) {
	events, err := r.API.Events(object.GetNamespace()).List(ctx, metav1.ListOptions{
		FieldSelector: fields.OneTermEqualSelector("involvedObject.uid", string(object.GetUID())).String(),
	})
	if err != nil {
		return ""
	}
	var newest metav1.Time
	for _, event := range events.Items {
		if event.Type == corev1.EventTypeWarning && !event.LastTimestamp.Before(&newest) {
			text, newest = ": "+event.Message, event.LastTimestamp
		}
	}
	return text
}

// createOwn makes a claim of this copy, unless it has done so before.
func (r *run) createOwn(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	claim.Labels = map[string]string{v1alpha1.CopyLabel: r.name()}
	// A volume is not to be saved or restored under this claim's name.
	for _, setting := range []string{"backup", "snapshot", "restore", "standby"} {
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, volume.DriverName+"/"+setting, "never")
	}
	err := r.API.Claims(v1alpha1.Namespace).Create(ctx, claim)
	if !apierrors.IsAlreadyExists(err) {
		return err
	}
	switch earlier, err := r.ownClaim(ctx, claim.Name); {
	case err != nil:
		return err
	case earlier == nil:
		return finalf("claim %s/%s is in the way: delete it", v1alpha1.Namespace, claim.Name)
	case earlier.DeletionTimestamp != nil:
		return fmt.Errorf("claim %s/%s is still being deleted", v1alpha1.Namespace, claim.Name)
	}
	return nil
}

// claimPV makes a claim for a PV that is reserved for it.
func (r *run) claimPV(ctx context.Context, name string, pv *corev1.PersistentVolume) error {
	if pv.Status.Phase != corev1.VolumeAvailable && pv.Status.Phase != corev1.VolumeBound {
		return fmt.Errorf("PV %s is not yet Available", pv.Name) // the claim would wait for its next sync
	}
	return r.createOwn(ctx, &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: corev1.PersistentVolumeClaimSpec{
			AccessModes: pv.Spec.AccessModes, StorageClassName: &pv.Spec.StorageClassName, VolumeName: pv.Name,
			Resources:                 corev1.VolumeResourceRequirements{Requests: pv.Spec.Capacity},
			VolumeAttributesClassName: pv.Spec.VolumeAttributesClassName, VolumeMode: pv.Spec.VolumeMode,
		},
	})
}

func (r *run) removeOwn(ctx context.Context, name string) error {
	claim, err := r.ownClaim(ctx, name)
	if claim == nil || claim.DeletionTimestamp != nil {
		return err
	}
	return kube.IgnoreNotFound(r.API.Claims(v1alpha1.Namespace).Remove(ctx, claim, nil))
}

// driverOf names what serves a PV.
func driverOf(pv *corev1.PersistentVolume) string {
	if pv.Spec.CSI != nil {
		return pv.Spec.CSI.Driver
	}
	return cmp.Or(pv.Annotations[provisionedBy], "a static PV")
}

func hasMode(pv *corev1.PersistentVolume, mode corev1.PersistentVolumeAccessMode) bool {
	return slices.Contains(pv.Spec.AccessModes, mode)
}

// manyNodes reports whether pods on several nodes may have a PV.
func manyNodes(pv *corev1.PersistentVolume) bool {
	return hasMode(pv, corev1.ReadWriteMany) || hasMode(pv, corev1.ReadOnlyMany) && len(pv.Spec.AccessModes) == 1
}
