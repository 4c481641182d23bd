// Package movestore holds what the parties to a move write for each other: the journal, which only the controller
// and the command write, and the reports of the nodes. The JSON of both is a stored format.
package movestore

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Label is on every journal's ConfigMap.
const Label = volume.DriverName + "/move"

const (
	formatVersion = 1
	dataKey       = "move.json"
)

// Phase is written before the steps that it names, and never goes back.
type Phase string

// Undoing can follow any phase before Committed, or Reverting.
const (
	Starting  Phase = "starting"
	Copying   Phase = "copying"
	Fencing   Phase = "fencing"
	Stopping  Phase = "stopping"
	Committed Phase = "committed"
	Cleaning  Phase = "cleaning"
	Reverting Phase = "reverting" // in place of Cleaning, when the destination is lost
	Undoing   Phase = "undoing"
	Ended     Phase = "ended"
)

// Cancelled is the Reason of a move that a person has turned back.
const Cancelled = "it was cancelled"

// Undoable reports whether a move in this phase can still be turned back.
func (p Phase) Undoable() bool {
	return slices.Contains([]Phase{Starting, Copying, Fencing, Stopping}, p)
}

// Journal is one move of a group of volumes.
type Journal struct {
	// Name is random, and so tells this move from every other.
	Name string `json:"-"`

	Version        int     `json:"version"`
	From           string  `json:"from"`
	To             string  `json:"to"`
	Volumes        []Entry `json:"volumes"`
	BytesPerSecond int64   `json:"bytesPerSecond,omitempty"`
	Force          bool    `json:"force,omitempty"`
	// Revert is when a person asked for a Committed move to be turned back if its destination is lost.
	Revert time.Time `json:"revert,omitzero"`

	Phase  Phase     `json:"phase"`
	Began  time.Time `json:"began"`
	Since  time.Time `json:"since"`            // when it entered Phase
	Undone Phase     `json:"undone,omitempty"` // the phase that Undoing followed
	Reason string    `json:"reason,omitempty"` // why the volumes do not move

	// Pods were on the source when it was fenced, so no other can have a mount.
	Pods    []types.UID `json:"pods,omitempty"`
	Stopped time.Time   `json:"stopped,omitzero"` // when the first of them that will be made again was evicted
	Resumed time.Time   `json:"resumed,omitzero"` // when a pod was seen running on the destination
	// PodsStopped is set once all of Pods have ended.
	PodsStopped bool `json:"podsStopped,omitempty"`

	// These are only shown.
	Bytes   int64  `json:"bytes,omitempty"`
	Total   int64  `json:"total,omitempty"`
	Waiting string `json:"waiting,omitempty"`
	Note    string `json:"note,omitempty"`

	stored *corev1.ConfigMap
}

// Entry is one volume of a move.
type Entry struct {
	PV     string       `json:"pv"`
	UID    types.UID    `json:"uid"`
	Source volume.ID    `json:"source"`
	Claim  volume.Claim `json:"claim,omitzero"`
	// ClaimUID is empty unless the PV was bound.
	ClaimUID types.UID `json:"claimUID,omitempty"`
	// Copy is written together with Committed.
	Copy Copy `json:"copy,omitzero"`
	// Origin is the source, and is written together with Reverting.
	Origin Copy `json:"origin,omitzero"`
}

// Copy is a volume on one of the nodes.
type Copy struct {
	ID      volume.ID      `json:"id"`
	Path    string         `json:"path"`
	Backend volume.Backend `json:"backend"`
}

// Live reports whether the journal says what nodes do with its volumes. At most one journal of a volume is live.
func (j *Journal) Live() bool { return j.Phase != Starting && j.Undone != Starting && j.Phase != Ended }

// PastCommit reports whether a move that has not ended may have replaced its PVs.
func (j *Journal) PastCommit() bool { return j.Phase != Ended && j.Volumes[0].Copy.ID != "" }

// Entry finds a PV's entry, or gives nil.
func (j *Journal) Entry(pv string) *Entry {
	if i := slices.IndexFunc(j.Volumes, func(e Entry) bool { return e.PV == pv }); i >= 0 {
		return &j.Volumes[i]
	}
	return nil
}

// Enter sets the next phase.
func (j *Journal) Enter(next Phase) { j.Phase, j.Since, j.Waiting = next, time.Now(), "" }

