package movestore

import (
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// ReportsAnnotation holds a node's Reports, on its own plugin pod.
	ReportsAnnotation = volume.DriverName + "/moves"
	// Heartbeat is the longest time between two Reports of a node that has something to say.
	Heartbeat = 3 * time.Second
)

// Reports is all that one node says.
type Reports struct {
	At      time.Time         `json:"at"`      // only makes each one differ from the last
	Volumes map[string]Report `json:"volumes"` // by Key
}

// Key names one volume of one move. It is also the Move in the record of its copy.
func Key(move, pv string) string { return move + "/" + pv }

// SplitKey is the reverse of Key.
func SplitKey(key string) (move, pv string) {
	move, pv, _ = strings.Cut(key, "/")
	return move, pv
}

// Report is what a node says of one volume. Fenced, Arrived and Done stay true until the journal says otherwise,
// so the controller may act on an old report.
type Report struct {
	Stage  Stage `json:"stage,omitempty"` // of the source's stream, while it has one
	Bytes  int64 `json:"bytes,omitempty"`
	Total  int64 `json:"total,omitempty"`
	Fenced bool  `json:"fenced,omitempty"`
	// Holder is what keeps the source from its last pass, when no mount of the driver's does.
	Holder string `json:"holder,omitempty"`
	// Kept is the source, for as long as it waits for its copy to be in service.
	Kept Copy `json:"kept,omitzero"`

	Arrived Copy `json:"arrived,omitzero"`

	Done Phase `json:"done,omitempty"` // a phase from the commit on, once the node has taken its step of it

	Trouble string `json:"trouble,omitempty"` // why its last try failed
	Lasting bool   `json:"lasting,omitempty"` // more tries will not help
}

// Stage is how far a stream is.
type Stage string

// The stages in their order.
const (
	FirstPass Stage = "copying"
	Verifying Stage = "verifying"
	CaughtUp  Stage = "caught-up"
	LastPass  Stage = "last-pass"
)

const (
	// movedFromAnnotation lists the volumes whose place a PV's volume has taken, for a node that was away when it did.
	movedFromAnnotation = volume.DriverName + "/moved-from"
	maxPredecessors     = 8
)

// Succeeds reports whether a committed move, or a row of them, has led from a volume to this PV.
func Succeeds(pv *corev1.PersistentVolume, id volume.ID) bool {
	return slices.Contains(strings.Fields(pv.Annotations[movedFromAnnotation]), string(id))
}

// MarkSuccessor makes Succeeds true.
func MarkSuccessor(pv *corev1.PersistentVolume, id volume.ID) {
	ids := append(strings.Fields(pv.Annotations[movedFromAnnotation]), string(id))
	if pv.Annotations == nil {
		pv.Annotations = map[string]string{}
	}
	pv.Annotations[movedFromAnnotation] = strings.Join(ids[max(0, len(ids)-maxPredecessors):], " ")
}
