package linux

import (
	"errors"

	"golang.org/x/sys/unix"
)

// From linux/fs.h.
const (
	freezeFilesystem = 0xc0045877
	thawFilesystem   = 0xc0045878
)

// FreezeFilesystem blocks all writers of the directory's filesystem and makes it clean on its device. It cannot be
// interrupted, and the freeze outlives this process and every mount. It fails with EBUSY if that is frozen already.
func (d *Dir) FreezeFilesystem() error {
	return d.failed("freeze", "", unix.IoctlSetInt(d.fd, freezeFilesystem, 0))
}

// ThawFilesystem undoes FreezeFilesystem, and reports whether there was a freeze to undo.
func (d *Dir) ThawFilesystem() (wasFrozen bool, err error) {
	err = unix.IoctlSetInt(d.fd, thawFilesystem, 0)
	if errors.Is(err, unix.EINVAL) {
		return false, nil
	}
	return err == nil, d.failed("thaw", "", err)
}

// LoopBehind opens the loop device that the directory's filesystem is on, or gives nil if it is on anything else.
func (d *Dir) LoopBehind() (*Loop, error) {
	const loopMajor = 7
	self, err := d.Stat("")
	if err != nil || unix.Major(self.Device) != loopMajor {
		return nil, err
	}
	number, _ := LoopNumber(self.Device)
	loop, err := OpenLoop(number)
	if loop != nil && loop.Device != self.Device {
		loop.Close()
		return nil, nil
	}
	return loop, err
}

// Claimed reports whether something has the device to itself, as a filesystem does while it is mounted or frozen.
func (l *Loop) Claimed() (bool, error) {
	fd, err := unix.Open(ProcPath(l.Fd()), unix.O_RDONLY|unix.O_EXCL|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.EBUSY) {
		return true, nil
	}
	if err != nil {
		return false, err
	}
	return false, unix.Close(fd)
}
