package linux

import (
	"errors"
	"fmt"
	"math"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/quota.h, linux/dqblk_xfs.h and linux/fs.h, which x/sys does not cover.
const (
	projectQuota     = 2
	qGetQuota        = 0x800007
	qSetQuota        = 0x800008
	qGetNextQuota    = 0x800009
	qGetState        = 'X'<<8 + 8
	qifLimits        = 1 | 4
	projectsEnforced = 1 << 5
	quotaBlock       = 1024

	fsGetXattr     = 0x801c581f
	fsSetXattr     = 0x401c5820
	projectInherit = 0x200
)

type dqblk struct {
	blockHard, blockSoft, bytes  uint64
	inodeHard, inodeSoft, inodes uint64
	_                            [2]uint64
	valid                        uint32
	project                      uint32 // only from qGetNextQuota
}

func (q *dqblk) quota() Quota {
	return Quota{
		MaxBytes: int64(q.blockHard) * quotaBlock, MaxInodes: int64(q.inodeHard), Bytes: int64(q.bytes),
		Inodes: int64(q.inodes),
	}
}

type fsxattr struct {
	flags   uint32
	_       [2]uint32
	project uint32
	_       [3]uint32
}

// Quota is one project's limits and use. A limit of 0 is none.
type Quota struct {
	MaxBytes, MaxInodes int64
	Bytes, Inodes       int64
}

// EnforcesProjectQuotas reports whether the directory's filesystem holds projects to their limits.
func (d *Dir) EnforcesProjectQuotas() bool {
	state := struct {
		version, _ int8
		flags      uint16
		_          [39]uint32
	}{version: 1}
	return d.quotactl(qGetState, 0, unsafe.Pointer(&state)) == nil && state.flags&projectsEnforced != 0
}

// Quota reads a project of the directory's filesystem. One that was never used is all zero.
func (d *Dir) Quota(project uint32) (Quota, error) {
	var q dqblk
	if err := d.quotactl(qGetQuota, project, unsafe.Pointer(&q)); err != nil && !errors.Is(err, unix.ENOENT) {
		return Quota{}, d.failed("read quota of", "", err)
	}
	return q.quota(), nil
}

// EachQuota visits the projects that have a file or a limit, from first up.
func (d *Dir) EachQuota(first uint32, visit func(project uint32, q Quota)) error {
	for next := first; next < math.MaxInt32; {
		var q dqblk
		if err := d.quotactl(qGetNextQuota, next, unsafe.Pointer(&q)); errors.Is(err, unix.ENOENT) {
			return nil
		} else if err != nil {
			return d.failed("list quotas of", "", err)
		}
		visit(q.project, q.quota())
		next = min(q.project, math.MaxInt32) + 1
	}
	return nil
}

// SetQuota sets a project's hard limits.
func (d *Dir) SetQuota(project uint32, maxBytes, maxInodes int64) error {
	q := dqblk{blockHard: uint64(maxBytes+quotaBlock-1) / quotaBlock, inodeHard: uint64(maxInodes), valid: qifLimits}
	return d.Change("set quota of", "", func() error { return d.quotactl(qSetQuota, project, unsafe.Pointer(&q)) })
}

// Project is the project that new files in the directory join, or 0.
func (d *Dir) Project() (uint32, error) {
	var x fsxattr
	if err := ioctl(d.fd, fsGetXattr, unsafe.Pointer(&x)); err != nil || x.flags&projectInherit == 0 {
		return 0, d.failed("read project of", "", err)
	}
	return x.project, nil
}

// SetProject puts the directory, and all that is made in it from now on, in a project.
func (d *Dir) SetProject(project uint32) error {
	return d.Change("set project of", "", func() error { return SetProject(d.fd, project, true) })
}

// SetProject puts an open file or directory in a project.
func SetProject(fd int, project uint32, isDir bool) error {
	var x fsxattr
	if err := ioctl(fd, fsGetXattr, unsafe.Pointer(&x)); err != nil {
		return err
	}
	x.project = project
	if isDir {
		x.flags |= projectInherit
	}
	return ioctl(fd, fsSetXattr, unsafe.Pointer(&x))
}

func (d *Dir) quotactl(command, project uint32, argument unsafe.Pointer) error {
	request := uintptr(command<<8 | projectQuota)
	_, _, errno := unix.Syscall6(unix.SYS_QUOTACTL_FD, uintptr(d.fd), request, uintptr(project),
		uintptr(argument), 0, 0)
	if errors.Is(errno, unix.ENOSYS) { // before Linux 5.14, only its device can name a filesystem
		node, err := d.deviceNode()
		if err != nil {
			return err
		}
		_, _, errno = unix.Syscall6(unix.SYS_QUOTACTL,
			request, uintptr(unsafe.Pointer(node)), uintptr(project), uintptr(argument), 0, 0)
	}
	if errno != 0 {
		return os.NewSyscallError("quotactl", errno)
	}
	return nil
}

func ioctl(fd int, request uintptr, argument unsafe.Pointer) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(argument)); errno != 0 {
		return errno
	}
	return nil
}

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
		root, err := mountDetached("tmpfs", "")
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
