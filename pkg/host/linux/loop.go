package linux

import (
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// The driver makes loop devices of its own, far above those that losetup hands out, and removes them after use.
// So its settings never reach another program, and kind's kubelet keeps the few device nodes that it has.
const (
	firstLoop = 256
	loopCount = 3840
)

// Loop is an open loop device with a file attached. It stays attached while it is open.
type Loop struct {
	Number int
	Device uint64
	node   *os.File
	info   *unix.LoopInfo64
}

// LoopOptions say how to attach a file.
type LoopOptions struct {
	Label    string
	ReadOnly bool
	// Raw keeps the device attached until Detach, and its sectors at 512 bytes on any disk.
	// Otherwise it detaches itself when its last user is gone, even if this process is killed.
	Raw bool
}

// AttachLoop attaches a file to a new loop device, with direct I/O where the disk allows it, and with discards off:
// they would punch holes in the file.
func AttachLoop(file *os.File, options LoopOptions) (*Loop, error) {
	config := unix.LoopConfig{Fd: uint32(file.Fd()), Size: 512, Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_DIRECT_IO}}
	copy(config.Info.File_name[:unix.LO_NAME_SIZE-1], options.Label)
	// Before Linux 5.19, discards pass the limit of 0 that tune sets. Up to 5.15 a device that has a key refuses them,
	// and with no cipher the key does nothing else. Later kernels ignore it.
	config.Info.Encrypt_key_size = 1
	if options.ReadOnly {
		config.Info.Flags |= unix.LO_FLAGS_READ_ONLY
	}
	if !options.Raw {
		config.Info.Flags |= unix.LO_FLAGS_AUTOCLEAR
	}
	start := rand.IntN(loopCount)
	for i := range loopCount {
		l, err := attachAt(firstLoop+(start+i)%loopCount, &config)
		if errors.Is(err, unix.EBUSY) || errors.Is(err, unix.ENXIO) {
			continue // another process has it, or has just removed it
		}
		if err != nil {
			return nil, fmt.Errorf("attach %s to a loop device: %w", file.Name(), err)
		}
		if err := l.tune(options.Raw); err != nil {
			return nil, errors.Join(err, l.Detach())
		}
		return l, nil
	}
	return nil, fmt.Errorf("all of the driver's %d loop devices are in use", loopCount)
}

func attachAt(number int, config *unix.LoopConfig) (*Loop, error) {
	if err := loopControl(unix.LOOP_CTL_ADD, number); err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, err
	}
	l, err := openLoopNode(number)
	if err != nil {
		return nil, err
	}
	if err = unix.IoctlLoopConfigure(l.Fd(), config); err == nil {
		l.info, err = unix.IoctlLoopGetStatus64(l.Fd())
	}
	if err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

func (l *Loop) tune(raw bool) error {
	if !raw && l.info.Flags&unix.LO_FLAGS_DIRECT_IO == 0 &&
		unix.IoctlSetInt(l.Fd(), unix.LOOP_SET_BLOCK_SIZE, 4096) == nil {
		// Larger blocks allow direct I/O on a disk of 4 KiB sectors. If this fails, the disk has none.
		_ = unix.IoctlSetInt(l.Fd(), unix.LOOP_SET_DIRECT_IO, 1)
	}
	return writeSysfs(loopSysfs(l.Number, "queue/discard_max_bytes"), "0")
}

// FindLoops opens the loop devices that a file is attached to. A name that the file's own starts with
// narrows the search; device and inode decide, since nodes that share a kernel have the same paths.
func FindLoops(file FileID, namePrefix string) (found []*Loop, err error) {
	attached, err := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, entry := range attached {
		var number int
		backing, _ := os.ReadFile(entry) // it may have been detached since
		if _, err := fmt.Sscanf(entry, "/sys/block/loop%d", &number); err != nil ||
			!strings.HasPrefix(filepath.Base(string(backing)), namePrefix) {
			continue
		}
		l, openErr := OpenLoop(number)
		err = errors.Join(err, openErr)
		if l != nil && l.Backing() == file {
			found = append(found, l)
		} else {
			l.Close()
		}
	}
	return found, err
}

// OpenLoop opens a loop device, or gives nil if it has no file.
func OpenLoop(number int) (*Loop, error) {
	l, err := openLoopNode(number)
	if err == nil {
		if l.info, err = unix.IoctlLoopGetStatus64(l.Fd()); err == nil {
			return l, nil
		}
		l.Close()
	}
	if errors.Is(err, unix.ENXIO) {
		return nil, nil
	}
	return nil, err
}

// DetachUnboundLoop detaches a loop device unless it is mounted or bound. Unlike OpenLoop, it works on a failed disk.
func DetachUnboundLoop(number int) error {
	l, err := openLoopNode(number)
	if err != nil {
		return err
	}
	if points, err := l.MountPoints(); err != nil || len(points) > 0 {
		l.Close()
		return err
	}
	return l.Detach()
}

