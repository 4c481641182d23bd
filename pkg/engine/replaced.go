package engine

import "github.com/localpath-csi/localpath-csi/pkg/volume"

// Replaced reports whether a disk was this node's until another was accepted in its place.
func (e *Engine) Replaced(id volume.DiskID) bool { return e.state.Replaced(id) }
