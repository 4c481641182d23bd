// Package dir keeps a volume as a plain directory, bind-mounted into the pod. Nothing holds it to its size.
package dir

import (
	"context"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Backend implements backend.Backend.
type Backend struct{}

func (Backend) Traits() backend.Traits { return backend.Traits{Name: volume.Dir} }

func (Backend) Accepts(_ *linux.Dir, class volume.Class) (bool, error) { return !class.Hard, nil }

func (Backend) Make(_ context.Context, data backend.Data) error {
	if err := data.Parent.Mkdir(data.Name, 0o700); err != nil {
		return err
	}
	return data.WithDir(func(root *linux.Dir) error { return backend.InitRoot(root, data.Volume.Root) })
}

func (Backend) Mount(data backend.Data, target string, flags volume.MountFlags) error {
	return data.WithDir(func(root *linux.Dir) error {
		return linux.Bind(root.Fd(), target, backend.MountAttributes(flags))
	})
}

func (Backend) Serves(data backend.Data, mountPoint linux.Stat) (bool, error) {
	root, err := data.Parent.Stat(data.Name)
	return err == nil && root.FileID == mountPoint.FileID, err
}

func (Backend) Users(data backend.Data) (mountPoints []string, err error) {
	err = data.WithDir(func(root *linux.Dir) (err error) {
		mountPoints, err = root.MountPoints()
		return err
	})
	return mountPoints, err
}

func (Backend) Open(data backend.Data, use func(tree.Place) error) error {
	return data.WithDir(func(root *linux.Dir) error { return use(tree.Place{Dir: root}) })
}

func (Backend) Measure(data backend.Data, pace func(entries int) error) (backend.Use, error) {
	size, err := tree.Measure(data.Parent, data.Name, pace)
	return backend.Use{Size: size, Taken: size.Bytes}, err
}

// A directory needs nothing beside itself, and its size is only a figure in its record.

func (Backend) Limits(*volume.Volume) backend.Limits     { return backend.Limits{} }
func (Backend) Prepare(*linux.Dir, *volume.Volume) error { return nil }
func (Backend) Forget(*linux.Dir, *volume.Volume) error  { return nil }
func (Backend) Unmounted(linux.Stat) error               { return nil }
func (Backend) Release(backend.Data) error               { return nil }
func (Backend) Flush(backend.Data) error                 { return nil }
func (Backend) CanGrow(*volume.Volume) error             { return nil }

func (Backend) Grow(data backend.Data, _ int64) error {
	_, err := data.Parent.Stat(data.Name)
	return err
}
