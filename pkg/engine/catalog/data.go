package catalog

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/host/pause"
	"github.com/localpath-csi/localpath-csi/pkg/nodestate"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Backend gives a volume's backend. It is nil only for a volume in the trash that fails CheckBackend.
func (c *Catalog) Backend(v *volume.Volume) backend.Backend { return c.Node.Backends.Of(v) }

// Draft is the data of a volume that is being made.
func (c *Catalog) Draft(v *volume.Volume) backend.Data {
	parent, name := c.Disk.Draft(v)
	return backend.Data{Parent: parent, Name: name, Volume: v}
}

// Trashed is the data of a volume in the trash.
func (c *Catalog) Trashed(v *volume.Volume) backend.Data {
	parent, name := c.Disk.Trashed(v)
	return backend.Data{Parent: parent, Name: name, Volume: v}
}

// FillDraft calls write with a draft's content, and then syncs that.
func (c *Catalog) FillDraft(v *volume.Volume, write func(tree.Place) error) error {
	data := c.Draft(v)
	return c.Backend(v).Open(data, func(to tree.Place) error {
		if err := write(to); err != nil {
			return err
		}
		return data.Parent.Change("syncfs", data.Name, to.Dir.SyncFilesystem)
	})
}

// WithData calls use with a volume's backend and data. Missing data is ErrNotFound.
func (c *Catalog) WithData(v *volume.Volume, use func(backend.Backend, backend.Data) error) error {
	parent, name, err := c.Disk.Locate(v)
	if err != nil {
		return c.dataError(v, err)
	}
	defer parent.Close()
	found, err := parent.Stat(name)
	b := c.Backend(v)
	switch file := b.Traits().File; {
	case err != nil:
		return c.dataError(v, err)
	case v.OwnFilesystem && !found.MountRoot:
		return volume.ErrNotFound.Errorf("the data of volume %s is missing: it is a filesystem of its own, "+
			"so mount it at %s on node %s", v.ID, c.HostPath(v), c.Node.Name)
	case v.OwnFilesystem:
		root, err := parent.Enter(name)
		if err != nil {
			return err
		}
		defer root.Close()
		return use(ownFilesystem{b, c.Node.State}, backend.Data{Parent: root, Name: ".", Volume: v})
	case found.MountRoot:
		return c.dataError(v, unix.EXDEV)
	case file && !found.IsFile(), !file && !found.IsDir():
		return c.dataError(v, unix.ENOTDIR)
	}
	return use(b, backend.Data{Parent: parent, Name: name, Volume: v})
}

func (c *Catalog) dataError(v *volume.Volume, err error) error {
	where := fmt.Sprintf("%s on node %s", c.HostPath(v), c.Node.Name)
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

// ownFilesystem is the backend of a volume that was a mount point when it was adopted.
type ownFilesystem struct {
	backend.Backend
	state *nodestate.State
}

// Users leaves out the host's other mounts of the filesystem, such as the one that the directory is bound from.
func (b ownFilesystem) Users(data backend.Data) ([]string, error) {
	users, err := b.Backend.Users(data)
	return slices.DeleteFunc(users, func(point string) bool {
		noted, _ := b.state.MountedAt(point)
		return noted == "" && !pause.IsPodMount(point)
	}), err
}

// CheckData fails unless a volume's data is at its path.
func (c *Catalog) CheckData(v *volume.Volume) error {
	return c.WithData(v, func(backend.Backend, backend.Data) error { return nil })
}

// CheckMounted gives ErrNotFound unless the volume is mounted at path.
func (c *Catalog) CheckMounted(v *volume.Volume, path string) error {
	return c.WithData(v, func(b backend.Backend, data backend.Data) error {
		if found, statErr := linux.StatPath(path); statErr == nil && found.MountRoot {
			if serves, err := b.Serves(data, found); err != nil || serves {
				return err
			}
		}
		return volume.ErrNotFound.Errorf("volume %s is not mounted at %q: give the path where it was published",
			v.ID, path)
	})
}

// Detach frees what the node still holds for a volume, such as a loop device. It fails with ErrRefused if anything
// uses the volume. Missing data has no users.
func (c *Catalog) Detach(v *volume.Volume) error {
	if c.Entry(v).Readers > 0 {
		return volume.ErrRefused.Errorf("%s %s is being copied: try again when that is done", Noun(v), v.ID)
	}
	err := c.WithData(v, func(b backend.Backend, data backend.Data) error {
		users, err := b.Users(data)
		if err != nil {
			return err
		}
		if len(users) > 0 {
			return volume.ErrRefused.Errorf("volume %s is in use at %s: stop its pods first", v.ID, users[0])
		}
		return b.Release(data)
	})
	if errors.Is(err, volume.ErrNotFound) {
		return nil
	}
	return err
}

// DetachIfUnused frees a raw device that a killed driver left attached.
func (c *Catalog) DetachIfUnused(v *volume.Volume) {
	if err := c.Detach(v); err != nil && !errors.Is(err, volume.ErrRefused) {
		klog.ErrorS(err, "Cannot release a volume", "volume", v.ID)
	}
}

// ForgetInBackend comes before a volume is erased, so that a crash leaves the record that leads back here.
func (c *Catalog) ForgetInBackend(v *volume.Volume) error {
	if b := c.Backend(v); b != nil {
		return b.Forget(c.Disk.Root(), v)
	}
	return nil
}
