package cgroup

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

const (
	markPrefix   = "user.localpath-csi."
	maxMarkBytes = 64
)

// SetMark puts a short text on the group, or removes it if it is empty. Every process sees it, and it goes with the
// group. It is an extended attribute, which both versions have had since Linux 5.7.
func (g *Group) SetMark(name, value string) error {
	return g.withFd(func(fd int) error {
		if value != "" {
			return os.NewSyscallError("fsetxattr", unix.Fsetxattr(fd, markPrefix+name, []byte(value), 0))
		}
		if err := unix.Fremovexattr(fd, markPrefix+name); !errors.Is(err, unix.ENODATA) {
			return os.NewSyscallError("fremovexattr", err)
		}
		return nil
	})
}

// Mark gives what SetMark has put on the group, or "".
func (g *Group) Mark(name string) (value string, err error) {
	err = g.withFd(func(fd int) error {
		text := make([]byte, maxMarkBytes)
		n, err := unix.Fgetxattr(fd, markPrefix+name, text)
		if err == nil {
			value = string(text[:n])
		} else if !errors.Is(err, unix.ENODATA) {
			return os.NewSyscallError("fgetxattr", err)
		}
		return nil
	})
	return value, err
}

func (g *Group) withFd(use func(fd int) error) error {
	file, err := g.dir.Open(".", unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	return use(int(file.Fd()))
}
