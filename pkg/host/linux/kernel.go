package linux

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// CheckKernel says what the kernel lacks for the driver to serve volumes, and the fix. It asks the kernel and ignores
// its version, since vendors backport and sandboxes leave out. It changes nothing and needs no privilege.
func CheckKernel() error {
	var missing []string
	// Each call is given a bad argument, so that a kernel that has it does nothing.
	for _, call := range []struct {
		name   string
		number uintptr
	}{{"openat2", unix.SYS_OPENAT2}, {"open_tree", unix.SYS_OPEN_TREE}, {"move_mount", unix.SYS_MOVE_MOUNT}} {
		const bad = ^uintptr(0)
		if _, _, errno := unix.Syscall6(call.number, bad, 0, bad, 0, bad, 0); errors.Is(errno, unix.ENOSYS) {
			missing = append(missing, call.name)
		}
	}
	// These came in Linux 5.8, as did LOOP_CONFIGURE, and a syncfs that reports failed writes. The last cannot be
	// probed or replaced, and without it a move could erase the only good copy.
	var x unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, "/", 0, unix.STATX_MNT_ID, &x)
	if err != nil || x.Mask&unix.STATX_MNT_ID == 0 || x.Attributes_mask&unix.STATX_ATTR_MOUNT_ROOT == 0 {
		missing = append(missing, "mount ids in statx")
	}
	if len(missing) == 0 {
		return nil
	}
	return fmt.Errorf("this node's kernel (%s) lacks %s: boot it with Linux 5.10 or later",
		KernelRelease(), strings.Join(missing, ", "))
}

// KernelRelease is what `uname -r` prints, for messages.
func KernelRelease() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // fails only for a bad pointer
	return unix.ByteSliceToString(name.Release[:])
}

// BootID tells this boot of the kernel from every other.
func BootID() (string, error) {
	text, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(text)), err
}
