package v1alpha1

import (
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// LocalPathNode is what the driver on the node of its name tells the cluster. Only that driver writes it.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name=Ready,type=string,JSONPath=.status.conditions[0].status
// +kubebuilder:printcolumn:name=Version,type=string,JSONPath=.status.version
// +kubebuilder:printcolumn:name=Disks,type=string,JSONPath=.status.disksOnline
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=.metadata.creationTimestamp
type LocalPathNode struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`

	Status LocalPathNodeStatus `json:"status,omitzero"`
}

// LocalPathNodeList is a list of them.
//
// +kubebuilder:object:root=true
type LocalPathNodeList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitzero"`

	Items []LocalPathNode `json:"items"`
}

// LocalPathNodeStatus is as the driver last wrote it, which may have been before the node went down.
type LocalPathNodeStatus struct {
	// Ready, if some disk takes new volumes.
	// +listType=map
	// +listMapKey=type
	Conditions []metav1.Condition `json:"conditions,omitempty"`

	Version string `json:"version,omitempty"`
	// The driver's pod.
	Pod string `json:"pod,omitempty"`
	// The fingerprint of the key with which that pod talks to other nodes.
	TransferKey string `json:"transferKey,omitempty"`

	Disks       []DiskStatus `json:"disks,omitempty"`
	DisksOnline string       `json:"disksOnline,omitempty"`
	KeptData    *KeptData    `json:"keptData,omitempty"`
	// Each sharedFileSystemPath. One that is offline has an id if the node has had it before.
	Shares []DiskStatus `json:"shares,omitempty"`

	// The standbys that are assigned to the node, by their PV.
	Standbys map[string]StandbyReport `json:"standbys,omitempty"`
	// The volumes whose pods the node stops when it is cut off.
	Guarded []volume.ID `json:"guarded,omitempty"`
	// The node's part in moves, by the move's ID and the PV.
	Moves map[string]MoveReport `json:"moves,omitempty"`
	// Renewed only while the node takes part in a move, so that the controller notices a dead driver in seconds.
	// +kubebuilder:validation:Type=string
	// +kubebuilder:validation:Pattern=`^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z$`
	MoveHeartbeat metav1.MicroTime `json:"moveHeartbeat,omitzero"`
}

// LacksShare reports whether one of the node's shares is offline.
func (s *LocalPathNodeStatus) LacksShare() bool {
	return slices.ContainsFunc(s.Shares, func(share DiskStatus) bool { return share.State == nodeapi.DiskOffline })
}

// MoveHeartbeatInterval is the longest time between two values of MoveHeartbeat.
const MoveHeartbeatInterval = 3 * time.Second

// DiskStatus is one of the node's disks or shares.
type DiskStatus struct {
	Path string        `json:"path"`
	ID   volume.DiskID `json:"id,omitempty"`
	// online, draining, offline or unfit.
	State string `json:"state"`
}

// KeptData lets other nodes keep a claim from starting empty while this one has its data.
type KeptData struct {
	// For each disk, the sorted digests of the claims that must not start empty.
	Claims map[volume.DiskID][]string `json:"claims,omitempty"`
	// For each disk that is online, whether it has volumes.
	Disks map[volume.DiskID]bool `json:"disks,omitempty"`
	// The cluster or the driver is new, and the node has yet to hear from all others.
	Joining bool `json:"joining,omitempty"`
	// While joining, the disks that had volumes in the node's last cluster.
	Awaited []volume.DiskID `json:"awaited,omitempty"`
	// While joining, the path of a disk that stays offline until a person has said that it is no copy.
	Unaccepted string `json:"unaccepted,omitempty"`
}

// MoveReport is what a node says of one volume of a move. Its fenced, arrived and done stay true until the move says
// otherwise, so the controller may act on an old report.
type MoveReport struct {
	// How far the source's stream is, while it has one.
	Stage  MoveStage `json:"stage,omitempty"`
	Bytes  int64     `json:"bytes,omitempty"`
	Total  int64     `json:"total,omitempty"`
	Fenced bool      `json:"fenced,omitempty"`
	// What keeps the source from its last pass, when no mount of the driver's does.
	Holder string `json:"holder,omitempty"`
	// The source, for as long as it waits for its copy to be in service.
	Kept Location `json:"kept,omitzero"`
	// The copy, once it is whole and synced.
	Arrived Location `json:"arrived,omitzero"`
	// With that, in a failover: the instant that the copy holds, and for a standby its StandbyReport.LossSeconds.
	Instant     metav1.Time `json:"instant,omitzero"`
	LossSeconds int64       `json:"lossSeconds,omitempty"`
	// A phase from the commit on, once the node has taken its step of it.
	Done MovePhase `json:"done,omitempty"`
	// Why the last try failed.
	Error string `json:"error,omitempty"`
	// More tries will not help.
	Permanent bool `json:"permanent,omitempty"`
}

// DiffersFrom leaves out the count of bytes and the instant, on which no step waits.
func (r MoveReport) DiffersFrom(other MoveReport) bool {
	other.Bytes, other.Instant = r.Bytes, r.Instant
	return r != other
}

// MoveStage is how far a stream is.
type MoveStage string

// The stages in their order.
const (
	StageCopying   MoveStage = "copying"
	StageVerifying MoveStage = "verifying"
	StageCaughtUp  MoveStage = "caught-up"
	StageLastPass  MoveStage = "last-pass"
)
