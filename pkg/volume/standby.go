package volume

import "time"

// StandbyCopy is what the record of a standby notes of its rounds. It is a stored format.
type StandbyCopy struct {
	// Whole is what the data holds. It is nil until the first round has ended.
	Whole *Generation `json:"whole,omitempty"`
	// Next is in the journal, whole and synced.
	Next *Generation `json:"next,omitempty"`
	// Applying says that the data is between the two, and that only the journal can make it whole.
	Applying bool `json:"applying,omitempty"`
}

// Generation is one instant of a group of volumes, as their standbys have it.
type Generation struct {
	ID     string    `json:"id"`
	Time   time.Time `json:"time"`   // by the standby's clock
	Source ID        `json:"source"` // of this one volume
	Token  string    `json:"token"`  // of the assignment under which it was sent
	Group  []ID      `json:"group"`  // the standbys
	// Final names the move for which the source has sent all that it will ever have.
	Final string `json:"final,omitempty"`
}

// The reasons of the events on a claim about its standby and the loss of its node.
const (
	EventProtected         = "Protected"
	EventUnprotected       = "Unprotected"
	EventStandbyLate       = "StandbyLate"
	EventInvalidProtection = "InvalidProtection"
	EventWritersStopped    = "WritersStopped" // by a node that is cut off
	EventFailingOver       = "FailingOver"
	EventFailedOver        = "FailedOver"
	EventNotFailedOver     = "NotFailedOver"
	EventNotDrained        = "NotDrained"
	EventOldCopyKept       = "OldCopyKept"
)
