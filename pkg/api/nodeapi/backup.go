package nodeapi

import "github.com/localpath-csi/localpath-csi/pkg/volume"

// LeftOut counts what was not carried into or out of an archive, by its kind in the plural.
type LeftOut map[string]int64

// Exported follows a whole archive.
type Exported struct {
	Bytes   int64   `json:"bytes"` // of the archive
	LeftOut LeftOut `json:"leftOut,omitempty"`
}

// Import asks a node for a new volume with the content of an archive.
type Import struct {
	Name       string            `json:"name"` // of the PV
	Size       int64             `json:"sizeBytes"`
	Block      bool              `json:"block,omitempty"`
	Parameters map[string]string `json:"parameters,omitempty"` // of the class

	// Claim does not exist yet, so the node cannot look up the two fields after it.
	Claim            volume.Claim      `json:"claim,omitzero"`
	Class            string            `json:"class,omitempty"`
	ClassAnnotations map[string]string `json:"classAnnotations,omitempty"`
	// Provisional lets the node delete the volume unless a PV follows at once.
	Provisional bool `json:"provisional,omitempty"`
}

// Imported answers an Import.
type Imported struct {
	Volume  Volume  `json:"volume"`
	LeftOut LeftOut `json:"leftOut,omitempty"`
}
