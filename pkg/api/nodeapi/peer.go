package nodeapi

import "github.com/localpath-csi/localpath-csi/pkg/volume"

// CopyRequest asks for the source of a claim's clone or restore.
type CopyRequest struct {
	ID       volume.ID    `json:"id"`
	Snapshot bool         `json:"snapshot,omitempty"`
	Claim    volume.Claim `json:"claim"`
}

// MoveRequest asks for one volume of a move.
type MoveRequest struct {
	Key    string    `json:"key"` // as from VolumeMove.Key
	Source volume.ID `json:"source"`
}

// MoveSource describes that volume.
type MoveSource struct {
	Volume    *volume.Volume `json:"volume"`
	UsedBytes int64          `json:"usedBytes"`
}

// Growth asks for the room that a volume needs to reach a size.
type Growth struct {
	ID   volume.ID `json:"id"`
	Size int64     `json:"sizeBytes"`
}
