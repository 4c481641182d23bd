package image

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const xfsInodePercent = 25

// format is a filesystem that an image can hold.
type format struct {
	name         string
	limits       backend.Limits
	mkfsArgs     []string
	featureArgs  func(ctx context.Context) []string
	mountOptions []string
	grow         func(root *linux.Dir, blocks uint64) error
	// used reads the first block of an image that is not mounted.
	used func(block []byte) tree.Size
}

// Both formats use 4 KiB sectors, so that an image mounts on any disk, and neither discards the file's blocks.
var ext4 = format{
	name:   "ext4",
	limits: backend.Limits{MinSize: 8 << 20},
	// A new file reads as zeros, so the journal and the inode tables need no clearing, now or after the mount.
	mkfsArgs: []string{
		"-q", "-F", "-T", "default", "-b", "4096", "-I", "256", "-i", "16384", "-m", "0", "-E",
		"nodiscard,lazy_itable_init=1,lazy_journal_init=1",
	},
	featureArgs:  ext4FeatureArgs,
	mountOptions: []string{"noinit_itable"},
	grow:         (*linux.Dir).GrowExt4,
	used: func(block []byte) tree.Size {
		field := func(offset int) int64 { return int64(binary.LittleEndian.Uint32(block[1024+offset:])) }
		blocks, free, overhead := field(0x4)|field(0x150)<<32, field(0xc)|field(0x158)<<32, field(0x248)
		return tree.Size{Bytes: (blocks - free - overhead) * blockBytes, Inodes: field(0x0) - field(0x10)}
	},
}

var xfs = format{
	name: "xfs",
	// mkfs.xfs wants 300 MiB, and its log of 64 MiB would take too much of a small volume.
	limits: backend.Limits{MinSize: 240 << 20, Overhead: 64 << 20},
	mkfsArgs: []string{
		"-q", "-K", "-b", "size=4096", "-s", "size=4096", "-l", "size=64m", "-i",
		fmt.Sprint("maxpct=", xfsInodePercent),
	},
	featureArgs: xfsFeatureArgs,
	// Nodes that share a kernel may each mount a copy of one image.
	mountOptions: []string{"nouuid"},
	grow:         func(root *linux.Dir, blocks uint64) error { return root.GrowXFS(blocks, xfsInodePercent) },
	used: func(block []byte) tree.Size {
		field := func(offset int) int64 { return int64(binary.BigEndian.Uint64(block[offset:])) }
		blocks, free, log := field(8), field(144), field(96)>>32
		return tree.Size{Bytes: (blocks - free - log) * blockBytes, Inodes: field(128) - field(136)}
	},
}

func formatOf(v *volume.Volume) *format {
	if v.FSType == xfs.name {
		return &xfs
	}
	return &ext4
}

// make formats through a descriptor, so that no path can lead mkfs to another file.
func (f *format) make(ctx context.Context, file *os.File) error {
	args := slices.Concat([]string{linux.ProcPath(3)}, f.mkfsArgs, f.featureArgs(ctx))
	mkfs := exec.CommandContext(ctx, "mkfs."+f.name, args...)
	mkfs.ExtraFiles = []*os.File{file}
	if mkfs.Err != nil {
		return fmt.Errorf("%w: %w", errors.ErrUnsupported, mkfs.Err)
	}
	if output, err := mkfs.CombinedOutput(); err != nil {
		return fmt.Errorf("mkfs.%s: %w: %s", f.name, cmp.Or(ctx.Err(), err), bytes.TrimSpace(output))
	}
	return file.Sync()
}
