package image

import (
	"errors"
	"fmt"
	"os"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Measure also takes back blocks that the file has lost, as when a pod zeroes a raw device or the disk was copied
// sparsely. A raw device counts as wholly used.
func (Backend) Measure(data backend.Data, _ func(entries int) error) (use backend.Use, err error) {
	found, err := refill(data)
	if !found.IsFile() {
		return use, err
	}
	use.Taken = found.Allocated // on ZFS, which allocates nothing ahead, the rest stays owed
	if err != nil && !errors.Is(err, errors.ErrUnsupported) {
		use.Unreserved = fmt.Sprintf("its image lacks blocks for %s, so a write may fail (%v). Free space on the disk",
			volume.FormatBytes(found.Size-found.Allocated), errors.Unwrap(err))
	}
	if data.Volume.Block {
		use.Bytes = data.Volume.Size
		return use, nil
	}
	use.Size, err = filesystemUse(data)
	return use, err
}

func filesystemUse(data backend.Data) (tree.Size, error) {
	points, err := Backend{}.Users(data)
	if err != nil {
		return tree.Size{}, err
	}
	for _, point := range points {
		if space, mounted := mountedSpace(point); mounted {
			return tree.Size{Bytes: space.Total - space.Free, Inodes: space.Inodes - space.FreeInodes}, nil
		}
	}
	file, err := data.Parent.Open(data.Name, os.O_RDONLY)
	if err != nil {
		return tree.Size{}, err
	}
	defer file.Close()
	block := make([]byte, blockBytes)
	if _, err := file.ReadAt(block, 0); err != nil {
		return tree.Size{}, err
	}
	return formatOf(data.Volume).used(block), nil
}

// mountedSpace reports false if the mount has gone meanwhile, which would give the figures of the disk below.
func mountedSpace(point string) (linux.Space, bool) {
	space, err := linux.SpaceAt(point)
	if err != nil {
		return space, false
	}
	found, err := linux.StatPath(point)
	return space, err == nil && found.MountRoot
}
