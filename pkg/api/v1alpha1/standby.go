package v1alpha1

import (
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// The times of a failover. Each node measures them by its own monotonic clock.
const (
	// PingInterval is how often a primary calls its standby.
	PingInterval = 2 * time.Second
	// QuietAfter is how long a standby must not have heard its primary before it can be promoted.
	QuietAfter = 3 * PingInterval
	// PermitLength is how long a primary under "failover: auto" lets its pods write after its last proof that it
	// still is the primary.
	PermitLength = 40 * time.Second
	// ExpiredAfter is how long a standby must have had no sign of life to be sure that the permit has run out.
	ExpiredAfter = PermitLength + 15*time.Second
)

// Assignment is the JSON of StandbyAnnotation. Only the controller writes it.
//
// +kubebuilder:object:generate=false
type Assignment struct {
	// Volume is the PV's volume when this was written. For any other the assignment only says where a copy lies.
	Volume volume.ID `json:"volume"`
	// Node has the standby. It is empty if none can, and Problem then says why.
	Node    string `json:"node,omitempty"`
	Problem string `json:"problem,omitempty"`
	// Token is random, the same in a group, and new whenever Node is.
	Token string `json:"token,omitempty"`
	// Group names the PVs that share each instant, in order and with this one.
	Group []string `json:"group,omitempty"`
	// The strictest that a claim of the group asks for.
	AgeSeconds int64 `json:"ageSeconds"`
	// Auto has the primary stop its pods when it is cut off.
	Auto bool `json:"auto,omitempty"`
}

// Age is the greatest age that the copy should have.
func (a Assignment) Age() time.Duration { return time.Duration(a.AgeSeconds) * time.Second }

// StandbyReport is what a node says of a standby that is assigned to it. It does not change while rounds go well.
type StandbyReport struct {
	// Of the assignment.
	Source volume.ID `json:"source"`
	Token  string    `json:"token"`
	// It has a whole generation that was sent under that assignment.
	Whole bool `json:"whole,omitempty"`
	// Why this node cannot keep the copy, as for a lack of room. Another node should be tried.
	Refusal string `json:"refusal,omitempty"`

	// It does not hear the primary. Only then are the fields below set.
	Quiet bool `json:"quiet,omitempty"`
	// The primary stops its own pods when it is cut off, and has been silent for so long that it must have.
	Expired bool `json:"expired,omitempty"`
	// The instant that the copy holds. It is the same in a group, unless that has no whole generation in common.
	Instant metav1.Time `json:"instant,omitzero"`
	// From that instant to the primary's last sign of life.
	LossSeconds int64 `json:"lossSeconds,omitempty"`
}

// FailoverCause says why volumes get other content on another node.
//
// +kubebuilder:validation:Enum=Tainted;Deleted;Silent;NotReady;DiskLost;Drained;Requested
type FailoverCause string

const (
	CauseTainted   FailoverCause = "Tainted"   // as out of service
	CauseDeleted   FailoverCause = "Deleted"   // the Node, and it has not come back
	CauseSilent    FailoverCause = "Silent"    // under "failover: auto"; the standby checks that again
	CauseNotReady  FailoverCause = "NotReady"  // for longer than nodeLossAfter
	CauseDiskLost  FailoverCause = "DiskLost"  // the node runs without the volume's disk
	CauseDrained   FailoverCause = "Drained"   // under "onDrain: recreate"
	CauseRequested FailoverCause = "Requested" // by a person, who vouches that a node which is not Ready is off
)

// Content says what a move's destination fills a volume from. Without one that is a stream from the source.
//
// +kubebuilder:validation:Enum=Standby;Backup;Empty
type Content string

const (
	ContentStandby Content = "Standby" // without a failover, after a last round
	ContentBackup  Content = "Backup"
	ContentEmpty   Content = "Empty"
)
