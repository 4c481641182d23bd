package tree

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const entriesPerThrottle = 256

// Size is what a tree takes from its filesystem.
type Size struct{ Bytes, Inodes int64 }

// Measure adds up the blocks and inodes of an entry of parent and all below it, counting hard links once.
// Every few hundred entries it calls throttle with their count so far. That may sleep, or end the walk with an error.
func Measure(parent *linux.Dir, name string, throttle func(entries int) error) (Size, error) {
	if _, err := parent.Stat(name); err != nil && !linux.IsRefused(err) {
		return Size{}, err
	}
	var size Size
	entries := 0
	linked := map[linux.FileID]struct{}{} // kept to the end, since a file may gain links during the walk
	err := Walk(parent.Fd(), name, Visitor{takesStale: true, Entry: func(dirfd int, name string) (bool, error) {
		entries++
		if entries%entriesPerThrottle == 0 {
			if err := throttle(entries); err != nil {
				return false, err
			}
		}
		var x unix.Statx_t
		const wanted = unix.STATX_TYPE | unix.STATX_NLINK | unix.STATX_INO | unix.STATX_BLOCKS
		err := asOwner(dirfd, maySearch, func() error {
			return unix.Statx(dirfd, name, unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT, wanted, &x)
		})
		if err != nil || x.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 && name != "." {
			return false, ignoreChanged(err)
		}
		isDir := x.Mode&unix.S_IFMT == unix.S_IFDIR
		if !isDir && x.Nlink > 1 {
			id := linux.FileID{Device: unix.Mkdev(x.Dev_major, x.Dev_minor), Inode: x.Ino}
			if _, seen := linked[id]; seen {
				return false, nil
			}
			linked[id] = struct{}{}
		}
		size.Bytes += int64(x.Blocks) * 512
		size.Inodes++
		return isDir, nil
	}})
	if err != nil {
		return Size{}, fmt.Errorf("measure %s: %w", parent.Path(name), err)
	}
	return size, nil
}
