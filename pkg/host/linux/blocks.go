package linux

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

const noCopyOnWrite = 0x00800000 // FS_NOCOW_FL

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

// Allocate gives a file blocks for a range, and changes neither its content nor its size.
func Allocate(file *os.File, offset, length int64) error {
	for {
		err := unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_KEEP_SIZE, offset, length)
		if err == nil {
			return nil
		}
		if !errors.Is(err, unix.EINTR) {
			return &fs.PathError{Op: "allocate", Path: file.Name(), Err: err}
		}
	}
}

// OverwriteInPlace asks btrfs to reuse an empty file's blocks, without which allocating them reserves nothing.
// Other filesystems do so anyway, and refuse the flag.
func OverwriteInPlace(file *os.File) {
	if flags, err := unix.IoctlGetUint32(int(file.Fd()), unix.FS_IOC_GETFLAGS); err == nil {
		_ = unix.IoctlSetPointerInt(int(file.Fd()), unix.FS_IOC_SETFLAGS, int(flags|noCopyOnWrite))
	}
}
