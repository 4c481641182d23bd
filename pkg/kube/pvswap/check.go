package pvswap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
)

// The finalizers that Kubernetes and its provisioners put on a PV.
const (
	ProtectionFinalizer  = "kubernetes.io/pv-protection"
	ProvisionerFinalizer = "external-provisioner.volume.kubernetes.io/finalizer"
	controllerFinalizer  = "kubernetes.io/pv-controller" // like the provisioner's, it goes under Retain
)

// ErrGrowing is the last of Check's reasons.
var ErrGrowing = errors.New("its claim is growing: let that finish, which takes a pod that mounts it")

// Check says why a PV cannot be replaced now, if so. The claim is the one of the name in its claimRef, or nil.
func Check(pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) error {
	if pv.DeletionTimestamp != nil {
		return errors.New("the PV is being deleted")
	}
	if err := pvinfo.CheckNoCopy(pv, claim); err != nil {
		return err
	}
	for _, finalizer := range pv.Finalizers {
		if !slices.Contains([]string{ProtectionFinalizer, ProvisionerFinalizer, controllerFinalizer}, finalizer) {
			return fmt.Errorf("the PV has finalizer %s, which would keep it from being replaced: "+
				"have its owner remove it", finalizer)
		}
	}
	if csi := pv.Spec.CSI; csi != nil &&
		cmp.Or(csi.NodePublishSecretRef, csi.NodeStageSecretRef, csi.NodeExpandSecretRef) != nil {
		return errors.New("the PV names a node Secret, and the controller may make none that does: " +
			"make it again without that")
	}
	switch {
	case !claimed(pv):
		return nil
	case claim == nil || claim.UID != pv.Spec.ClaimRef.UID:
		if pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain {
			return errors.New("its claim is deleted, and its reclaim policy is to erase it")
		}
		return nil
	case claim.DeletionTimestamp != nil:
		return errors.New("its claim is being deleted")
	case claim.Spec.VolumeName != pv.Name || claim.Status.Phase != corev1.ClaimBound ||
		pv.Status.Phase != corev1.VolumeBound:
		return errors.New("it is not yet bound to its claim: try again once it is")
	case growing(pv, claim):
		return ErrGrowing
	}
	return nil
}

// claimed is false for a PV that has no claim yet, even if it is reserved for one by name.
func claimed(pv *corev1.PersistentVolume) bool {
	return pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.UID != ""
}

// growing matters because binding copies the PV's size to the claim, whether or not the volume has grown.
// Nothing expands a PV that is not CSI, so a larger request on one is no work under way.
func growing(pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) bool {
	has := claim.Status.Capacity.Storage()
	return pv.Spec.CSI != nil &&
		(claim.Spec.Resources.Requests.Storage().Cmp(*has) > 0 || pv.Spec.Capacity.Storage().Cmp(*has) > 0)
}

// checkPair refuses a replacement that would not go back to the same claim.
func checkPair(old, replacement *corev1.PersistentVolume) error {
	switch {
	case old.UID == "":
		return errors.New("the old PV has no UID")
	case old.Name != replacement.Name || !equality.Semantic.DeepEqual(old.Spec.ClaimRef, replacement.Spec.ClaimRef):
		return errors.New("the new PV must have the name and claimRef of the old one")
	case old.Spec.PersistentVolumeReclaimPolicy != replacement.Spec.PersistentVolumeReclaimPolicy:
		return errors.New("the new PV must have the reclaim policy of the old one")
	}
	return nil
}

// claimOf gives nil unless the very claim that the PV names exists.
func (s Store) claimOf(ctx context.Context, pv *corev1.PersistentVolume) (*corev1.PersistentVolumeClaim, error) {
	if !claimed(pv) {
		return nil, nil
	}
	claim, err := s.Claims(pv.Spec.ClaimRef.Namespace).Get(ctx, pv.Spec.ClaimRef.Name)
	switch {
	case apierrors.IsNotFound(err):
		return nil, nil
	case err != nil:
		return nil, err
	case claim.UID != pv.Spec.ClaimRef.UID:
		return nil, nil
	}
	return claim, nil
}
