package engine

import (
	"cmp"
	"errors"
	"path"
	"slices"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Strays lists the host paths of all that lies on the disks and belongs to no volume. The driver leaves those alone.
func (e *Engine) Strays() (strays []string, err error) {
	e.eachStore(func(s *store) {
		found, failure := s.strays()
		for _, p := range found {
			strays = append(strays, s.disk.Path()+"/"+p)
		}
		err = cmp.Or(err, failure)
	})
	return strays, err
}

func (s *store) strays() ([]string, error) {
	var paths []string
	for _, found := range s.entries() {
		paths = append(paths, found.volume.Path)
	}
	strays, err := s.disk.Strays(paths)
	// A volume may have been made during the listing, and a disk may lie inside another.
	return slices.DeleteFunc(strays, func(p string) bool {
		return errors.Is(s.checkPath(&volume.Volume{Path: p}), volume.ErrRefused)
	}), err
}

// RemoveStray erases one directory of Strays. It records it as a volume that is being deleted, so the rules of deletion
// hold.
func (e *Engine) RemoveStray(hostPath string) error {
	hostPath = path.Clean(hostPath)
	base, _, err := e.baseOf(Adoption{Path: hostPath})
	if err != nil {
		return err
	}
	s, err := e.acquirePath(base)
	if err != nil {
		return err
	}
	defer s.release()
	v := &volume.Volume{
		Name: "stray-" + string(volume.NewDiskID()), Path: strings.TrimPrefix(hostPath, base+"/"), Backend: volume.Dir,
	}
	v.ID = volume.NewID(s.disk.ID(), v.Name)
	if exists, err := s.disk.Exists(v.Path); err != nil || !exists {
		return err
	}
	if strays, err := s.strays(); err != nil {
		return err
	} else if !slices.Contains(strays, v.Path) {
		return volume.ErrRefused.Errorf("%q is not a directory without a record: `%s` lists those", hostPath,
			e.options.Command("volumes"))
	}
	if isDisk, _ := s.disk.Exists(v.Path + "/" + volume.MetaDir); isDisk {
		return volume.ErrRefused.Errorf("%q is a disk of its own, perhaps another node's: "+
			"remove it by hand if you are sure", hostPath)
	}
	release, err := e.busy.try("volume", v.ID.Key())
	if err != nil {
		return err
	}
	defer release()
	if err := s.unused(v); err != nil {
		return err
	}
	if err = s.record(v, volume.Deleting); err == nil {
		err = s.retire(v)
	}
	if err != nil && s.remembers(v.ID.Key()) {
		s.retireLater(v) // no caller knows its id
	}
	return err
}
