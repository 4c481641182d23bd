package engine

import "github.com/localpath-csi/localpath-csi/pkg/volume"

// Replaced reports whether a disk was this node's until another was accepted in its place.
func (e *Engine) Replaced(id volume.DiskID) bool { return e.state.Replaced(id) }

// AcceptedFrom names the node from which a person has said that a disk came, or is empty.
func (e *Engine) AcceptedFrom(id volume.DiskID) string {
	for _, slot := range e.allSlots() {
		if facts := slot.describe(); facts.id == id && facts.served != nil {
			return facts.served.disk.AcceptedFrom()
		}
	}
	return ""
}
