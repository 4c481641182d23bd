package linux

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// deviceNodes is a tmpfs in no mount table, kept until the process ends. A container's /dev will not do:
// it lacks disks that came after its start, and a name there may since have passed to another device.
var deviceNodes struct {
	sync.Mutex
	root int // 0 until it is mounted
}

// deviceNode gives a path, as a C string, to the block device that the directory's filesystem is on.
func (d *Dir) deviceNode() (*byte, error) {
	self, err := d.Stat("")
	if err != nil {
		return nil, err
	}
	deviceNodes.Lock()
	defer deviceNodes.Unlock()
	if deviceNodes.root == 0 {
		root, err := mountDetached("tmpfs")
		if err != nil {
			return nil, mountError("tmpfs", err)
		}
		deviceNodes.root = root
	}
	path := fmt.Sprint(ProcPath(deviceNodes.root), "/", self.Device)
	if err := unix.Mknod(path, unix.S_IFBLK, int(self.Device)); err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, os.NewSyscallError("mknod", err)
	}
	return unix.BytePtrFromString(path)
}
