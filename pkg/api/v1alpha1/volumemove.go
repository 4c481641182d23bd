package v1alpha1

import (
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// VolumeMove moves volumes from one node to another, together. Their claims keep their names.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name=Claims,type=string,JSONPath=.status.claims
// +kubebuilder:printcolumn:name=From,type=string,JSONPath=.status.from
// +kubebuilder:printcolumn:name=To,type=string,JSONPath=.spec.to
// +kubebuilder:printcolumn:name=Phase,type=string,JSONPath=.status.phase
// +kubebuilder:printcolumn:name=Progress,type=string,JSONPath=.status.progress
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=.metadata.creationTimestamp
// +kubebuilder:printcolumn:name=Failover,type=string,priority=1,JSONPath=.spec.failover
// +kubebuilder:printcolumn:name=Message,type=string,priority=1,JSONPath=.status.conditions[0].message
type VolumeMove struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`

	Spec   VolumeMoveSpec   `json:"spec"`
	Status VolumeMoveStatus `json:"status,omitzero"`
}

// VolumeMoveList is a list of them.
//
// +kubebuilder:object:root=true
type VolumeMoveList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitzero"`

	Items []VolumeMove `json:"items"`
}

// VolumeMoveSpec says what moves, and where to.
//
// +kubebuilder:validation:XValidation:rule="has(self.claims) != has(self.plan)",message="give spec.claims, and no plan"
// +kubebuilder:validation:XValidation:rule="self.to == oldSelf.to",message="spec.to is fixed: make a new move"
type VolumeMoveSpec struct {
	// The claims to move. The other claims of their pods come along.
	// +kubebuilder:validation:MinItems=1
	// +kubebuilder:validation:MaxItems=64
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="spec.claims is fixed: make a new move"
	Claims []volume.Claim `json:"claims,omitempty"`
	// The exact volumes to move, which the kubectl plugin gives in place of claims.
	Plan *MovePlan `json:"plan,omitempty"`
	// Makes the move a failover, which takes nothing from the source. Each volume of the plan then has a content.
	Failover FailoverCause `json:"failover,omitempty"`
	// In a failover, the most that a standby may have lost. Without it any whole copy will do.
	MaxLossSeconds *int64 `json:"maxLossSeconds,omitempty"`
	// The name of the node to move to.
	// +kubebuilder:validation:MinLength=1
	To string `json:"to"`
	// The most to send in a second while the pods run. It may be changed; 0 is no limit.
	// +kubebuilder:validation:Minimum=0
	BytesPerSecond int64 `json:"bytesPerSecond,omitempty"`
	// Also stop pods that nothing would make again.
	Force bool `json:"force,omitempty"`
	// Undo the move, unless it is committed.
	Cancel bool `json:"cancel,omitempty"`
	// When someone last asked to revert a committed move whose destination is lost, with six decimals.
	// +kubebuilder:validation:Type=string
	// +kubebuilder:validation:Pattern=`^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z$`
	RevertRequested metav1.MicroTime `json:"revertRequested,omitzero"`
	// How long the move is kept once it has ended. By default it stays until it is deleted.
	// +kubebuilder:validation:Minimum=0
	// +kubebuilder:validation:Maximum=2147483647
	TTLSecondsAfterFinished *int32 `json:"ttlSecondsAfterFinished,omitempty"`
}

// MovePlan is volumes that leave one node together.
type MovePlan struct {
	From string `json:"from"`
	// +kubebuilder:validation:MinItems=1
	// +kubebuilder:validation:MaxItems=64
	Volumes []MoveVolume `json:"volumes"`
}

// MoveVolume is one PV of a move, as it was when the move was planned.
type MoveVolume struct {
	PV     string       `json:"pv"`
	UID    types.UID    `json:"uid"`
	Source volume.ID    `json:"source"`
	Claim  volume.Claim `json:"claim,omitzero"`
	// Empty unless the PV was bound.
	ClaimUID types.UID `json:"claimUID,omitempty"`
	// The controller sets it to Standby if the destination has one.
	Content Content `json:"content,omitempty"`
	// Of the assignment, with the content Standby.
	Token string `json:"token,omitempty"`
	// The volume on the destination. The controller writes it together with the phase Committed.
	Copy Location `json:"copy,omitzero"`
	// The volume on the source. The controller writes it together with the phase Reverting.
	Origin Location `json:"origin,omitzero"`
}

// Location is what a PV needs to know of a volume.
type Location struct {
	ID      volume.ID      `json:"id"`
	Path    string         `json:"path"`
	Backend volume.Backend `json:"backend"`
}

// MovePhase is written before the steps that it names, and never goes back.
type MovePhase string

