package volume

import "strings"

// StartEmpty is the annotation by which a claim asks for a new volume, though an earlier claim of its name left data.
const StartEmpty = DriverName + "/start-empty"

// Binding is what only Kubernetes knows of a volume and its claim. It is a stored format, as Volume is.
type Binding struct {
	Class        string            `json:"storageClass"`
	AccessModes  []string          `json:"accessModes"`
	MountOptions []string          `json:"mountOptions,omitempty"`
	Labels       map[string]string `json:"labels,omitempty"`      // of the claim
	Annotations  map[string]string `json:"annotations,omitempty"` // of the claim
	Ephemeral    bool              `json:"ephemeral,omitempty"`   // the claim is a pod's own, and goes with it

	VolumeName        string            `json:"volumeName,omitempty"`
	ReclaimPolicy     string            `json:"reclaimPolicy,omitempty"` // empty counts as Retain
	VolumeLabels      map[string]string `json:"volumeLabels,omitempty"`
	VolumeAnnotations map[string]string `json:"volumeAnnotations,omitempty"`
	// Released says that the node has seen the claim deleted. A claim that is merely missing may have been lost.
	Released bool `json:"released,omitempty"`
}

// IsReleased is Released for a binding that may be nil.
func (b *Binding) IsReleased() bool { return b != nil && b.Released }

// AssignTo gives a volume to a claim.
func (v *Volume) AssignTo(claim Claim) {
	if v.Binding != nil {
		v.Binding = new(*v.Binding)
		v.Binding.Released = false
		if v.Claim != claim { // these were the old claim's
			v.Binding.Labels, v.Binding.Annotations, v.Binding.Ephemeral = nil, nil, false
		}
	}
	v.Claim = claim
}

// SnapshotBinding is what only Kubernetes knows of a snapshot: its VolumeSnapshot, and its content.
type SnapshotBinding struct {
	Namespace      string            `json:"namespace"`
	Name           string            `json:"name"`
	Labels         map[string]string `json:"labels,omitempty"`
	Annotations    map[string]string `json:"annotations,omitempty"`
	Content        string            `json:"content"`
	Class          string            `json:"class,omitempty"`
	DeletionPolicy string            `json:"deletionPolicy"`
	Released       bool              `json:"released,omitempty"` // the node has seen the VolumeSnapshot deleted
}

// StablePath reports whether the next claim of the same name would get a volume's path too, as under a
// pathPattern that has neither the PV's name nor the claim's UID.
func StablePath(name, path string) bool {
	return !strings.Contains(path, strings.TrimPrefix(name, "pvc-"))
}
