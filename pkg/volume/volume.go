// Package volume holds the nouns that all other packages share: volumes, their ids, class parameters and kinds of error.
// It does no I/O.
package volume

import "time"

// Names by which Kubernetes knows the driver.
const (
	DriverName  = "localpath.csi"
	TopologyKey = DriverName + "/node"
)

// State is how far a volume is in its life.
type State string

// Only a Ready volume is mounted.
const (
	Creating State = "creating"
	Ready    State = "ready"
	Deleting State = "deleting"
)

// Backend names a way to keep a volume's data.
type Backend string

// Dir has a soft size, and the others a hard one.
const (
	Dir   Backend = "dir"   // a plain directory
	Quota Backend = "quota" // a directory under a project quota
	Image Backend = "image" // a file on a loop device
)

// Volume is what a disk records of one volume. Its JSON is a stored format: add fields, never change them.
type Volume struct {
	State State     `json:"state,omitempty"`
	Since time.Time `json:"since,omitzero"` // when it entered State
	ID    ID        `json:"id"`
	Name  string    `json:"name"`
	Path  string    `json:"path"` // of its data, from the disk's root
	Size  int64     `json:"size"` // in bytes; 0 is a soft volume of no stated size

	Backend    Backend           `json:"backend"`
	Block      bool              `json:"block,omitempty"`   // an image that is handed out as a raw device
	FSType     string            `json:"fsType,omitempty"`  // of an image that is not
	Project    uint32            `json:"project,omitempty"` // of a quota
	Root       Root              `json:"root"`
	Claim      Claim             `json:"claim,omitzero"`
	Parameters map[string]string `json:"parameters,omitempty"`

	// MixedAccess marks a claim that has a read-only access mode beside a writing one.
	// The kubelet passes on the first mode only, so for this claim the mode says nothing about a mount.
	MixedAccess bool `json:"mixedAccess,omitempty"`
}

// Hard reports whether the volume's size is reserved and enforced.
func (v *Volume) Hard() bool { return v.Backend != Dir }

// CheckMode refuses to use a raw device as a filesystem, or a filesystem as a raw device.
func (v *Volume) CheckMode(block bool) error {
	switch {
	case v.Block == block:
		return nil
	case v.Block:
		return ErrInvalid.Errorf("volume %s is a raw device: use volumeMode: Block", v.ID)
	default:
		return ErrInvalid.Errorf("volume %s is a filesystem: use volumeMode: Filesystem", v.ID)
	}
}

// Root is the owner and mode that a volume's top directory starts with.
type Root struct {
	Mode uint32 `json:"mode"`
	UID  *int   `json:"uid,omitempty"` // nil is the driver's own
	GID  *int   `json:"gid,omitempty"`
}

// Claim names the PersistentVolumeClaim that a volume was made for. It is empty without Kubernetes.
type Claim struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

func (c Claim) String() string {
	if c == (Claim{}) {
		return ""
	}
	return c.Namespace + "/" + c.Name
}

// Usage is how much of a volume is taken and how much more it can take.
type Usage struct {
	Bytes, Inodes Amount
}

// Amount is a count of bytes or of inodes.
type Amount struct {
	Total     int64 `json:"total"`
	Used      int64 `json:"used"`
	Available int64 `json:"available"`
}
