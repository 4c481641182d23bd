package engine

import (
	"errors"
	"fmt"
	"io/fs"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// withData calls use with a volume's backend and data. Missing data is ErrNotFound.
func (s *store) withData(v *volume.Volume, use func(backend.Backend, backend.Data) error) error {
	parent, name, err := s.disk.Locate(v)
	if err == nil {
		defer parent.Close()
		var found linux.Stat
		if found, err = parent.Stat(name); err == nil {
			if v.OwnFilesystem {
				return s.withOwnFilesystem(v, parent, name, found, use)
			}
			if err = checkKind(v, found); err == nil {
				return use(backends[v.Backend], backend.Data{Parent: parent, Name: name, Volume: v})
			}
		}
	}
	where := fmt.Sprintf("%s on node %s", s.hostPath(v), s.engine.options.Node)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return volume.ErrNotFound.Errorf("the data of volume %s is missing: put %s back, "+
			"or delete the claim to start afresh", v.ID, where)
	case errors.Is(err, unix.ELOOP), errors.Is(err, unix.ENOTDIR):
		return volume.ErrNotFound.Errorf("the data of volume %s is missing: "+
			"a link or another kind of file has taken the place of %s. Put it back", v.ID, where)
	case errors.Is(err, unix.EXDEV):
		return volume.ErrRefused.Errorf("something is mounted over %s, the data of volume %s: unmount it", where, v.ID)
	}
	return err
}

func (s *store) checkData(v *volume.Volume) error {
	return s.withData(v, func(backend.Backend, backend.Data) error { return nil })
}

// checkKind gives the error that opening the file as a volume's data would.
func checkKind(v *volume.Volume, found linux.Stat) error {
	switch {
	case found.MountRoot:
		return unix.EXDEV
	case v.Backend == volume.Image && !found.IsFile(), v.Backend != volume.Image && !found.IsDir():
		return unix.ENOTDIR
	}
	return nil
}

func (s *store) hostPath(v *volume.Volume) string { return s.disk.Path() + "/" + v.Path }
