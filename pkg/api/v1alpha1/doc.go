// Package v1alpha1 is what the driver stores in Kubernetes: its custom resources, and the keys of its labels,
// annotations and finalizers. All of it is a stored format: add to it, and change nothing.
//
// The resources are operations and status. None stands for a volume, since the disks record those.
// `make manifests` writes the CRDs and the deep copies from the types here.
//
// +groupName=localpath.csi
// +kubebuilder:object:generate=true
package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// GroupVersion is that of every resource here.
var GroupVersion = schema.GroupVersion{Group: volume.DriverName, Version: "v1alpha1"}

// AddToScheme registers the resources.
func AddToScheme(scheme *runtime.Scheme) error {
	scheme.AddKnownTypes(GroupVersion, &VolumeMove{}, &VolumeMoveList{}, &VolumeReplacement{},
		&VolumeReplacementList{}, &LocalPathNode{}, &LocalPathNodeList{})
	metav1.AddToGroupVersion(scheme, GroupVersion)
	return nil
}

// Condition is the condition of this type, for meta.SetStatusCondition.
func Condition(conditionType string, holds bool, reason, message string) metav1.Condition {
	status := metav1.ConditionFalse
	if holds {
		status = metav1.ConditionTrue
	}
	return metav1.Condition{Type: conditionType, Status: status, Reason: reason, Message: message}
}
