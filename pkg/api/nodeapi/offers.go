package nodeapi

// Wish is a kind of volume that a node might be given.
type Wish struct {
	Class      string            `json:"class,omitempty"`
	Parameters map[string]string `json:"parameters,omitempty"`
	Block      bool              `json:"block,omitempty"`
	FSType     string            `json:"fsType,omitempty"`
}

// Offers answers a Wish, with disks or with a refusal.
type Offers struct {
	Disks   []Offer `json:"disks,omitempty"`
	Refusal string  `json:"refusal,omitempty"`
}

// Offer is what one disk could give.
type Offer struct {
	Disk       string `json:"disk"`
	Filesystem uint64 `json:"filesystem"`    // disks that share one share their room
	Room       int64  `json:"roomBytes"`     // a hard volume's largest size, or the most that a soft one may hold
	Overhead   int64  `json:"overheadBytes"` // that a hard volume takes beyond its size
}
