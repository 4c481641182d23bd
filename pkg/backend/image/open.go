package image

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

// Open implements backend.Backend. A snapshot is mounted read-only.
func (Backend) Open(data backend.Data, use func(tree.Place) error) error {
	if data.Volume.Block {
		return use(tree.Place{Dir: data.Parent, Name: data.Name})
	}
	return withRoot(data, func(root *linux.Dir) error { return use(tree.Place{Dir: root}) })
}

// Flush implements backend.Backend. A raw device has a page cache of its own.
func (Backend) Flush(data backend.Data) error {
	if !data.Volume.Block {
		return nil
	}
	loop, err := find(data)
	if loop == nil {
		return err
	}
	defer loop.Close()
	if err := unix.Fsync(loop.Fd()); err != nil {
		return os.NewSyscallError("sync "+loop.Path(), err)
	}
	return nil
}
