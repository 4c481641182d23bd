package bind

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// getClaim gives nil for a claim that does not exist.
func (p *Plan) getClaim(ctx context.Context, name volume.Claim) (*corev1.PersistentVolumeClaim, error) {
	claim, err := p.cluster.Kube.CoreV1().PersistentVolumeClaims(name.Namespace).Get(ctx, name.Name,
		metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	return claim, err
}

// checkClaim tries a new claim on the API server, so that a bad name, a missing namespace or a quota stops us before
// any change.
func (p *Plan) checkClaim(ctx context.Context) error {
	p.Size, p.Class = p.pv.Spec.Capacity.Storage().Value(), p.pv.Spec.StorageClassName
	claim, err := p.getClaim(ctx, p.Claim)
	if err != nil {
		return err
	}
	if claim != nil {
		p.Class = ptr.Deref(claim.Spec.StorageClassName, "")
		return p.checkFit(claim)
	}
	p.CreatesClaim = true
	return p.createClaim(ctx, metav1.DryRunAll)
}

// checkFit does what Kubernetes leaves out for a PV that is reserved for the claim.
func (p *Plan) checkFit(claim *corev1.PersistentVolumeClaim) error {
	pv, asked := p.pv.Spec, claim.Spec
	mode := ptr.Deref(pv.VolumeMode, corev1.PersistentVolumeFilesystem)
	var why string
	switch {
	case claim.DeletionTimestamp != nil:
		why = "is being deleted"
	case asked.VolumeName != "" && asked.VolumeName != p.Volume:
		why = "already has PV " + asked.VolumeName
	case claim.Status.Phase == corev1.ClaimBound:
		return nil
	case claim.Status.Phase == corev1.ClaimLost && pv.ClaimRef != nil && pv.ClaimRef.UID == claim.UID:
		return nil
	case claim.Status.Phase == corev1.ClaimLost:
		why = "is Lost, and Kubernetes binds only a new claim by its name"
	case asked.Resources.Requests.Storage().Cmp(*pv.Capacity.Storage()) > 0:
		why = fmt.Sprintf("asks for %s, and the volume has %s", asked.Resources.Requests.Storage(),
			pv.Capacity.Storage())
	case ptr.Deref(asked.VolumeMode, corev1.PersistentVolumeFilesystem) != mode:
		why = fmt.Sprintf("does not have the volume's volumeMode, %s", mode)
	case slices.ContainsFunc(asked.AccessModes, func(m corev1.PersistentVolumeAccessMode) bool {
		return !slices.Contains(pv.AccessModes, m)
	}):
		why = fmt.Sprintf("asks for %v, and the volume has %v", asked.AccessModes, pv.AccessModes)
	default:
		return nil
	}
	return fmt.Errorf("claim %s %s: name a new claim, or run this again when that one is gone", p.Claim, why)
}

func (p *Plan) createClaim(ctx context.Context, dryRun ...string) error {
	requests := p.pv.Spec.Capacity
	if p.request > 0 {
		requests = corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(p.request, resource.BinarySI)}
	}
	_, err := p.cluster.Kube.CoreV1().PersistentVolumeClaims(p.Claim.Namespace).Create(ctx,
		&corev1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{Name: p.Claim.Name, Labels: p.labels, Annotations: p.annotations},
			Spec: corev1.PersistentVolumeClaimSpec{
				VolumeName: p.Volume, StorageClassName: &p.pv.Spec.StorageClassName,
				AccessModes: p.pv.Spec.AccessModes, VolumeMode: p.pv.Spec.VolumeMode,
				Resources: corev1.VolumeResourceRequirements{Requests: requests},
			},
		}, metav1.CreateOptions{DryRun: dryRun})
	if err != nil {
		return fmt.Errorf("claim %s cannot be made: %w", p.Claim, err)
	}
	return nil
}
