package nodeapi

import "github.com/localpath-csi/localpath-csi/pkg/volume"

// Follower is one of a volume's VolumeSnapshots, or all its scheduled snapshots, on the way to its new node.
type Follower struct {
	PV     string    `json:"pv"`
	Source volume.ID `json:"source"` // the volume, on the node that it leaves

	// One of these two is set. Snapshot is the record, with its binding.
	Snapshot   *volume.Volume `json:"snapshot,omitempty"`
	Repository *Repository    `json:"repository,omitempty"`

	Bytes int64 `json:"bytes"`
	// Early marks a copy from before the commit. It must leave Spare bytes for the move's volumes.
	Early bool  `json:"early,omitempty"`
	Spare int64 `json:"spare,omitempty"`
}

// Repository is the files that restic needs to open one. Two that have the same can be merged file by file.
type Repository struct {
	Config []byte            `json:"config"`
	Keys   map[string][]byte `json:"keys"` // by name
}

// Kept is what a node has made of a Follower.
type Kept struct {
	Whole    bool      `json:"whole"` // if not, it is to be sent first
	Snapshot volume.ID `json:"snapshot,omitempty"`
}
