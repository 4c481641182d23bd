// Package nodeapi is the JSON that a node's admin socket serves and its subcommands print. It builds on every system.
// Fields may be added, and are never renamed or removed.
package nodeapi

import (
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// The states of a Disk.
const (
	DiskOnline   = "online"
	DiskDraining = "draining" // no longer configured: it serves its volumes and gets no new ones
	DiskOffline  = "offline"
	DiskUnfit    = "unfit" // not to be trusted with data: it serves its volumes and gets no new ones
)

// Disk is one of a node's disks.
type Disk struct {
	Path      string        `json:"path"`
	ID        volume.DiskID `json:"id,omitempty"`
	State     string        `json:"state"`
	Size      int64         `json:"sizeBytes"`
	Free      int64         `json:"freeBytes"`
	Reserved  int64         `json:"reservedBytes"`
	Room      int64         `json:"roomBytes"`               // that hard volumes may still reserve
	KeptFree  int64         `json:"keptFreeBytes,omitempty"` // that Room leaves out
	Trashed   int64         `json:"trashedBytes"`
	Snapshots int64         `json:"snapshotBytes"`
	Volumes   int           `json:"volumes"`
	Purges    int           `json:"pendingPurges"`
	Problems  []string      `json:"problems,omitempty"`
	// the one of the Problems that makes it unfit, even while it is offline
	Unfit string `json:"unfit,omitempty"`
	// LastNode is the node that used an offline disk last, if it waits for a person to say that it is no copy.
	LastNode string `json:"lastNode,omitempty"`
}

// Volume is one of a node's volumes.
type Volume struct {
	ID         volume.ID      `json:"id"`
	Name       string         `json:"name"`
	Claim      volume.Claim   `json:"claim,omitzero"`
	Disk       string         `json:"disk"`
	Path       string         `json:"path"`
	Backend    volume.Backend `json:"backend"`
	Block      bool           `json:"block,omitempty"`
	FSType     string         `json:"fsType,omitempty"`
	Adopted    bool           `json:"adopted,omitempty"` // it was local-path's
	Source     volume.ID      `json:"source,omitempty"`  // the volume or snapshot that it was copied from
	Size       int64          `json:"sizeBytes"`
	Requested  int64          `json:"requestedBytes,omitempty"` // by its claim, if that was rounded up
	Used       int64          `json:"usedBytes"`
	UsedInodes int64          `json:"usedInodes"`
	Unmeasured bool           `json:"unmeasured,omitempty"` // the use is not known yet
	Since      time.Time      `json:"since"`                // when it became ready or, in the trash, was deleted
	Problem    string         `json:"problem,omitempty"`    // why it cannot be mounted
	Risk       string         `json:"risk,omitempty"`       // why its disk is unfit
	Unreserved string         `json:"unreserved,omitempty"` // why its disk no longer keeps the room of its hard size

	Parameters map[string]string `json:"parameters,omitempty"` // of its class
	Moving     volume.State      `json:"moving,omitempty"`     // fenced, incoming or arrived, during a move
	Binding    *volume.Binding   `json:"binding,omitempty"`

	SnapshotBinding *volume.SnapshotBinding `json:"snapshotBinding,omitempty"`
	// Each is nil if the volume neither has any nor is to get any.
	Backups   *Scheduled `json:"backups,omitempty"`
	Snapshots *Scheduled `json:"scheduledSnapshots,omitempty"`

	// Standby is nil for a volume that neither has one nor is one.
	Standby *Standby `json:"standby,omitempty"`
	// AcceptedFrom is the node from which a person has said that its disk came.
	AcceptedFrom string `json:"acceptedFrom,omitempty"`
}

// PVName is the name of the PV that the volume last had. That is its own name, unless someone gave it another PV.
func (v Volume) PVName() string {
	if v.Binding != nil && v.Binding.VolumeName != "" {
		return v.Binding.VolumeName
	}
	return v.Name
}

// Inventory is what lies on a node's online disks.
type Inventory struct {
	Volumes   []Volume `json:"volumes"`
	Snapshots []Volume `json:"snapshots,omitempty"`
	// Arriving are the incoming and arrived copies of moves. A fenced source is among the Volumes.
	Arriving []Volume `json:"arriving,omitempty"`
	// Standbys are the copies that this node keeps of other nodes' volumes. Each one's Source is its primary.
	Standbys []Volume `json:"standbys,omitempty"`
	// Strays are the paths that belong to no volume.
	Strays []string `json:"strays,omitempty"`
}

// Trashed is a deleted volume whose class keeps its data. Path is where it was.
type Trashed struct {
	Volume
	Expires time.Time `json:"expires,omitzero"` // zero is never
	Spare   bool      `json:"spare,omitempty"`  // a move has left it, so it lacks what was written since
	// Diverged is set for a volume whose place a failover has taken. It may hold writes that no other copy has.
	Diverged bool `json:"diverged,omitempty"`
	// Replaced is set for data whose place a revert or a restore has taken.
	Replaced *volume.Replaced `json:"replaced,omitempty"`
}

// Assignment says which claim a volume is for.
type Assignment struct {
	ID    volume.ID    `json:"id"`
	Claim volume.Claim `json:"claim"`
}

// Adoption asks a node to record an existing directory as a soft volume. Nothing in the directory changes.
// Repeating it gives the same volume.
type Adoption struct {
	Name  string       `json:"name"` // of the PV
	Claim volume.Claim `json:"claim,omitzero"`
	Size  int64        `json:"sizeBytes"`
	Path  string       `json:"path"`
	// Bases are the node's paths in local-path's configuration. Path must be under one of them or under one of the
	// node's disks.
	Bases []string `json:"bases,omitempty"`
	// MixedAccess is set for a PV with ReadOnlyMany beside a writing access mode.
	MixedAccess bool `json:"mixedAccess,omitempty"`
	// Archive makes a deletion keep the data in the trash, as the class parameter archiveOnDelete does.
	Archive bool `json:"archive,omitempty"`
	// IgnoreFSGroup is set for a hostPath PV.
	IgnoreFSGroup bool `json:"ignoreFSGroup,omitempty"`
	// Shared says that one of the Bases is a share, which must be in the driver's configuration but for a dry run.
	Shared bool `json:"shared,omitempty"`
	DryRun bool `json:"dryRun,omitempty"`
}

// AdoptionRevision rises with each field of Adoption that a node must not pass over.
const AdoptionRevision = 2

// Adopted answers an Adoption.
type Adopted struct {
	Revision int    `json:"revision,omitempty"` // the node's AdoptionRevision, unless it refuses
	Volume   Volume `json:"volume,omitzero"`    // in a dry run it has no id, unless it was adopted before
	Refusal  string `json:"refusal,omitempty"`
	Unfit    bool   `json:"unfit,omitempty"` // the refusal is that of an unfit disk
}
