package linux

import (
	"strconv"

	"golang.org/x/sys/unix"
)

const descriptorsPath = "/proc/self/fd/"

// descriptors stays open, since walking its path would take half the time of each Reopen.
var descriptors, errDescriptors = unix.Open(descriptorsPath, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)

// ProcPath is a path that leads to whatever the descriptor refers to.
func ProcPath(fd int) string { return descriptorsPath + strconv.Itoa(fd) }

// Reopen opens whatever the descriptor refers to.
func Reopen(fd, flags int) (int, error) {
	if errDescriptors != nil {
		return -1, errDescriptors
	}
	return unix.Openat(descriptors, strconv.Itoa(fd), flags|unix.O_CLOEXEC, 0)
}
