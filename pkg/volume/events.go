package volume

// The reasons of events that a node raises on a claim, and that the kubectl plugin looks for.
const (
	EventSELinuxConflict = "SELinuxConflict"
	EventRelabelFailed   = "RelabelFailed"
)
