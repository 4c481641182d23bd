package nodestate

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"os"

	"github.com/localpath-csi/localpath-csi/pkg/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A mount note says which volume the driver mounted at a target. It lets the driver undo that mount when the
// volume's disk or record is gone. Notes are not synced, since no mount outlives a power cut.

// NoteMount is called before a volume is mounted.
func (s *State) NoteMount(target string, id volume.ID) error {
	name := noteName(target)
	return s.mounts.Change("note", name, func() error {
		note, err := s.mounts.Open(name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC)
		if err != nil {
			return err
		}
		_, err = note.WriteString(string(id))
		return errors.Join(err, note.Close())
	})
}

// MountedAt gives the volume noted for a target, or "" if there is none.
func (s *State) MountedAt(target string) (volume.ID, error) {
	id, err := s.mounts.ReadFile(noteName(target), maxFileBytes)
	return volume.ID(id), linux.IgnoreMissing(err)
}

// Noted reports whether a target has a note, even one that a power cut has left empty.
func (s *State) Noted(target string) (bool, error) { return s.mounts.Has(noteName(target)) }

// ForgetMount is called once the target is gone.
func (s *State) ForgetMount(target string) error {
	return linux.IgnoreMissing(s.mounts.Unlink(noteName(target)))
}

func noteName(target string) string {
	sum := sha256.Sum256([]byte(target))
	return hex.EncodeToString(sum[:16])
}