// Undo turns back a move whose phase is Undoable or Reverting.
func (j *Journal) Undo(reason string) {
	j.Undone, j.Reason = j.Phase, reason
	j.Enter(Undoing)
}

// Read decodes a journal. One that this version cannot carry out gives rebind.ErrUnreadable.
func Read(stored *corev1.ConfigMap) (*Journal, error) {
	j := &Journal{Name: stored.Name, stored: stored}
	err := json.Unmarshal([]byte(stored.Data[dataKey]), j)
	switch {
	case j.Version > formatVersion:
		err = fmt.Errorf("it has format %d: upgrade the driver and the plugin to the same version", j.Version)
	case err != nil:
	case j.Version < 1 || j.From == "" || j.To == "" || len(j.Volumes) == 0:
		err = errors.New("it does not describe a move")
	case !j.Phase.Undoable() && !slices.Contains([]Phase{Committed, Cleaning, Reverting, Undoing, Ended}, j.Phase):
		err = fmt.Errorf("phase %q needs a newer driver", j.Phase)
	}
	if err != nil {
		return nil, fmt.Errorf("%w in ConfigMap %s: %w", pvswap.ErrUnreadable, stored.Name, err)
	}
	return j, nil
}

// Names reports whether a ConfigMap is the journal of a move under way, of which a volume is a source or a copy.
// One that this version cannot read may be.
func Names(stored *corev1.ConfigMap, id volume.ID) bool {
	if _, labelled := stored.Labels[Label]; !labelled || !id.Valid() {
		return false
	}
	j, err := Read(stored)
	named := func(e Entry) bool { return e.Source.Key() == id.Key() }
	return err != nil || j.Phase != Ended && slices.ContainsFunc(j.Volumes, named)
}

// Lasting is the journal's ConfigMap without what changes from step to step.
func (j *Journal) Lasting() (*corev1.ConfigMap, error) {
	saved, stored := *j, j.stored.DeepCopy()
	saved.Waiting = ""
	text, err := json.Marshal(saved)
	stored.Data[dataKey] = string(text)
	return stored, err
}

// ConfigMaps are those of the driver's namespace.
type ConfigMaps interface {
	pvswap.Objects[*corev1.ConfigMap]
	List(ctx context.Context, options metav1.ListOptions) (*corev1.ConfigMapList, error)
}

// Store reads and writes journals, with no cache.
type Store struct{ ConfigMaps ConfigMaps }

// Get reads one journal.
func (s Store) Get(ctx context.Context, name string) (*Journal, error) {
	stored, err := s.ConfigMaps.Get(ctx, name)
	if err != nil {
		return nil, err
	}
	return Read(stored)
}

// List gives every journal that it can read. If there are others, its error is rebind.ErrUnreadable.
func (s Store) List(ctx context.Context) (all []*Journal, unreadable error) {
	list, err := s.ConfigMaps.List(ctx, metav1.ListOptions{LabelSelector: Label})
	if err != nil {
		return nil, err
	}
	for i := range list.Items {
		if j, err := Read(&list.Items[i]); err != nil {
			unreadable = err
		} else {
			all = append(all, j)
		}
	}
	return all, unreadable
}

// Create stores a new journal.
func (s Store) Create(ctx context.Context, j *Journal) error {
	j.Version = formatVersion
	text, err := json.Marshal(j)
	if err != nil {
		return err
	}
	meta := metav1.ObjectMeta{Name: j.Name, Labels: map[string]string{Label: ""}}
	return s.ConfigMaps.Create(ctx, &corev1.ConfigMap{ObjectMeta: meta, Data: map[string]string{dataKey: string(text)}})
}

// Save writes the changes to a journal, if any, unless someone else has changed it since it was read.
func (s Store) Save(ctx context.Context, j *Journal) error {
	text, err := json.Marshal(j)
	if err != nil || string(text) == j.stored.Data[dataKey] {
		return err
	}
	stored := j.stored.DeepCopy()
	stored.Data[dataKey] = string(text)
	return s.ConfigMaps.Update(ctx, stored)
}

// Delete removes a journal, unless it has changed since it was read.
func (s Store) Delete(ctx context.Context, j *Journal) error {
	return s.ConfigMaps.Delete(ctx, j.stored)
}
