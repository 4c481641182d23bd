package nodestate

import (
	"errors"
	"io/fs"
	"os"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// MarkNew notes that a volume has had neither a mount nor a PV. It is not synced: a lost mark only spares a volume.
func (s *State) MarkNew(id volume.ID) error {
	mark, err := s.fresh.Open(string(id), os.O_WRONLY|os.O_CREATE)
	if err != nil {
		return err
	}
	return mark.Close()
}

// ClearNew durably removes the mark, if there is one.
func (s *State) ClearNew(id volume.ID) error {
	s.clearing.Add(1)
	if err := s.fresh.Unlink(string(id)); err != nil {
		// A mark that is missing may have been removed by a call whose sync is still to come, or has failed.
		if others := s.clearing.Add(-1); others == 0 || !errors.Is(err, fs.ErrNotExist) {
			return linux.IgnoreMissing(err)
		}
		return s.fresh.Sync()
	}
	err := s.fresh.Sync()
	if err == nil {
		s.clearing.Add(-1)
	}
	return err
}

// IsNew reports whether a volume has the mark.
func (s *State) IsNew(id volume.ID) (bool, error) { return s.fresh.Has(string(id)) }

// NewVolumes lists the volumes that have the mark.
func (s *State) NewVolumes() (ids []volume.ID, err error) {
	names, err := s.fresh.Names()
	for _, name := range names {
		ids = append(ids, volume.ID(name))
	}
	return ids, err
}

// ClearAllNew is ClearNew for every id with this prefix.
func (s *State) ClearAllNew(prefix string) error {
	ids, err := s.NewVolumes()
	for _, id := range ids {
		if err == nil && strings.HasPrefix(string(id), prefix) {
			err = s.ClearNew(id)
		}
	}
	return err
}

const (
	membershipFile = "membership"
	joiningFile    = "joining" // exists from a change of membership until Joined
)

// SetMembership notes which Node of which cluster this is. A change clears the marks of new volumes.
func (s *State) SetMembership(membership string) error {
	s.membership.Lock()
	defer s.membership.Unlock()
	if last, err := s.dir.ReadFile(membershipFile, maxFileBytes); err == nil && string(last) == membership {
		return nil
	}
	if err := s.ClearAllNew(""); err != nil {
		return err
	}
	if err := s.dir.ReplaceFile(joiningFile, nil); err != nil {
		return err
	}
	return s.dir.ReplaceFile(membershipFile, []byte(membership))
}

// Joining reports whether the membership has changed since the last call of Joined.
func (s *State) Joining() bool {
	joining, err := s.dir.Has(joiningFile)
	return joining || err != nil
}

// Joined ends Joining. It is not synced: a node that is still joining is only more careful.
func (s *State) Joined() error { return linux.IgnoreMissing(s.dir.Unlink(joiningFile)) }
