package linux

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/ext4.h, xfs_fs.h and linux/fs.h.
const (
	ext4Resize       = 0x40086610
	xfsGrow          = 0x4010586e
	freezeFilesystem = 0xc0045877
	thawFilesystem   = 0xc0045878
)

// Filesystem is a mounted filesystem that is in no mount table. Close, or the end of the process, unmounts it.
type Filesystem struct {
	mount  int
	device string
}

// OpenFilesystem mounts a device. If that is mounted already, the two mounts share one filesystem.
func OpenFilesystem(fstype, device string, options ...string) (*Filesystem, error) {
	mount, err := mountDetached(fstype, device, options...)
	if err != nil {
		return nil, mountError(device, err)
	}
	return &Filesystem{mount: mount, device: device}, nil
}

// mountDetached gives a mount that is attached nowhere, and goes when its descriptor is closed. device may be empty.
func mountDetached(fstype, device string, options ...string) (int, error) {
	config, err := unix.Fsopen(fstype, unix.FSOPEN_CLOEXEC)
	if errors.Is(err, unix.ENODEV) {
		err = fmt.Errorf("%w: this kernel has no %s; load its module, or use another fstype",
			errors.ErrUnsupported, fstype)
	}
	if err != nil {
		return -1, err
	}
	defer unix.Close(config)
	if device != "" {
		err = unix.FsconfigSetString(config, "source", device)
	}
	for _, option := range options {
		err = errors.Join(err, unix.FsconfigSetFlag(config, option))
	}
	if err != nil {
		return -1, err
	}
	if err := unix.FsconfigCreate(config); err != nil {
		return -1, err
	}
	return unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, 0)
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

// AwaitThaw waits for as long as the filesystem is frozen, and changes nothing. sub is a directory that is seldom
// locked. The kernel asks for write access before it looks for the name to remove.
func (d *Dir) AwaitThaw(sub string) error {
	return d.failed("write to", sub, IgnoreMissing(unix.Unlinkat(d.fd, sub+"/no such file", 0)))
}

// FilesystemType is "ext4" or "xfs", or empty for any other.
func (d *Dir) FilesystemType() string {
	magic, _ := d.FilesystemMagic()
	return map[uint32]string{unix.EXT4_SUPER_MAGIC: "ext4", unix.XFS_SUPER_MAGIC: "xfs"}[magic]
}

// FilesystemMagic is the type that statfs gives.
func (d *Dir) FilesystemMagic() (uint32, error) {
	var s unix.Statfs_t
	err := unix.Fstatfs(d.fd, &s)
	return uint32(s.Type), err
}
