package linux

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

// writeSysfs sets an attribute under /sys. That can be read-only even in a privileged container: a network
// namespace has one sysfs, and containerd first mounts the pod's read-only for the sandbox. kind's nodes have no
// writable one either. A sysfs of a fresh network namespace shows the same block devices.
func writeSysfs(path, value string) error {
	err := os.WriteFile(path, []byte(value), 0)
	if !errors.Is(err, unix.EROFS) {
		return err
	}
	root, mountErr := freshSysfs()
	if mountErr != nil {
		return fmt.Errorf("%w, and mounting another sysfs failed (%w): run the driver privileged", err, mountErr)
	}
	defer func() { _ = unix.Close(root) }()
	return os.WriteFile(ProcPath(root)+strings.TrimPrefix(path, "/sys"), []byte(value), 0)
}

// freshSysfs gives a mount that is attached nowhere, and goes when its descriptor is closed.
func freshSysfs() (root int, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // and if the thread cannot return to its namespace, it ends with the goroutine
		var home *os.File
		if home, err = os.Open("/proc/thread-self/ns/net"); err != nil {
			return
		}
		defer home.Close()
		if err = unix.Unshare(unix.CLONE_NEWNET); err == nil {
			root, err = mountDetached("sysfs")
		}
		if unix.Setns(int(home.Fd()), unix.CLONE_NEWNET) == nil {
			runtime.UnlockOSThread()
		}
	}()
	<-done
	return root, err
}

// mountDetached mounts a filesystem that needs no device.
func mountDetached(fstype string) (int, error) {
	config, err := unix.Fsopen(fstype, unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1, err
	}
	defer func() { _ = unix.Close(config) }()
	if err := unix.FsconfigCreate(config); err != nil {
		return -1, err
	}
	return unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, 0)
}
