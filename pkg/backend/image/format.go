package image

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"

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

// Each release of mkfs turns on more features, and a kernel mounts no filesystem with one that it does not know.
// So images are made with a fixed set, which Linux 5.10 knows.

// ext4FeatureArgs starts from "none", which sets aside the features in mke2fs.conf.
func ext4FeatureArgs(context.Context) []string {
	return []string{"-O", "none,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg," +
		"sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum"}
}

// xfsFeatures has bigtime on, which needs Linux 5.10 itself: without it no file could have a time past 2038.
var xfsFeatures = map[string][]string{
	"-m": {"crc=1", "finobt=1", "reflink=1", "bigtime=1", "rmapbt=0", "inobtcount=0", "metadir=0"},
	"-i": {"sparse=1", "nrext64=0", "exchange=0"},
	"-n": {"ftype=1", "parent=0"},
}

// xfsFeatureArgs leaves out the features that this mkfs.xfs predates, since it would refuse even to turn them off.
func xfsFeatureArgs(ctx context.Context) (args []string) {
	usage, _ := exec.CommandContext(ctx, "mkfs.xfs").CombinedOutput() // with no device it lists its options, and fails
	for section, settings := range xfsFeatures {
		for _, setting := range settings {
			if name, _, _ := strings.Cut(setting, "="); bytes.Contains(usage, []byte(name+"=")) {
				args = append(args, section, setting)
			}
		}
	}
	return args
}

// feature is a bit in a superblock, and the first Linux that mounts a filesystem with it.
type feature struct {
	format, name string
	offset       int
	mask         byte
	since        []int
}

// The bytes that hold the features which came after Linux 5.8.
const (
	ext4ReadOnlyCompat = 1024 + 0x64 + 2
	xfsReadOnlyCompat  = 212 + 3
	xfsIncompat        = 216 + 3
)

// recentFeatures has the latest first.
var recentFeatures = []feature{
	{"ext4", "orphan_file", ext4ReadOnlyCompat, 0x01, []int{5, 15}}, // the bit is set until a clean unmount
	{"xfs", "metadir", xfsIncompat - 1, 0x01, []int{6, 13}},
	{"xfs", "parent", xfsIncompat, 0x80, []int{6, 10}},
	{"xfs", "exchange", xfsIncompat, 0x40, []int{6, 10}},
	{"xfs", "nrext64", xfsIncompat, 0x20, []int{5, 19}},
	{"xfs", "bigtime", xfsIncompat, 0x08, []int{5, 10}},
	{"xfs", "inobtcount", xfsReadOnlyCompat, 0x08, []int{5, 10}},
}

// mountAdvice says what to do about an image that the kernel has refused, for which it gives no reason but EINVAL.
func mountAdvice(data backend.Data) string {
	block := make([]byte, blockBytes)
	if file, err := data.Parent.Open(data.Name, os.O_RDONLY); err == nil {
		_, _ = io.ReadFull(file, block) // what cannot be read shows no feature
		_ = file.Close()
	}
	release := linux.KernelRelease()
	if f := featureAfter(release, formatOf(data.Volume), block); f != nil {
		return fmt.Sprintf("its %s has the feature %s, and this node runs Linux %s: boot it with %d.%d or later",
			f.format, f.name, release, f.since[0], f.since[1])
	}
	return "the node's dmesg says more; check a copy of it with fsck"
}

// featureAfter finds in an image's first block the latest feature that came after a release of Linux.
func featureAfter(release string, of *format, block []byte) *feature {
	var major, minor int
	if _, err := fmt.Sscanf(release, "%d.%d", &major, &minor); err != nil || !of.hasMagic(block) {
		return nil
	}
	for _, f := range recentFeatures {
		if f.format == of.name && block[f.offset]&f.mask != 0 && slices.Compare(f.since, []int{major, minor}) > 0 {
			return &f
		}
	}
	return nil
}

func (f *format) hasMagic(block []byte) bool {
	if f.name == xfs.name {
		return bytes.HasPrefix(block, []byte("XFSB"))
	}
	return bytes.HasPrefix(block[1024+0x38:], []byte{0x53, 0xef})
}
