// Package explain says why a claim, pod, StatefulSet or PV is stuck, and what to do. It only reads.
// What the user may not read is noted and worked around, from the events of their own namespace.
//
// A check goes by objects where it can. Events and conditions have only their text, so the checks on those match words.
// A check that gives a bool reports whether it has added a Finding.
package explain

import "github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"

// Report is the answer about one object. Its JSON is the plugin's output: add fields and reasons, never change them.
type Report struct {
	Kind      string    `json:"kind"`
	Namespace string    `json:"namespace,omitempty"`
	Name      string    `json:"name"`
	Status    string    `json:"status"`
	Findings  []Finding `json:"findings"`  // none if nothing is known to be wrong
	Volumes   []Chain   `json:"volumes"`   // one for each bound claim
	Unchecked []string  `json:"unchecked"` // what could not be read, and why
}

// Finding is one thing that stands in the way. Only its Reason is meant for programs.
type Finding struct {
	Reason  Reason   `json:"reason"`
	Cause   string   `json:"cause"`
	Details []string `json:"details,omitempty"`
	Remedy  string   `json:"remedy"`
	Command string   `json:"command,omitempty"` // that goes with the remedy
}

// Chain leads from pods to their data. What is not known is empty.
type Chain struct {
	Mounts  []Mount `json:"mounts"`
	Claim   string  `json:"claim,omitempty"`
	Class   string  `json:"storageClass,omitempty"`
	Volume  string  `json:"volume"`
	Policy  string  `json:"reclaimPolicy,omitempty"`
	Node    string  `json:"node,omitempty"`
	Disk    string  `json:"disk,omitempty"`
	Path    string  `json:"path,omitempty"`
	Backend string  `json:"backend,omitempty"`
	Size    int64   `json:"sizeBytes"`
	Used    *int64  `json:"usedBytes,omitempty"`

	Standby *nodeapi.Standby `json:"standby,omitempty"`
	// MountedOn are the nodes that have a shared volume mounted. It has no Node, and its Disk is the share.
	MountedOn []string `json:"mountedOn,omitempty"`

	mountable bool // its node has said that it can be mounted
}

// Mount is a pod's use of a claim.
type Mount struct {
	Pod   string   `json:"pod"`
	Phase string   `json:"phase"`
	Paths []string `json:"paths"` // in its containers
}

// Reason names a kind of Finding.
type Reason string

// The reasons for which a claim does not exist or does not bind.
const (
	ClaimMissing   Reason = "ClaimMissing"
	Recoverable    Reason = "Recoverable"
	QuotaExceeded  Reason = "QuotaExceeded"
	NoPod          Reason = "NoPod"
	ClassMissing   Reason = "ClassMissing"
	NoDefaultClass Reason = "NoDefaultClass"
	BadClass       Reason = "BadClass"
	NoRoom         Reason = "NoRoom"
	DiskUnfit      Reason = "DiskUnfit"
	SourceMissing  Reason = "SourceMissing"
	SourceNotReady Reason = "SourceNotReady"
	NoMatchingPV   Reason = "NoMatchingPV"
	NotProvisioned Reason = "NotProvisioned"
	PVMissing      Reason = "PVMissing"
)

// The reasons for which a pod does not start.
const (
	NodeCordoned     Reason = "NodeCordoned"
	NodeTainted      Reason = "NodeTainted"
	NodeNotReady     Reason = "NodeNotReady"
	NodeGone         Reason = "NodeGone"
	NodeExcluded     Reason = "NodeExcluded"
	ClaimsApart      Reason = "ClaimsApart"
	ClaimHeld        Reason = "ClaimHeld"
	NotScheduled     Reason = "NotScheduled"
	PodMissing       Reason = "PodMissing"
	DriverNotRunning Reason = "DriverNotRunning"
	DiskOffline      Reason = "DiskOffline"
	ShareOffline     Reason = "ShareOffline"
	DiskMoved        Reason = "DiskMoved"
	DataMissing      Reason = "DataMissing"
	MountFailed      Reason = "MountFailed"
	SELinuxConflict  Reason = "SELinuxConflict"
	RelabelFailed    Reason = "RelabelFailed"
)

// The reasons for which a claim or a PV stays.
const (
	ClaimInUse   Reason = "ClaimInUse"
	Finalizer    Reason = "Finalizer"
	Released     Reason = "Released"
	DeleteFailed Reason = "DeleteFailed"
)

// DataAtRisk is the reason when a volume works, and is on an unfit disk.
const DataAtRisk Reason = "DataAtRisk"

// The reasons when a volume works, and its backups or scheduled snapshots do not.
const (
	BackupFailed   Reason = "BackupFailed"
	BackupLate     Reason = "BackupLate"
	SnapshotFailed Reason = "SnapshotFailed"
	SnapshotLate   Reason = "SnapshotLate"
)

// The reasons about standbys. With the first three the volume works.
const (
	Unprotected       Reason = "Unprotected"
	StandbyLate       Reason = "StandbyLate"
	InvalidProtection Reason = "InvalidProtection"
	WritersStopped    Reason = "WritersStopped"
	NotFailedOver     Reason = "NotFailedOver"
)

// The reasons about an `adopt --copy` that runs, or has died. With the first the claim works.
const (
	CopyUnfinished Reason = "CopyUnfinished"
	StoppedForCopy Reason = "StoppedForCopy"
)

// The reasons when nothing is wrong, and something is under way.
const (
	Waiting     Reason = "Waiting"
	Moving      Reason = "Moving"
	FailingOver Reason = "FailingOver"
)
