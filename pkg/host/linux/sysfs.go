package linux

import (
	"errors"
	"fmt"
	"os"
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
	var root int
	mountErr := OnScratchThread(func() (err error) {
		if err = unix.Unshare(unix.CLONE_NEWNET); err == nil {
			root, err = mountDetached("sysfs", "")
		}
		return err
	})
	if mountErr != nil {
		return fmt.Errorf("%w, and mounting another sysfs failed (%w): run the driver privileged", err, mountErr)
	}
	defer func() { _ = unix.Close(root) }()
	return os.WriteFile(ProcPath(root)+strings.TrimPrefix(path, "/sys"), []byte(value), 0)
}
