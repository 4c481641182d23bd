package nodeapi

import (
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Scheduled says how a volume's backups, or its scheduled snapshots, are going.
type Scheduled struct {
	Schedule string    `json:"schedule"` // "never" if it only has some that a person asked for
	Keep     string    `json:"keep"`
	Last     time.Time `json:"last,omitzero"` // the instant that the last good one holds
	Next     time.Time `json:"next,omitzero"`
	Running  bool      `json:"running,omitempty"`
	Late     bool      `json:"late,omitempty"`
	Problem  string    `json:"problem,omitempty"` // why the last try failed, or why there is none
}

// PointsQuery asks for the backups or scheduled snapshots of claims.
type PointsQuery struct {
	Keeping volume.Keeping `json:"keeping"`
	// For backups, which any node can list. A Claim with no name stands for all of its namespace that the repository
	// has, and an empty one for all of every namespace. The claims need not exist.
	Claim volume.Claim `json:"claim,omitzero"`
	// For snapshots: a volume of this node, or if it is empty all those that match Claim.
	Volume volume.ID `json:"volume,omitempty"`
}

// Points answers a PointsQuery for one claim. A claim with none is left out.
type Points struct {
	Claim   volume.Claim   `json:"claim"`
	Points  []volume.Point `json:"points"`            // the oldest first
	Problem string         `json:"problem,omitempty"` // why the repository cannot be read
	Damage  []string       `json:"damage,omitempty"`  // one for each Point that alone cannot
}

// Task is long work on a node. Exactly one field is set.
type Task struct {
	Capture *Capture `json:"capture,omitempty"`
	Verify  *Verify  `json:"verify,omitempty"`
	Replace *Replace `json:"replace,omitempty"`
	Create  *Create  `json:"create,omitempty"`
	// DeleteSnapshots erases all scheduled snapshots of a volume.
	DeleteSnapshots volume.ID `json:"deleteSnapshots,omitempty"`
}

// Capture makes a Point now, of a volume and of those that are captured with it.
type Capture struct {
	Keeping volume.Keeping `json:"keeping"`
	Volume  volume.ID      `json:"volume"`
	// TakeOver makes this cluster the owner of repositories that another owns.
	TakeOver bool `json:"takeOver,omitempty"`
}

// Verify reads and checks all the data of one claim's Points, chosen as by a PointsQuery that names one.
type Verify PointsQuery

// Replace gives volumes of one node other data, all or none of them, and puts what they had in the trash.
// Once the data is ready it keeps new mounts off the volumes, and reports the stage Waiting: the caller then stops
// their pods. It gives up if they are still in use after ten minutes.
type Replace struct {
	Volumes []Replacement `json:"volumes"`
}

// Replacement names a volume, and with exactly one other field the data that it is to have.
type Replacement struct {
	Volume         volume.ID `json:"volume"`
	Backup         string    `json:"backup,omitempty"`         // the ID of a Point of its claim
	Snapshot       string    `json:"snapshot,omitempty"`       // the same, of a scheduled snapshot
	VolumeSnapshot volume.ID `json:"volumeSnapshot,omitempty"` // a snapshot on this node, of its namespace
	Trashed        volume.ID `json:"trashed,omitempty"`        // what an earlier Replace took from it
}

// Create makes a new volume of a backup, as Import does of an archive.
type Create struct {
	Import
	From   volume.Claim `json:"from"`
	Backup string       `json:"backup"` // the ID of a Point
}

// The stages of a Task.
const (
	Starting  = "starting"
	Queued    = "queued" // behind other work of this node
	Reading   = "reading"
	Uploading = "uploading"
	Pruning   = "pruning"
	Writing   = "writing"
	Waiting   = "waiting" // for the pods to stop
)

// Progress is how far a Task has come.
type Progress struct {
	Stage string `json:"stage"`
	Bytes int64  `json:"bytes"`
	Total int64  `json:"total,omitempty"` // an estimate; 0 if there is none
}

// TaskResult has the fields that belong to its Task.
type TaskResult struct {
	Points   []volume.Point `json:"points,omitempty"`   // of a Capture, and those that a Verify has checked
	Paused   time.Duration  `json:"paused,omitempty"`   // of a Capture
	Warnings []string       `json:"warnings,omitempty"` // such as a prune that failed after a Capture
	// Of a Verify, which succeeds when it has found out.
	Damaged []string `json:"damaged,omitempty"` // the IDs of the Points that cannot be restored whole
	Faults  []string `json:"faults,omitempty"`  // what is wrong with which file of the repository

	Trashed []Trashed `json:"trashed,omitempty"` // of a Replace: what the volumes had, in their order
	Volume  Volume    `json:"volume,omitzero"`   // of a Create
}

// TaskLine is one line of the output of the subcommand `task`. The last has the Result, unless the Task fails.
type TaskLine struct {
	Progress *Progress   `json:"progress,omitempty"`
	Result   *TaskResult `json:"result,omitempty"`
}
