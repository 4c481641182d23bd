package nodestate

import (
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const (
	membershipFile = "membership"
	joiningFile    = "joining" // exists from a change of membership until Joined
)

// SetMembership notes which Node of which cluster this is. The marks of new volumes from an earlier membership are
// cleared.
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
