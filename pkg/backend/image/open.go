package image

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

// Open implements backend.Backend. A snapshot is mounted read-only.
func (Backend) Open(data backend.Data, use func(tree.Place) error) error {
	if data.Volume.Block {
		// A sync tells each descriptor of a failed write once, so one that copies share would tell only the first of
		// them.
		own, err := data.Parent.Sub(".")
		if err != nil {
			return err
		}
		defer own.Close()
		return use(tree.Place{Dir: own, Name: data.Name})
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
