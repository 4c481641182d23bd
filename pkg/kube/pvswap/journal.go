// Package pvswap replaces a PersistentVolume under the same name and claimRef, since a PV's source and affinity
// cannot be edited. The claim is never deleted, and no step lets a provisioner erase the data.
//
// A command calls Begin and Wait. The controller calls Advance, which is Remove and then Create. Each of them
// can be stopped anywhere and called again. While the PV is not as its user left it, the journal has a backup.
package pvswap

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// JournalLabel is on every journal's ConfigMap.
const JournalLabel = volume.DriverName + "/rebind"

const (
	formatVersion = 1
	journalKey    = "journal.json"
	maxNameBytes  = 253
)

// ErrUnreadable marks a journal that this version cannot carry out. Such a journal is left as it is.
var ErrUnreadable = errors.New("unreadable journal")

// Operation says why a PV is replaced.
type Operation string

// The operations in which Create follows Remove at once.
const (
	Adopt Operation = "adopt"
	Undo  Operation = "undo"
	// Recover follows a disk to another node.
	Recover Operation = "recover"
)

// A phase is written before the step that it names.
type phase string

const (
	requested phase = "requested"
	removing  phase = "removing" // from here on, a missing PV is our doing
	creating  phase = "creating"
	refused   phase = "refused"
)

// Journal is one replacement. Its ConfigMap is also the lock on the PV. Its JSON is a stored format.
type Journal struct {
	Version   int       `json:"version"`
	Operation Operation `json:"operation"`
	Owner     string    `json:"owner,omitempty"` // of a Move
	Phase     phase     `json:"phase"`
	Refusal   string    `json:"refusal,omitempty"`
	// Stranded marks a Move away from a node that is lost.
	Stranded bool `json:"stranded,omitempty"`
	// Hold is the UID that the journal had before it was made again from its backup.
	Hold string `json:"hold,omitempty"`

	Old *corev1.PersistentVolume `json:"old"`
	New *corev1.PersistentVolume `json:"new"`

	stored *corev1.ConfigMap
}

// Objects is the objects of one kind. Update and Delete fail unless the object's UID and resourceVersion are current.
type Objects[Object any] interface {
	Get(ctx context.Context, name string) (Object, error)
	Create(ctx context.Context, object Object) error
	Update(ctx context.Context, object Object) error
	Delete(ctx context.Context, object Object) error
}

// Cluster is what a replacement touches.
type Cluster struct {
	Journals Objects[*corev1.ConfigMap] // of the driver's namespace
	Volumes  Objects[*corev1.PersistentVolume]
	Claims   func(namespace string) Objects[*corev1.PersistentVolumeClaim]
}

// JournalName is the name of a PV's journal.
func JournalName(pv string) string { return ConfigMapName("rebind-", pv) }

// ConfigMapName puts a prefix before an object's name, and shortens the result with a hash if it is too long.
func ConfigMapName(prefix, object string) string {
	name := prefix + object
	if len(name) <= maxNameBytes {
		return name
	}
	return fmt.Sprintf("%s-%.16x", strings.TrimRight(name[:200], ".-"), sha256.Sum256([]byte(object)))
}

// Read decodes a journal.
func Read(stored *corev1.ConfigMap) (*Journal, error) {
	j := &Journal{stored: stored}
	err := json.Unmarshal([]byte(stored.Data[journalKey]), j)
	switch {
	case j.Version > formatVersion:
		err = fmt.Errorf("it has format %d: upgrade the driver and the plugin to the same version", j.Version)
	case err != nil:
	case j.Version < 1 || j.Old == nil || j.New == nil || stored.Name != JournalName(j.Old.Name):
		err = errors.New("it does not describe the PV that it is named for")
	default:
		err = checkPair(j.Old, j.New)
	}
	if err != nil {
		return nil, fmt.Errorf("%w in ConfigMap %s: %w", ErrUnreadable, stored.Name, err)
	}
	return j, nil
}

// Active reports whether the controller has yet to finish or refuse the replacement.
func (j *Journal) Active() bool { return j.Phase != refused }

func (c Cluster) load(ctx context.Context, name string) (*Journal, error) {
	stored, err := c.GetJournal(ctx, name)
	if err != nil {
		return nil, err
	}
	return Read(stored)
}

func (j *Journal) encode() (*corev1.ConfigMap, error) {
	stored := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{
		Name:   JournalName(j.Old.Name),
		Labels: map[string]string{JournalLabel: string(j.Operation)},
	}}
	if j.stored != nil {
		stored = j.stored.DeepCopy()
	}
	text, err := json.Marshal(j)
	stored.Data = map[string]string{journalKey: string(text)}
	return stored, err
}

// enter records a phase, and reads the journal back for its new resourceVersion.
func (c Cluster) enter(ctx context.Context, j *Journal, next phase) error {
	changed := *j
	changed.Phase = next
	stored, err := changed.encode()
	if err != nil {
		return err
	}
	if err := c.Journals.Update(ctx, stored); err != nil {
		return err
	}
	current, err := c.load(ctx, stored.Name)
	if err != nil {
		return err
	}
	if current.stored.UID != stored.UID {
		return fmt.Errorf("journal %s was replaced", stored.Name)
	}
	*j = *current
	return nil
}
