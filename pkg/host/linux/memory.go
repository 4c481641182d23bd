package linux

import (
	"crypto/rand"
	"fmt"
	"path/filepath"
	"regexp"

	"golang.org/x/sys/unix"
)

// tmpfs gives a directory 20 bytes for each entry, "." and ".." included, and no block.
const emptyTmpfsDirSize = 40

var ramDisk = regexp.MustCompile(`^z?ram\d+`)

// MemoryKind names what keeps the directory in memory, such as "tmpfs". It is empty if the files outlive a reboot,
// as far as can be told: neither a loop device's file nor the device under an overlay is followed.
func (d *Dir) MemoryKind() string {
	var s unix.Statfs_t
	if err := unix.Fstatfs(d.fd, &s); err != nil {
		return ""
	}
	switch uint32(s.Type) {
	case unix.TMPFS_MAGIC:
		return "tmpfs"
	case unix.RAMFS_MAGIC:
		return "ramfs"
	case unix.OVERLAYFS_SUPER_MAGIC:
		// These are the upper layer's figures, and only memory can have no size.
		if s.Blocks == 0 || d.makesTmpfsDirs() {
			return "an overlay on tmpfs"
		}
		return ""
	}
	return ramDiskUnder(d.sysfsDevice())
}

// makesTmpfsDirs tells an overlay's upper layer by a new directory. The layer's path in the mount table is of no use:
// it is often that of an initramfs or of a container's host.
func (d *Dir) makesTmpfsDirs() bool {
	name := ".localpath-probe-" + rand.Text()
	if unix.Mkdirat(d.fd, name, 0o700) != nil {
		return false
	}
	made, err := d.Stat(name)
	_ = unix.Unlinkat(d.fd, name, unix.AT_REMOVEDIR)
	return err == nil && made.Size == emptyTmpfsDirSize && made.Allocated == 0
}

// sysfsDevice is the folder in /sys of the directory's block device. It need not exist.
func (d *Dir) sysfsDevice() string {
	home, err := d.home()
	if err != nil {
		return ""
	}
	if home.FSType == "btrfs" { // whose device number is made up
		return "/sys/class/block/" + filepath.Base(home.Source)
	}
	return fmt.Sprintf("/sys/dev/block/%d:%d", home.Major, home.Minor)
}

// ramDiskUnder finds a zram or brd device at or below a block device, as under LVM.
func ramDiskUnder(link string) string {
	device, err := filepath.EvalSymlinks(link)
	if link == "" || err != nil {
		return ""
	}
	if name := filepath.Base(device); ramDisk.MatchString(name) {
		return "the RAM disk " + name
	}
	parts, _ := filepath.Glob(device + "/slaves/*")
	for _, part := range parts {
		if found := ramDiskUnder(part); found != "" {
			return found
		}
	}
	return ""
}
