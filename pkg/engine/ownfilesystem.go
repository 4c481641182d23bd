package engine

import (
	"slices"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/host/pause"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// withOwnFilesystem is withData for a volume that was a mount point when it was adopted.
func (s *store) withOwnFilesystem(v *volume.Volume, parent *linux.Dir, name string, found linux.Stat,
	use func(backend.Backend, backend.Data) error,
) error {
	if !found.MountRoot {
		return volume.ErrNotFound.Errorf("the data of volume %s is missing: it is a filesystem of its own, "+
			"so mount it at %s on node %s", v.ID, s.hostPath(v), s.engine.options.Node)
	}
	root, err := parent.Enter(name)
	if err != nil {
		return err
	}
	defer root.Close()
	return use(ownFilesystem{backends[v.Backend], s.engine}, backend.Data{Parent: root, Name: ".", Volume: v})
}

type ownFilesystem struct {
	backend.Backend
	engine *Engine
}

// Users leaves out the host's other mounts of the filesystem, such as the one that the directory is bound from.
func (b ownFilesystem) Users(data backend.Data) ([]string, error) {
	users, err := b.Backend.Users(data)
	return slices.DeleteFunc(users, func(point string) bool {
		noted, _ := b.engine.state.MountedAt(point)
		return noted == "" && !pause.IsPodMount(point)
	}), err
}

// leaveOwnFilesystem deletes such a volume. A mount point cannot go to the trash, and the filesystem is not
// the driver's to erase, so it stays as a stray.
func (s *store) leaveOwnFilesystem(v *volume.Volume) error {
	if err := s.drop(v); err != nil {
		return err
	}
	klog.InfoS("Deleted a volume, and left its filesystem mounted with its files",
		"volume", v.ID, "claim", v.Claim.String(), "path", s.hostPath(v))
	return nil
}
