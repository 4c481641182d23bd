// Package linux wraps the system calls that the driver needs. It holds no policy, and works from descriptors:
// most calls are methods of Dir, an open directory, and each that changes something goes through Dir.Change.
package linux

import (
	"errors"
	"io/fs"
	"os"
	"path"

	"golang.org/x/sys/unix"
)

// Hook sees each change made through a Dir before it happens, and can fail it. Tests stop operations with it.
type Hook func(op, path string) error

// ErrSkipStep, from a Hook, leaves the change out and reports success. Tests show with it that they would miss a sync.
var ErrSkipStep = errors.New("skip this step")

// Dir is an open directory. Names given to its methods are single path elements unless a method says otherwise.
type Dir struct {
	fd   int
	path string
	hook Hook
	// wholeFileFlags are for ReadFile and WriteFile, here and below.
	wholeFileFlags int

	syncs    *sharedSync // nil without ShareSyncs
	openedAt *uint64     // the last of syncs when Sub(".") gave this directory
}

const (
	dirFlags = unix.O_RDONLY | unix.O_DIRECTORY
	// confined follows no link and enters no other mount.
	confined = unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV
	// rooted follows links as a process whose root is the directory would.
	rooted = unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS
)

// OpenDir opens a directory by a path of this process. Directories opened from it share its hook, which may be nil.
func OpenDir(name string, hook Hook) (*Dir, error) {
	dir, err := (&Dir{fd: unix.AT_FDCWD, hook: hook}).openDir(name, name, 0)
	if errors.Is(err, unix.ENOSYS) {
		return nil, errors.New("this kernel has no openat2: use Linux 5.10 or later")
	}
	return dir, err
}

// Close releases the descriptor.
func (d *Dir) Close() { _ = unix.Close(d.fd) }

// Fd is the descriptor, valid until Close.
func (d *Dir) Fd() int { return d.fd }

// Path is the path of an entry, for messages only.
func (d *Dir) Path(name string) string { return path.Join(d.path, name) }

// Sub opens a directory by a relative path that holds no link and crosses no mount.
func (d *Dir) Sub(relative string) (*Dir, error) {
	sub, err := d.openDir(relative, d.Path(relative), confined)
	if err == nil && relative == "." && d.syncs != nil {
		sub.syncs, sub.openedAt = d.syncs, new(d.syncs.last())
	}
	return sub, err
}

// Enter opens a directory that may be a mount point, and is no link.
func (d *Dir) Enter(name string) (*Dir, error) {
	return d.openDir(name, d.Path(name), confined&^unix.RESOLVE_NO_XDEV)
}

// Resolve opens a directory by an absolute path, with d as the root of that path and of every link in it.
func (d *Dir) Resolve(absolute string) (*Dir, error) { return d.openDir(absolute, absolute, rooted) }

func (d *Dir) openDir(name, fullPath string, resolve uint64) (*Dir, error) {
	fd, err := openat2(d.fd, name, dirFlags, 0, resolve)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: fullPath, Err: err}
	}
	return &Dir{fd: fd, path: fullPath, hook: d.hook, wholeFileFlags: d.wholeFileFlags}, nil
}

// ResolveStat describes the file that an absolute path leads to, resolved as by Resolve.
func (d *Dir) ResolveStat(absolute string) (Stat, error) {
	fd, err := openat2(d.fd, absolute, unix.O_PATH, 0, rooted)
	if err != nil {
		return Stat{}, &fs.PathError{Op: "stat", Path: absolute, Err: err}
	}
	file := Dir{fd: fd, path: absolute}
	defer file.Close()
	return file.Stat("")
}

// Open opens a file that is neither a link nor a mount. A new file gets mode 0600.
func (d *Dir) Open(name string, flags int) (*os.File, error) {
	fd, err := d.open(name, flags)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), d.Path(name)), nil
}

func (d *Dir) open(name string, flags int) (int, error) {
	var mode uint64
	if flags&unix.O_CREAT != 0 {
		mode = 0o600
	}
	fd, err := openat2(d.fd, name, flags, mode, confined)
	return fd, d.failed("open", name, err)
}

// ReadFile reads a file of at most limit bytes.
func (d *Dir) ReadFile(name string, limit int64) ([]byte, error) {
	fd, err := d.open(name, unix.O_RDONLY|unix.O_NONBLOCK|d.wholeFileFlags) // a FIFO must not hang the caller
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	data, err := readAll(fd, make([]byte, 0, 1024), limit)
	return data, d.failed("read", name, err)
}

// Names lists the directory, in no order.
func (d *Dir) Names() ([]string, error) {
	file, err := d.Open(".", dirFlags)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	return file.Readdirnames(-1)
}

// Has reports whether the directory has an entry of this name.
func (d *Dir) Has(name string) (bool, error) {
	_, err := d.Stat(name)
	return err == nil, IgnoreMissing(err)
}

// IgnoreMissing turns "no such file" into success.
func IgnoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (d *Dir) failed(op, name string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: d.Path(name), Err: err}
}

func openat2(dirfd int, name string, flags int, mode, resolve uint64) (int, error) {
	how := unix.OpenHow{Flags: uint64(flags | unix.O_CLOEXEC), Mode: mode, Resolve: resolve}
	for {
		// EAGAIN asks for another try: a rename or mount elsewhere raced with a "..".
		fd, err := unix.Openat2(dirfd, name, &how)
		if !errors.Is(err, unix.EINTR) && (!errors.Is(err, unix.EAGAIN) || flags&unix.O_NONBLOCK != 0) {
			return fd, err
		}
	}
}
