package bind

import (
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// ForRecord plans the PV and the claim that the record of a volume with no PV describes. It reads nothing:
// claim is that claim if it exists, and the error says why it does not fit.
func ForRecord(
	c inventory.Cluster, v inventory.Record, claim *corev1.PersistentVolumeClaim, classes []storagev1.StorageClass,
) (*Plan, *MismatchError) {
	v.Name = v.PVName()
	p := &Plan{
		Volume: v.Name, Node: v.Node, Path: v.Path, Size: v.Size, Claim: v.Claim, CreatesClaim: claim == nil,
		Policy: corev1.PersistentVolumeReclaimRetain, cluster: c, pv: newPV(v), restore: true, record: v,
	}
	spec := &p.pv.Spec
	// For a volume that was lost before its node had seen it bound.
	if i := slices.IndexFunc(classes, func(class storagev1.StorageClass) bool {
		return class.Provisioner == volume.DriverName && maps.Equal(class.Parameters, v.Parameters)
	}); i >= 0 {
		spec.StorageClassName, spec.MountOptions = classes[i].Name, classes[i].MountOptions
	}
	p.asRecorded(v)
	if b := v.Binding; b != nil {
		// A volume that has outlived its claim must not go with the next one unasked.
		if b.ReclaimPolicy == string(corev1.PersistentVolumeReclaimDelete) && !b.Released {
			p.Policy = corev1.PersistentVolumeReclaimDelete
		}
		annotations := p.pv.Annotations
		p.pv.Labels, p.pv.Annotations = b.VolumeLabels, map[string]string{}
		maps.Copy(p.pv.Annotations, b.VolumeAnnotations)
		maps.Copy(p.pv.Annotations, annotations)
	}
	spec.PersistentVolumeReclaimPolicy = p.Policy
	p.pv.Annotations[v1alpha1.RecoveredAnnotation] = "true"
	p.reserve(p.pv)
	p.Class = spec.StorageClassName
	if claim == nil {
		return p, nil
	}
	p.Class = ptr.Deref(claim.Spec.StorageClassName, "")
	spec.StorageClassName, spec.AccessModes = p.Class, writersFirst(claim.Spec.AccessModes)
	if claim.Status.Phase == corev1.ClaimLost {
		spec.ClaimRef.UID = claim.UID // safe under Retain
	}
	return p, p.checkFit(claim)
}

// ForReleased is ForRecord for a volume that still has its PV, which is Released under Retain.
func ForReleased(c inventory.Cluster, v inventory.Record, pv *corev1.PersistentVolume,
	claim *corev1.PersistentVolumeClaim,
) (*Plan, *MismatchError) {
	p := &Plan{
		Volume: pv.Name, Node: v.Node, Path: v.Path, Size: v.Size, Claim: pvinfo.Claim(pv), CreatesClaim: claim == nil,
		Class: pv.Spec.StorageClassName, Policy: finalPolicy(pv), cluster: c, pv: pv, record: v,
	}
	p.claimAsRecorded(v)
	return p, p.checkFit(claim)
}

// Unfinished reports whether a PV is one of ForRecord's that was interrupted. The same plan finishes it.
func Unfinished(pv *corev1.PersistentVolume) bool {
	return pv.Annotations[v1alpha1.RecoveredAnnotation] != "" && pv.Annotations[v1alpha1.PendingPolicyAnnotation] != ""
}

// asRecorded gives the new PV and claim what the node has noted of the old ones.
func (p *Plan) asRecorded(v inventory.Record) {
	if v.Binding == nil {
		return
	}
	spec := &p.pv.Spec
	spec.StorageClassName, spec.MountOptions = v.Binding.Class, v.Binding.MountOptions
	spec.AccessModes = asAccessModes(v.Binding.AccessModes)
	p.claimAsRecorded(v)
}

func (p *Plan) claimAsRecorded(v inventory.Record) {
	p.request = v.Requested
	if v.Binding != nil && p.Claim == v.Claim { // a claim of another name is no part of the old workload
		p.labels, p.annotations = v.Binding.Labels, v.Binding.Annotations
	}
}

// CreatePV gives a PV of a class to a volume that its node has just made, and reserves it for the claim that the volume
// names. PlanRebind takes it from there. A dry run tries the claim as well.
func CreatePV(ctx context.Context, c inventory.Cluster, v inventory.Record, class *storagev1.StorageClass,
	modes []string, dryRun ...string,
) error {
	p := &Plan{Volume: v.Name, Claim: v.Claim, cluster: c, pv: newPV(v)}
	p.pv.Spec.AccessModes = writersFirst(asAccessModes(modes))
	delete(p.pv.Annotations, v1alpha1.RestoredAnnotation)
	p.pv.Spec.StorageClassName, p.pv.Spec.MountOptions = class.Name, class.MountOptions
	p.pv.Spec.PersistentVolumeReclaimPolicy = policyOf(class)
	p.reserve(p.pv)
	if len(dryRun) > 0 {
		if err := p.createClaim(ctx, dryRun...); err != nil {
			return err
		}
	}
	return p.createPV(ctx, dryRun...)
}

func (p *Plan) createPV(ctx context.Context, dryRun ...string) error {
	_, err := p.cluster.Kube.CoreV1().PersistentVolumes().Create(ctx, p.pv, metav1.CreateOptions{DryRun: dryRun})
	if err != nil {
		return fmt.Errorf("PV %s cannot be made: %w", p.Volume, err)
	}
	return nil
}

func policyOf(class *storagev1.StorageClass) corev1.PersistentVolumeReclaimPolicy {
	return ptr.Deref(class.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete)
}

// DefaultAccess is the access mode of a claim for which none is known.
func DefaultAccess(shared bool) corev1.PersistentVolumeAccessMode {
	if shared {
		return corev1.ReadWriteMany
	}
	return corev1.ReadWriteOnce
}

func asAccessModes(names []string) (modes []corev1.PersistentVolumeAccessMode) {
	for _, name := range names {
		modes = append(modes, corev1.PersistentVolumeAccessMode(name))
	}
	return modes
}

func newPV(v inventory.Record) *corev1.PersistentVolume {
	mode := corev1.PersistentVolumeFilesystem
	if v.Block {
		mode = corev1.PersistentVolumeBlock
	}
	var affinity *corev1.VolumeNodeAffinity
	if !v.ID.Shared() {
		affinity = pvinfo.Affinity(v.Node)
	}
	return &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name: v.Name,
			Annotations: map[string]string{
				"pv.kubernetes.io/provisioned-by": volume.DriverName, v1alpha1.RestoredAnnotation: "true",
			},
		},
		Spec: corev1.PersistentVolumeSpec{
			Capacity:                      storage(v.Size),
			AccessModes:                   []corev1.PersistentVolumeAccessMode{DefaultAccess(v.ID.Shared())},
			VolumeMode:                    &mode,
			NodeAffinity:                  affinity,
			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimRetain,
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
				Driver: volume.DriverName, VolumeHandle: string(v.ID),
				VolumeAttributes: map[string]string{"path": v.Path, "backend": string(v.Backend)},
			}},
		},
	}
}

// writersFirst keeps a volume writable: the kubelet mounts by a PV's first access mode.
func writersFirst(modes []corev1.PersistentVolumeAccessMode) []corev1.PersistentVolumeAccessMode {
	ordered := slices.DeleteFunc(slices.Clone(modes), func(m corev1.PersistentVolumeAccessMode) bool {
		return m == corev1.ReadOnlyMany
	})
	if len(ordered) < len(modes) {
		ordered = append(ordered, corev1.ReadOnlyMany)
	}
	return ordered
}

func storage(bytes int64) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(bytes, resource.BinarySI)}
}
