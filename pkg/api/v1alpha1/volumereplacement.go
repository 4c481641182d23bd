package v1alpha1

import (
	"encoding/json"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// VolumeReplacement replaces the PV of its name with another, under the same claim. It is also the lock on that PV,
// and goes once the work is done. The kubectl plugin and moves make these.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name=Operation,type=string,JSONPath=.spec.operation
// +kubebuilder:printcolumn:name=Claim,type=string,JSONPath=.spec.old.spec.claimRef.name
// +kubebuilder:printcolumn:name=Phase,type=string,JSONPath=.status.phase
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=.metadata.creationTimestamp
type VolumeReplacement struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`

	Spec VolumeReplacementSpec `json:"spec"`
	// +kubebuilder:default={phase: Requested}
	Status VolumeReplacementStatus `json:"status,omitzero"`
}

// VolumeReplacementList is a list of them.
//
// +kubebuilder:object:root=true
type VolumeReplacementList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitzero"`

	Items []VolumeReplacement `json:"items"`
}

// Operation says why a PV is replaced.
type Operation string

// Only in a Move does anything come between the removal of the old PV and the creation of the new one.
const (
	OperationAdopt   Operation = "adopt"
	OperationUndo    Operation = "undo"    // of an adoption
	OperationRecover Operation = "recover" // the PV follows its disk to another node
	OperationMove    Operation = "move"
)

// VolumeReplacementSpec holds both PVs. From the removal of one to the creation of the other, nothing else does.
type VolumeReplacementSpec struct {
	Operation Operation `json:"operation"`
	// The ID of the VolumeMove that drives it.
	Move string `json:"move,omitempty"`
	// The old PV's node is lost.
	NodeLost bool `json:"nodeLost,omitempty"`
	// +kubebuilder:validation:Schemaless
	// +kubebuilder:validation:Type=object
	// +kubebuilder:pruning:PreserveUnknownFields
	Old *corev1.PersistentVolume `json:"old"`
	// +kubebuilder:validation:Schemaless
	// +kubebuilder:validation:Type=object
	// +kubebuilder:pruning:PreserveUnknownFields
	New *corev1.PersistentVolume `json:"new"`
}

// UnmarshalJSON empties PVs that it cannot read. The schema does not check them, and one error would fail a whole list.
func (s *VolumeReplacementSpec) UnmarshalJSON(text []byte) error {
	type fields VolumeReplacementSpec
	if json.Unmarshal(text, (*fields)(s)) != nil {
		s.Old, s.New = &corev1.PersistentVolume{}, &corev1.PersistentVolume{}
	}
	return nil
}

// ReplacementPhase is written before the step that it names.
type ReplacementPhase string

// The phases in their order.
const (
	ReplacementRequested ReplacementPhase = "Requested"
	ReplacementRemoving  ReplacementPhase = "Removing" // from here on, a missing PV is the controller's doing
	ReplacementCreating  ReplacementPhase = "Creating"
	ReplacementRefused   ReplacementPhase = "Refused" // the old PV, if there is one, stands
)

// VolumeReplacementStatus is the controller's record of a replacement.
type VolumeReplacementStatus struct {
	// Failed, whose message says why it was refused.
	// +listType=map
	// +listMapKey=type
	Conditions []metav1.Condition `json:"conditions,omitempty"`

	Phase ReplacementPhase `json:"phase,omitempty"`
}

// Active reports whether the controller has yet to finish or refuse the replacement.
func (r *VolumeReplacement) Active() bool { return r.Status.Phase != ReplacementRefused }
