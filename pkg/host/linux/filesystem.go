package linux

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/ext4.h, xfs_fs.h and linux/fs.h.
const (
	ext4Resize = 0x40086610
	xfsGrow    = 0x4010586e
	noCopyFlag = 0x00800000
)

// Filesystem is a mounted filesystem that is in no mount table. It is unmounted by Close, or by the death of the
// process.
type Filesystem struct {
	mount  int
	device string
}

// OpenFilesystem mounts a device. If that is mounted already, the two mounts share one filesystem.
func OpenFilesystem(fstype, device string, options ...string) (*Filesystem, error) {
	context, err := unix.Fsopen(fstype, unix.FSOPEN_CLOEXEC)
	if errors.Is(err, unix.ENODEV) {
		err = fmt.Errorf("%w: this kernel has no %s; load its module, or use another fstype",
			errors.ErrUnsupported, fstype)
	}
	if err != nil {
		return nil, mountError(device, err)
	}
	defer func() { _ = unix.Close(context) }()
	err = unix.FsconfigSetString(context, "source", device)
	for _, option := range options {
		err = errors.Join(err, unix.FsconfigSetFlag(context, option))
	}
	if err == nil {
		err = unix.FsconfigCreate(context)
	}
	if err != nil {
		return nil, mountError(device, err)
	}
	mount, err := unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, 0)
	if err != nil {
		return nil, mountError(device, err)
	}
	return &Filesystem{mount: mount, device: device}, nil
}

// Close unmounts the filesystem, unless it was attached.
func (f *Filesystem) Close() { _ = unix.Close(f.mount) }

// Attach puts the mount at target, with attributes as for Bind.
func (f *Filesystem) Attach(target string, attributes uint64) error {
	return attach(f.mount, target, attributes)
}

// Root opens the filesystem's top directory.
func (f *Filesystem) Root() (*Dir, error) { return (&Dir{fd: f.mount, path: f.device}).Sub(".") }

// GrowExt4 grows the directory's filesystem to a number of its blocks.
func (d *Dir) GrowExt4(blocks uint64) error {
	return d.failed("grow", "", ioctl(d.fd, ext4Resize, unsafe.Pointer(&blocks)))
}

// CanGrowExt4 reports whether this process has CAP_SYS_RESOURCE, which GrowExt4 needs.
func CanGrowExt4() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective&(1<<unix.CAP_SYS_RESOURCE) != 0
}

// GrowXFS grows the directory's filesystem to a number of its blocks. A smaller number would shrink it.
func (d *Dir) GrowXFS(blocks uint64, inodePercent uint32) error {
	request := struct {
		blocks       uint64
		inodePercent uint32
	}{blocks, inodePercent}
	return d.failed("grow", "", ioctl(d.fd, xfsGrow, unsafe.Pointer(&request)))
}

// SyncFilesystem makes all changes to the directory's filesystem durable.
func (d *Dir) SyncFilesystem() error { return d.failed("sync", "", unix.Syncfs(d.fd)) }

// AwaitThaw waits for as long as the filesystem is frozen, and changes nothing. sub is a directory that is seldom
// locked. The kernel asks for write access before it looks for the name to remove.
func (d *Dir) AwaitThaw(sub string) error {
	return d.failed("write to", sub, IgnoreMissing(unix.Unlinkat(d.fd, sub+"/no such file", 0)))
}

// FilesystemType is "ext4" or "xfs", or empty for any other.
func (d *Dir) FilesystemType() string {
	var s unix.Statfs_t
	_ = unix.Fstatfs(d.fd, &s)
	return map[int64]string{unix.EXT4_SUPER_MAGIC: "ext4", unix.XFS_SUPER_MAGIC: "xfs"}[s.Type]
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
		_ = unix.IoctlSetPointerInt(int(file.Fd()), unix.FS_IOC_SETFLAGS, int(flags|noCopyFlag))
	}
}