// LoopNumber says which of the driver's loop devices has a device number.
func LoopNumber(device uint64) (number int, ours bool) {
	link, _ := os.Readlink(fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(device), unix.Minor(device)))
	number, err := strconv.Atoi(strings.TrimPrefix(filepath.Base(link), "loop"))
	return number, err == nil && number >= firstLoop
}

// Close lets go of the device. It may be called on nil.
func (l *Loop) Close() {
	if l != nil {
		_ = l.node.Close()
	}
}

// Fd is the descriptor of the device's node.
func (l *Loop) Fd() int { return int(l.node.Fd()) }

// Path is the device's node.
func (l *Loop) Path() string { return l.node.Name() }

// Backing is the attached file.
func (l *Loop) Backing() FileID { return FileID{Device: l.info.Device, Inode: l.info.Inode} }

// Label is the one in LoopOptions.
func (l *Loop) Label() string { return unix.ByteSliceToString(l.info.File_name[:]) }

// ReadOnly reports whether the device refuses writes.
func (l *Loop) ReadOnly() bool { return l.info.Flags&unix.LO_FLAGS_READ_ONLY != 0 }

// CancelDetach cancels a detach that waits for the device's last user.
func (l *Loop) CancelDetach() error {
	if l.info.Flags&unix.LO_FLAGS_AUTOCLEAR == 0 {
		return nil
	}
	l.info.Flags &^= unix.LO_FLAGS_AUTOCLEAR
	return os.NewSyscallError("keep "+l.Path(), unix.IoctlLoopSetStatus64(l.Fd(), l.info))
}

// LimitXFSRetries has an XFS on the device shut down once its metadata writes have failed for so many seconds, as it
// does at once for its log. By default, and with -1, it tries for ever.
func (l *Loop) LimitXFSRetries(seconds int) error {
	return writeSysfs(fmt.Sprintf("/sys/fs/xfs/loop%d/error/metadata/EIO/retry_timeout_seconds", l.Number),
		strconv.Itoa(seconds))
}

// Resize makes the device as long as its file is now.
func (l *Loop) Resize() error {
	return os.NewSyscallError("resize "+l.Path(), unix.IoctlSetInt(l.Fd(), unix.LOOP_SET_CAPACITY, 0))
}

// Detach closes the device, and has the kernel detach its file as soon as no one else uses it.
func (l *Loop) Detach() error {
	err := unix.IoctlSetInt(l.Fd(), unix.LOOP_CLR_FD, 0)
	l.Close()
	RemoveIdleLoop(l.Number)
	return os.NewSyscallError("detach "+l.Path(), err)
}

// RemoveIdleLoop removes one of the driver's loop devices. The kernel refuses while it is attached or open.
func RemoveIdleLoop(number int) {
	if number < firstLoop {
		return
	}
	for range 5 { // udev opens each device that changes
		if err := loopControl(unix.LOOP_CTL_REMOVE, number); !errors.Is(err, unix.EBUSY) {
			return
		}
		if _, err := os.Stat(loopSysfs(number, "loop")); err == nil {
			return
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func loopSysfs(number int, file string) string {
	return fmt.Sprintf("/sys/block/loop%d/%s", number, file)
}

func loopControl(request uint, number int) error {
	control, err := openDevice("/dev/loop-control", unix.S_IFCHR, unix.Mkdev(10, 237))
	if err != nil {
		return fmt.Errorf("%w: image volumes need the kernel's loop module and a privileged driver (%w)",
			errors.ErrUnsupported, err)
	}
	defer func() { _ = control.Close() }()
	return unix.IoctlSetInt(int(control.Fd()), request, number)
}

func openLoopNode(number int) (*Loop, error) {
	var major, minor uint32
	text, _ := os.ReadFile(loopSysfs(number, "dev"))
	if _, err := fmt.Sscanf(string(text), "%d:%d", &major, &minor); err != nil {
		return nil, unix.ENXIO
	}
	l := &Loop{Number: number, Device: unix.Mkdev(major, minor)}
	var err error
	l.node, err = openDevice("/dev/loop"+strconv.Itoa(number), unix.S_IFBLK, l.Device)
	return l, err
}

// openDevice makes the node if it is missing: a container's /dev has only the devices that existed when it started.
func openDevice(path string, kind uint32, device uint64) (*os.File, error) {
	node, err := os.OpenFile(path, os.O_RDWR, 0)
	if !errors.Is(err, fs.ErrNotExist) {
		return node, err
	}
	if err := unix.Mknod(path, kind|0o600, int(device)); err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, &fs.PathError{Op: "mknod", Path: path, Err: err}
	}
	return os.OpenFile(path, os.O_RDWR, 0)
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
	fd, err := Reopen(l.Fd(), unix.O_RDONLY|unix.O_EXCL)
	if errors.Is(err, unix.EBUSY) {
		return true, nil
	}
	if err != nil {
		return false, err
	}
	return false, unix.Close(fd)
}
