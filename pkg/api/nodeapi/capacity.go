package nodeapi

// VolumeKind is a kind of volume that a node might be given.
type VolumeKind struct {
	Class      string            `json:"class,omitempty"`
	Parameters map[string]string `json:"parameters,omitempty"`
	Block      bool              `json:"block,omitempty"`
	FSType     string            `json:"fsType,omitempty"`
}

// KindCapacity answers a VolumeKind, with disks or with a refusal.
type KindCapacity struct {
	Disks   []DiskCapacity `json:"disks,omitempty"`
	Refusal string         `json:"refusal,omitempty"`
}

// DiskCapacity is what one disk could give.
type DiskCapacity struct {
	Disk       string `json:"disk"`
	Filesystem uint64 `json:"filesystem"`    // disks that share one share their room
	Room       int64  `json:"roomBytes"`     // a hard volume's largest size, or the most that a soft one may hold
	Overhead   int64  `json:"overheadBytes"` // that a hard volume takes beyond its size
	KeptFree   int64  `json:"keptFreeBytes"` // that Room leaves out
}
