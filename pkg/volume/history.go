package volume

import (
	"slices"
	"time"
)

// Keeping is one of the two ways in which a volume's past is kept. Its value names the class parameter.
type Keeping string

const (
	Backups   Keeping = "backup"   // away from the node
	Snapshots Keeping = "snapshot" // on the volume's own disk
)

// Keepings lists them.
var Keepings = []Keeping{Backups, Snapshots}

// Point is one backup or one scheduled snapshot: a volume's content at one instant.
// Its JSON is the plugin's output: add fields, never change them.
type Point struct {
	ID    string    `json:"id"` // restic's
	Time  time.Time `json:"time"`
	Claim Claim     `json:"claim"`
	// Group names the claims of that namespace which have a Point of the same Time, its own too. It is empty for one.
	Group   []string `json:"group,omitempty"`
	Cluster string   `json:"cluster"` // the UID of its namespace kube-system
	Volume  string   `json:"volume"`  // the name of the PV
	Class   string   `json:"storageClass,omitempty"`
	// Line is the first Volume of those that were restored from one another. Retention counts within one line.
	Line   string `json:"line"`
	Manual bool   `json:"manual,omitempty"` // a person asked for it

	Size  int64 `json:"sizeBytes"` // of the claim
	Hard  bool  `json:"hard,omitempty"`
	Block bool  `json:"block,omitempty"`
	// AccessModes are the claim's, or empty if they were not recorded.
	AccessModes []string `json:"accessModes,omitempty"`

	Bytes int64 `json:"contentBytes"` // without holes
	Files int64 `json:"files"`
	Added int64 `json:"addedBytes"` // to the repository, after compression
}

// ShortID is the start of the ID, as restic prints it.
func (p Point) ShortID() string { return p.ID[:min(len(p.ID), 8)] }

// CheckFits refuses a volume that cannot hold the Point. A soft one may hold more than its size, if it did then too.
func (p Point) CheckFits(size int64, hard, block bool) error {
	const smallest = 1 << 20 // no hard volume is smaller
	needs := p.Bytes
	if block {
		needs = p.Size
	}
	switch {
	case p.Block != block:
		return ErrInvalid.Errorf("%s of claim %s has another volumeMode: use the same", p.ShortID(), p.Claim)
	case size == 0 || needs <= max(size, smallest) || !hard && size >= p.Size:
		return nil
	}
	return ErrOutOfRange.Errorf("%s of claim %s holds %s, and does not fit in %s: make the claim with a request of %s",
		p.ShortID(), p.Claim, FormatBytes(needs), FormatBytes(size), FormatBytes(max(p.Size, needs+needs/4)))
}

// History is what a volume's record notes of its Points. It is a stored format, and is safe to lose.
type History struct {
	Line      string `json:"line,omitempty"` // as Point.Line; empty for the volume's own name
	Backups   Run    `json:"backups,omitzero"`
	Snapshots Run    `json:"snapshots,omitzero"`
	Restored  Run    `json:"restored,omitzero"` // the backup that the volume began with
}

// Run is the last run that succeeded.
type Run struct {
	Time  time.Time `json:"time"`
	Group []string  `json:"group,omitempty"` // as Point.Group
	// Unfinished counts the runs since that have begun and not ended. The driver has died during all but a running one.
	Unfinished int `json:"unfinished,omitempty"`
}

// Last points at the Run of one Keeping.
func (h *History) Last(k Keeping) *Run {
	if k == Backups {
		return &h.Backups
	}
	return &h.Snapshots
}

// SortPoints puts the oldest first.
func SortPoints(points []Point) {
	slices.SortStableFunc(points, func(a, b Point) int { return a.Time.Compare(b.Time) })
}

// The reasons of the events that a node raises on a claim about its backups and scheduled snapshots.
const (
	EventBackupFailed    = "BackupFailed"
	EventBackupLate      = "BackupLate"
	EventNotBackedUp     = "NotBackedUp" // another cluster owns its repository
	EventSnapshotFailed  = "SnapshotFailed"
	EventSnapshotLate    = "SnapshotLate"
	EventInvalidSchedule = "InvalidSchedule"
	EventRestored        = "Restored"
	EventNoBackup        = "NoBackup"
	EventNotRestored     = "NotRestored"    // its last backup is of this cluster
	EventHistoryWarning  = "CaptureWarning" // a run has succeeded, and has left something undone
	EventReverted        = "Reverted"
)