// The phases in their order. Undoing can follow any phase before Committed, or Reverting.
const (
	MoveStarting  MovePhase = "Starting"  // the controller locks the PVs
	MoveCopying   MovePhase = "Copying"   // while the pods run
	MovePromoting MovePhase = "Promoting" // in a failover, in place of Copying; it has no Stopping
	MoveFencing   MovePhase = "Fencing"   // the source takes no new mount
	MoveStopping  MovePhase = "Stopping"  // the pods are evicted, and the last changes sent
	MoveCommitted MovePhase = "Committed" // the claims are bound on the destination, and the pods start
	MoveCleaning  MovePhase = "Cleaning"  // the old copies go to the trash
	MoveReverting MovePhase = "Reverting" // the destination is lost, and the claims are bound on the source again
	MoveUndoing   MovePhase = "Undoing"
	MoveEnded     MovePhase = "Ended"
)

// Undoable reports whether a move in this phase can still be cancelled.
func (p MovePhase) Undoable() bool {
	return slices.Contains([]MovePhase{"", MoveStarting, MoveCopying, MovePromoting, MoveFencing, MoveStopping}, p)
}

// The types of conditions.
const (
	ConditionComplete  = "Complete"
	ConditionFailed    = "Failed"
	ConditionCommitted = "Committed"
	ConditionReady     = "Ready"
)

// VolumeMoveStatus is the controller's record of a move. Nodes act on it.
type VolumeMoveStatus struct {
	// Complete, Failed and Committed.
	// +listType=map
	// +listMapKey=type
	Conditions []metav1.Condition `json:"conditions,omitempty"`

	Phase MovePhase `json:"phase,omitempty"`
	// When the move entered its phase.
	Since metav1.MicroTime `json:"since,omitzero"`
	// The phase that Undoing followed.
	UndoneIn MovePhase `json:"undoneIn,omitempty"`
	// Why the volumes do not move.
	Reason string `json:"reason,omitempty"`

	From    string       `json:"from,omitempty"`
	Volumes []MoveVolume `json:"volumes,omitempty"`

	// The pods that were on the source when it was fenced. No other can have a mount.
	Pods []types.UID `json:"pods,omitempty"`
	// All of those pods have ended.
	PodsStopped bool `json:"podsStopped,omitempty"`
	// When the first of them that will be made again was evicted.
	Evicted metav1.MicroTime `json:"evicted,omitzero"`
	// When a pod was seen running on the destination.
	Resumed metav1.MicroTime `json:"resumed,omitzero"`
	// The spec's revertRequested, once the destination has outlived that request.
	RevertDeclined metav1.MicroTime `json:"revertDeclined,omitzero"`

	// In a failover, from the commit on: the instant of the oldest content, and the most that a standby has lost.
	Instant     metav1.Time `json:"instant,omitzero"`
	LossSeconds int64       `json:"lossSeconds,omitempty"`

	// Bytes of the first pass that have been sent.
	CopiedBytes int64 `json:"copiedBytes,omitempty"`
	TotalBytes  int64 `json:"totalBytes,omitempty"`
	// What the move waits for, as in "for pod shop/db-0 to stop".
	Waiting string `json:"waiting,omitempty"`
	// What an ended move has left for a node that is away.
	Note     string `json:"note,omitempty"`
	Claims   string `json:"claims,omitempty"`
	Progress string `json:"progress,omitempty"`
}

// ID tells a move from every other, also from a later one of its name. Records on the disks hold it.
func (m *VolumeMove) ID() string {
	if Imported(m) { // its name was random
		return m.Name
	}
	return m.Name + "@" + string(m.UID)
}

// Key names one volume of a move, in the nodes' reports and in the record of its copy.
func (m *VolumeMove) Key(v MoveVolume) string { return m.ID() + "/" + v.PV }

// MoveName gives the name of the move that an ID or a Key belongs to.
func MoveName(key string) string {
	id, _, _ := strings.Cut(key, "/")
	name, _, _ := strings.Cut(id, "@")
	return name
}

// Imported reports whether an object has the ImportedAnnotation.
func Imported(object metav1.Object) bool { return object.GetAnnotations()[ImportedAnnotation] != "" }

// Active reports whether a move says what the nodes do with its volumes. A volume has at most one active move.
func (s *VolumeMoveStatus) Active() bool {
	return s.Phase != "" && s.Phase != MoveStarting && s.UndoneIn != MoveStarting && s.Phase != MoveEnded
}

// Committed reports whether a move has reached its commit, and so may have replaced its PVs.
func (s *VolumeMoveStatus) Committed() bool { return len(s.Volumes) > 0 && s.Volumes[0].Copy.ID != "" }

// Enter sets the next phase.
func (s *VolumeMoveStatus) Enter(next MovePhase) {
	s.Phase, s.Since, s.Waiting = next, metav1.NowMicro(), ""
}

// Undo turns back a move whose phase is Undoable or Reverting.
func (s *VolumeMoveStatus) Undo(reason string) {
	s.UndoneIn, s.Reason = s.Phase, reason
	s.Enter(MoveUndoing)
}
