package nodeapi

import "time"

// Standby says how a volume's standby is, as the primary or the standby itself knows that.
type Standby struct {
	Node          string `json:"node,omitempty"` // that has the copy
	MaxAgeSeconds int64  `json:"maxAgeSeconds,omitempty"`
	// Instant is what the copy holds, by the clock of the node that answers. It is zero until there is a whole one.
	Instant    time.Time `json:"instant,omitzero"`
	AgeSeconds float64   `json:"ageSeconds,omitempty"`
	Late       bool      `json:"late,omitempty"`
	Problem    string    `json:"problem,omitempty"` // why the last round failed, or why there is none
	// Only the primary knows these.
	Stopped       bool    `json:"stopped,omitempty"`       // its pods are frozen, since the node is cut off
	PausedSeconds float64 `json:"pausedSeconds,omitempty"` // by the last round, as are the next two
	RoundSeconds  float64 `json:"roundSeconds,omitempty"`
	SentBytes     int64   `json:"sentBytes,omitempty"`
}

// StandbyRequest opens a primary's streams to its standby.
type StandbyRequest struct {
	Token   string       `json:"token"`
	Volumes []MoveSource `json:"volumes"` // in the order of the assignment's group
}

// Fate is what a node knows of a volume.
type Fate string

const (
	FateUnknown Fate = ""        // its disk is away, or it is being moved
	FateServed  Fate = "served"  // as for InService
	FateDeleted Fate = "deleted" // its disk is online, and does not have it
)
