package nodestate

import (
	"os"

	"github.com/localpath-csi/localpath-csi/pkg/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// MarkNew notes that a volume has been neither used nor given a PV. It is not synced: without it a volume is only safer.
func (s *State) MarkNew(id volume.ID) error {
	mark, err := s.fresh.Open(string(id), os.O_WRONLY|os.O_CREATE)
	if err != nil {
		return err
	}
	return mark.Close()
}

// ClearNew durably removes the mark, if there is one.
func (s *State) ClearNew(id volume.ID) error {
	if err := s.fresh.Unlink(string(id)); err != nil {
		return linux.IgnoreMissing(err)
	}
	return s.fresh.Sync()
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
