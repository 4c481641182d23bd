package kube

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// VolumeID is the id of a PV's volume, or empty if the PV is not this driver's.
func VolumeID(pv *corev1.PersistentVolume) volume.ID {
	if pv.Spec.CSI == nil || pv.Spec.CSI.Driver != volume.DriverName {
		return ""
	}
	return volume.ID(pv.Spec.CSI.VolumeHandle)
}

// PinnedTo is the volume.TopologyValue of the node that a PV's affinity names, or empty if it names none.
func PinnedTo(pv *corev1.PersistentVolume) string {
	if pv.Spec.NodeAffinity == nil || pv.Spec.NodeAffinity.Required == nil {
		return ""
	}
	for _, term := range pv.Spec.NodeAffinity.Required.NodeSelectorTerms {
		for _, rule := range term.MatchExpressions {
			if rule.Key == volume.TopologyKey && rule.Operator == corev1.NodeSelectorOpIn && len(rule.Values) == 1 {
				return rule.Values[0]
			}
		}
	}
	return ""
}
