package nodestate

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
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
		_, err = note.WriteString(string(id) + "\n" + target)
		return errors.Join(err, note.Close())
	})
}

// MountedAt gives the volume noted for a target, or "" if there is none.
func (s *State) MountedAt(target string) (volume.ID, error) {
	id, _, err := s.readNote(noteName(target))
	return id, err
}

func (s *State) readNote(name string) (id volume.ID, target string, err error) {
	text, err := s.mounts.ReadFile(name, maxFileBytes)
	first, target, _ := strings.Cut(string(text), "\n")
	return volume.ID(first), target, linux.IgnoreMissing(err)
}

// dropStaleNotes deals with notes that a power cut has brought back, or whose mounts it has ended. One whose target is
// gone is removed. One whose target is not mounted loses its volume, and so vouches for no later mount.
func (s *State) dropStaleNotes() error {
	names, err := s.mounts.Names()
	if err != nil || len(names) == 0 {
		return err
	}
	table, err := mountinfo.GetMounts(nil)
	if err != nil {
		return err
	}
	mounted := map[string]bool{} // these are not looked at, since their disk may hang
	for _, m := range table {
		mounted[noteName(m.Mountpoint)] = true
	}
	for _, name := range slices.DeleteFunc(names, func(name string) bool { return mounted[name] }) {
		id, target, _ := s.readNote(name)
		if noteName(target) != name {
			continue
		}
		if found, statErr := linux.StatPath(target); errors.Is(statErr, fs.ErrNotExist) {
			err = errors.Join(err, s.ForgetMount(target))
		} else if statErr == nil && !found.MountRoot && id != "" {
			err = errors.Join(err, s.NoteMount(target, ""))
		}
	}
	return err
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

// Targets gives the noted targets of some volumes.
func (s *State) Targets(ids []volume.ID) (map[volume.ID][]string, error) {
	targets := map[volume.ID][]string{}
	names, err := s.mounts.Names()
	for _, name := range names {
		id, target, failure := s.readNote(name)
		if err = errors.Join(err, failure); slices.Contains(ids, id) {
			targets[id] = append(targets[id], target)
		}
	}
	return targets, err
}
