// Package volume holds the nouns that all other packages share: a volume's record, its id, its class's
// parameters, and the kinds of error. It does no I/O. A new class parameter goes in classParameters and in Class.
//
// A volume's states run Creating, Placing, Ready, Deleting, Purging. In a move the source goes from Ready to Fenced,
// and the destination through Incoming and Arrived to Ready.
package volume

import "time"

// Names by which Kubernetes knows the driver.
const (
	DriverName  = "localpath.csi"
	TopologyKey = DriverName + "/node"
)

// The reasons of events that a node raises on a claim, and that the kubectl plugin looks for.
const (
	EventSELinuxConflict = "SELinuxConflict"
	EventRelabelFailed   = "RelabelFailed"
)

// State is how far a volume is in its life.
type State string

// Only a Ready volume is mounted.
const (
	Creating State = "creating"
	Placing  State = "placing" // whole, and on its way from tmp to its path
	Ready    State = "ready"
	Deleting State = "deleting"
	Purging  State = "purging" // in the trash, and past restoring

	// These are of a move, and outlast a restart: only the cluster knows how it ends.
	Incoming State = "incoming" // being filled from another node
	Arrived  State = "arrived"  // whole, and waiting for its PV
	Fenced   State = "fenced"   // leaving, so it gets no new mount

	Standby State = "standby" // another node's volume as of its last round; a move makes it Arrived
)

// Moving reports whether the state is one of a move.
func (s State) Moving() bool { return s == Incoming || s == Arrived || s == Fenced }

// Placed reports whether a volume in this state has its data at its path, to stay.
func (s State) Placed() bool { return s.InService() || s == Arrived || s == Standby }

// InService reports whether pods may have a volume in this state mounted.
func (s State) InService() bool { return s == Ready || s == Fenced }

// Backend names a way to keep a volume's data.
type Backend string

// Dir and Shared have a soft size, and the others a hard one.
const (
	Dir   Backend = "dir"   // a plain directory
	Quota Backend = "quota" // a directory under a project quota
	Image Backend = "image" // a file on a loop device

	Shared Backend = "shared" // a directory on a filesystem that every node has mounted
)

// Volume is what a disk records of one volume or snapshot. Its JSON is a stored format: add fields, never change them.
// The first release drops the fields that it does not know, so a record must be safe without any that came later.
type Volume struct {
	State State     `json:"state,omitempty"`
	Since time.Time `json:"since,omitzero"` // when it entered State
	ID    ID        `json:"id"`
	Name  string    `json:"name"`
	Path  string    `json:"path"` // of its data, from the disk's root
	Size  int64     `json:"size"` // in bytes; 0 is a soft volume of no stated size
	// Requested is what its claim asked for, if Size may have been rounded up from that.
	// It is safe to lose: a snapshot then only reports another size.
	Requested int64 `json:"requested,omitempty"`

	Backend    Backend           `json:"backend"`
	Block      bool              `json:"block,omitempty"`   // an image that is handed out as a raw device
	FSType     string            `json:"fsType,omitempty"`  // of an image that is not
	Project    uint32            `json:"project,omitempty"` // of a quota
	Root       Root              `json:"root"`
	Claim      Claim             `json:"claim,omitzero"`
	Parameters map[string]string `json:"parameters,omitempty"`

	// Binding lets the claim be made again when the cluster is lost. It is nil until the node has seen the claim bound.
	Binding *Binding `json:"binding,omitempty"`
	// SnapshotBinding is the same for a snapshot.
	SnapshotBinding *SnapshotBinding `json:"snapshotBinding,omitempty"`

	// MadeParents is how many of the directories above it, from the nearest, the driver made and so may remove.
	MadeParents int `json:"madeParents,omitempty"`
	// KeepSeconds is how long it stays in the trash, or Forever.
	KeepSeconds int64 `json:"keepSeconds,omitempty"`
	Adopted     bool  `json:"adopted,omitempty"`
	// OwnFilesystem marks an adopted directory that is a mount point. Without the mark, that mount is neither
	// served nor erased.
	OwnFilesystem bool `json:"ownFilesystem,omitempty"`
	// IgnoreFSGroup marks a volume that was adopted from a hostPath PV, where fsGroup did nothing. It outlasts a move.
	IgnoreFSGroup bool `json:"ignoreFSGroup,omitempty"`

	// Spare marks a copy in the trash whose successor was seen in service, so it is purged when space is needed.
	// Without the mark it only stays until it expires.
	Spare bool `json:"spare,omitempty"`

	// Filled marks one that began with content, and Source is the volume or snapshot that it came from, if any.
	Filled bool `json:"filled,omitempty"`
	Source ID   `json:"source,omitempty"`
	// Move names the move that brought it from its Source.
	Move string `json:"move,omitempty"`
	// Standby is set for a volume that began as one. It counts in the states Standby and Arrived.
	Standby *StandbyCopy `json:"standby,omitempty"`
	// Guarded marks a volume whose standby may be promoted on silence, so each mount needs proof that it has not been.
	Guarded bool `json:"guarded,omitempty"`
	// Diverged marks a volume whose place a failover has taken. It may hold writes that no other copy has.
	Diverged bool `json:"diverged,omitempty"`

	// A Snapshot is never mounted for a pod and never changes. Its Size and Claim are its source's.
	Snapshot bool `json:"snapshot,omitempty"`
	// Used is how much a snapshot holds, and Shared how much of that is still blocks of a hard volume.
	Used   int64 `json:"used,omitempty"`
	Shared int64 `json:"shared,omitempty"`

	History History `json:"history,omitzero"`
	// Swap is set while other data takes the place of the volume's own. It is not mounted meanwhile.
	Swap *Swap `json:"swap,omitempty"`
	// Replaced is set for the data that a Swap has put in the trash.
	Replaced *Replaced `json:"replaced,omitempty"`

	// MixedAccess marks a claim that has a read-only access mode beside a writing one.
	// The kubelet passes on the first mode only, so for this claim the mode says nothing about a mount.
	MixedAccess bool `json:"mixedAccess,omitempty"`
}

// Swap is a volume's part in replacing the data of several volumes as one step.
type Swap struct {
	Token string `json:"token"`
	// Group lists the volumes. The step has happened once the first has its Swap, which it gets last and loses last.
	Group   []ID   `json:"group"`
	Draft   ID     `json:"draft"`             // has the new data, and gives its id to the old
	Project uint32 `json:"project,omitempty"` // of the new data
}

// Replaced says whose data a volume in the trash was.
type Replaced struct {
	Volume ID     `json:"volume"`
	Token  string `json:"token"` // the same for all that one step has replaced
}

// Forever is the KeepSeconds of a volume that is never purged unasked.
const Forever = -1

// SpareSeconds is the KeepSeconds of a Spare copy whose class keeps nothing.
const SpareSeconds = 24 * 60 * 60

// Expires is when a volume in the trash is purged, or zero for never.
func (v *Volume) Expires() time.Time {
	switch {
	case v.State == Purging:
		return v.Since
	case v.KeepSeconds < 0:
		return time.Time{}
	}
	return time.Unix(v.Since.Unix()+v.KeepSeconds, int64(v.Since.Nanosecond())).UTC()
}

// Hard reports whether the volume's size is reserved and enforced.
func (v *Volume) Hard() bool { return v.Backend != Dir && v.Backend != Shared && !v.Snapshot }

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

// Check refuses names that could pass for a path or for terminal codes.
func (c Claim) Check() error {
	if !isPathElement(c.Namespace + c.Name) {
		return ErrInvalid.Errorf("claim %q is not allowed: use names with no slash or control character", c)
	}
	return nil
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
