package engine

import (
	"cmp"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Only making an image shows whether the kernel and the disk can. After a refusal the disk offers no room
// for that kind for a while, so that claims go to other nodes.
const unableFor = 5 * time.Minute

type inability struct {
	err   error
	until time.Time
}

func imageKind(v *volume.Volume) string {
	if v.Block {
		return "raw"
	}
	return cmp.Or(v.FSType, "ext4")
}

func (s *store) noteUnable(v *volume.Volume, cause error) error {
	err := volume.ErrNoSpace.Errorf("disk %s cannot hold %s images (%s): use another disk, or a soft class",
		s.disk.Path(), imageKind(v), cause.Error())
	s.unable.Store(imageKind(v), inability{err: err, until: time.Now().Add(unableFor)})
	return err
}

func (s *store) unableToMake(v *volume.Volume) error {
	noted, _ := s.unable.Load(imageKind(v))
	if found, ok := noted.(inability); ok && time.Now().Before(found.until) {
		return found.err
	}
	return nil
}
