package nodestate

import (
	"slices"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Memory names what keeps the state folder in memory, or is empty.
func (s *State) Memory() string { return s.dir.Memory() }

// Disposable reports whether a disk is, or was until it was replaced, one that is expected to vanish at a reboot.
func (s *State) Disposable(id volume.DiskID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Contains(s.known.Disposable, id)
}

// SetDisposable durably changes what Disposable reports.
func (s *State) SetDisposable(id volume.DiskID, disposable bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if slices.Contains(s.known.Disposable, id) == disposable {
		return nil
	}
	next := s.known
	next.Disposable = slices.DeleteFunc(slices.Clone(next.Disposable),
		func(other volume.DiskID) bool { return other == id })
	if disposable {
		next.Disposable = append(next.Disposable, id)
	}
	return s.save(next)
}
