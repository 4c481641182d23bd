package nodeapi

import "time"

// The copier of `adopt --copy` runs in a pod of its own, which has each pair of volumes under these folders.
const (
	CopyFrom = "/from"
	CopyTo   = "/to"
)

// CopySilence is how long a copier goes on without an order. It then ends, and so lets go of the volumes.
const CopySilence = time.Minute

// CopyPass says what a copier may assume of the source's writers.
type CopyPass string

// A CheckPass only refuses what does not fit. After a LastPass the copies are exact and synced.
const (
	CheckPass CopyPass = "check"
	LivePass  CopyPass = "live"
	LastPass  CopyPass = "last"
)

// CopyOrder is a line of a copier's input. One with no pass only shows that the caller is there.
type CopyOrder struct {
	Pass CopyPass `json:"pass,omitempty"`
	// KeepFree is set where the copies share a disk with others, which they must not fill.
	KeepFree bool `json:"keepFree,omitempty"`
	// Undo is set where the copies are the old volumes, so that no other can be chosen.
	Undo bool `json:"undo,omitempty"`
	// Paths are those of the new volumes on the node, by the names of their folders.
	Paths map[string]string `json:"paths,omitempty"`
}

// CopyReport is a line of a copier's output. It gives one each second of a pass, and a last one that is Done.
type CopyReport struct {
	Read  int64  `json:"readBytes"`
	Total int64  `json:"totalBytes"`
	Done  bool   `json:"done,omitempty"`
	Error string `json:"error,omitempty"`
}

// UsersQuery asks a node which pods still have a PV mounted, and which of some pods still have a process.
type UsersQuery struct {
	PVs  []string `json:"pvs"`
	Pods []string `json:"pods"` // UIDs
	// Staged are the kubelet's folders of CSI volumes, as DRIVER/HASH. The answer also has those that are mounted.
	Staged []string `json:"staged,omitempty"`
	// StagedDevices are raw block PVs. The answer also has the folders at which the kubelet has those staged.
	StagedDevices []string `json:"stagedDevices,omitempty"`
}
