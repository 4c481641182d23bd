package testenv

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// From linux/ext4.h and xfs_fs.h, which agree.
const (
	shutDown   = 0x8004587d
	noLogFlush = 2
)

// CutPower stops an ext4 or XFS at once: what it has not synced never reaches its device, and all later calls on it
// fail. It refuses if anything but the test's own image is mounted at Path. Any goroutine may call it.
func (f *Filesystem) CutPower() error {
	root, err := os.Open(f.Path)
	if err != nil {
		return err
	}
	defer root.Close()
	var stat unix.Stat_t
	if err := unix.Fstat(int(root.Fd()), &stat); err != nil {
		return err
	}
	if backingFile(fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(stat.Dev), unix.Minor(stat.Dev))) != f.image {
		return fmt.Errorf("%s is not on the loop device of %s, so it is not the test's to shut down", f.Path, f.image)
	}
	return os.NewSyscallError("shut down "+f.Path, unix.IoctlSetPointerInt(int(root.Fd()), shutDown, noLogFlush))
}

// PowerOn mounts the filesystem afresh, which replays its journal. Its users must have let go of it.
func (f *Filesystem) PowerOn() {
	f.t.Helper()
	f.Unmount()
	// Removing the mount point also takes the mount from any namespace that has copied it since.
	Must(f.t, errors.Join(os.Remove(f.Path), os.Mkdir(f.Path, 0o755)))
	// While the device is attached, mount would bring back the same filesystem with all that it has cached.
	Eventually(f.t, func() error { return NoLoops(f.t, f.image) })
	f.Mount()
}
