package linux

import (
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// Clone makes to share all the blocks of from, in one step.
func Clone(to, from *os.File) error {
	if err := unix.IoctlFileClone(int(to.Fd()), int(from.Fd())); err != nil {
		return &fs.PathError{Op: "reflink", Path: to.Name(), Err: err}
	}
	return nil
}

// CanClone reports whether files in the directory can share blocks. It leaves nothing behind.
func (d *Dir) CanClone() bool {
	var files [2]int
	for i := range files {
		fd, err := openat2(d.fd, ".", unix.O_TMPFILE|unix.O_RDWR, 0o600, confined)
		if err != nil {
			return false
		}
		defer func() { _ = unix.Close(fd) }()
		files[i] = fd
	}
	return unix.IoctlFileClone(files[0], files[1]) == nil
}
