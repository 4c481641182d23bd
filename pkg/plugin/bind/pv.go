package bind

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const recoveredMark = volume.DriverName + "/recovered"

// ForRecord plans the PV and the claim that the record of a volume with no PV describes. It reads nothing:
// claim is that claim if it exists, and the error says why it does not fit.
func ForRecord(
	c inventory.Cluster, v inventory.Record, claim *corev1.PersistentVolumeClaim, classes []storagev1.StorageClass,
) (*Plan, error) {
	v.Name = v.PVName()
	p := &Plan{
		Volume: v.Name, Node: v.Node, Path: v.Path, Size: v.Size, Claim: v.Claim, CreatesClaim: claim == nil,
		Policy: corev1.PersistentVolumeReclaimRetain, cluster: c, pv: newPV(v, corev1.ReadWriteOnce), restore: true,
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
	p.pv.Annotations[recoveredMark] = "true"
	p.reserve(p.pv)
	if p.Class = spec.StorageClassName; claim == nil {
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
) (*Plan, error) {
	p := &Plan{
		Volume: pv.Name, Node: v.Node, Path: v.Path, Size: v.Size, Claim: pvinfo.Claim(pv), CreatesClaim: claim == nil,
		Class: pv.Spec.StorageClassName, Policy: lastingPolicy(pv), cluster: c, pv: pv,
	}
	if p.claimAsRecorded(v); claim == nil {
		return p, nil
	}
	return p, p.checkFit(claim)
}

// Unfinished reports whether a PV is one of ForRecord's that was interrupted. The same plan finishes it.
func Unfinished(pv *corev1.PersistentVolume) bool {
	return pv.Annotations[recoveredMark] != "" && pv.Annotations[pendingPolicy] != ""
}

// asRecorded gives the new PV and claim what the node has noted of the old ones.
func (p *Plan) asRecorded(v inventory.Record) {
	if v.Binding == nil {
		return
	}
	spec := &p.pv.Spec
	spec.StorageClassName, spec.MountOptions, spec.AccessModes = v.Binding.Class, v.Binding.MountOptions, nil
	for _, mode := range v.Binding.AccessModes {
		spec.AccessModes = append(spec.AccessModes, corev1.PersistentVolumeAccessMode(mode))
	}
	p.claimAsRecorded(v)
}

func (p *Plan) claimAsRecorded(v inventory.Record) {
	p.request = v.Requested
	if v.Binding != nil && p.Claim == v.Claim { // under another name they would pass it off as part of the old workload
		p.labels, p.annotations = v.Binding.Labels, v.Binding.Annotations
	}
}
