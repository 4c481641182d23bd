package mirror

import (
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

// Stamping says when a write through a shared mapping moves a file's times.
// A pass can skip only files whose times tell.
type Stamping int

const (
	// StampsUnknown is assumed of a filesystem that is neither well known nor probed. Every pass reads every file.
	StampsUnknown Stamping = iota
	// StampsOnFlush is for times that have moved once the file has been synced, as on FUSE and virtiofs.
	StampsOnFlush
	// StampsOnWrite is for times that move at the first write to a page after the filesystem was synced.
	StampsOnWrite
)

const (
	// Someone else's sync can make one round pass by chance.
	probeRounds = 3
	// maxSkew is how far a file server's clock may be from ours. It is well within landing.
	maxSkew = 500 * time.Millisecond
)

func filesystemType(fd int) (uint32, error) {
	var fs unix.Statfs_t
	err := unix.Fstatfs(fd, &fs)
	return uint32(fs.Type), err
}

func wellKnown(filesystem uint32) bool {
	switch filesystem {
	case unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.F2FS_SUPER_MAGIC:
		return true
	}
	return false
}

// ProbeStamping tries a filesystem out, on a file that has the given name in scratch only until it is open.
// The type does not tell: an overlay behaves like its upper layer, unless it is volatile, and FUSE like its server.
//
// Proving that nobody writes would not do instead. An idle database keeps its files open, and an overlay
// grants a read lease on a file that is still mapped for writing.
func ProbeStamping(scratch *linux.Dir, name string) (Stamping, error) {
	filesystem, err := filesystemType(scratch.Fd())
	if err != nil {
		return StampsUnknown, err
	}
	if wellKnown(filesystem) {
		return StampsOnWrite, nil
	}
	file, err := createUnlinked(scratch, name)
	if err != nil {
		return StampsUnknown, err
	}
	defer file.Close()
	if _, err := file.Write([]byte{1}); err != nil {
		return StampsUnknown, err
	}
	p := probe{fd: int(file.Fd())}
	if p.page, err = unix.Mmap(p.fd, 0, 1, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		return StampsUnknown, os.NewSyscallError("mmap", err)
	}
	defer func() { _ = unix.Munmap(p.page) }()
	nothing := func(int) error { return nil }
	switch {
	case !p.stamps(flushFile, flushFile):
		return StampsUnknown, p.err
	// FUSE's syncfs does not wait for the server.
	// The first test leaves no write under way that could pass the second by landing late.
	case filesystem != unix.FUSE_SUPER_MAGIC && p.stamps(flushFile, nothing) && p.stamps(unix.Syncfs, nothing):
		return StampsOnWrite, nil
	}
	return StampsOnFlush, nil
}

var creatingProbe sync.Mutex

func createUnlinked(dir *linux.Dir, name string) (*os.File, error) {
	creatingProbe.Lock()
	defer creatingProbe.Unlock()
	file, err := dir.Open(name, os.O_RDWR|os.O_CREATE|os.O_EXCL)
	if err != nil {
		return nil, err
	}
	if err := unix.Unlinkat(dir.Fd(), name, 0); err != nil {
		return nil, errors.Join(os.NewSyscallError("unlink", err), file.Close())
	}
	return file, nil
}

type probe struct {
	fd   int
	page []byte
	err  error
}

// stamps reports whether a write to a page that was dirty sets the file's time to the present,
// with these steps around it.
func (p *probe) stamps(before, after func(fd int) error) bool {
	for range probeRounds {
		var stat unix.Stat_t
		p.err = errors.Join(p.write(), before(p.fd), unix.Futimes(p.fd, []unix.Timeval{{Sec: 1e9}, {Sec: 1e9}}))
		earliest := time.Now().Add(-maxSkew)
		p.err = errors.Join(p.err, p.write(), after(p.fd), unix.Fstat(p.fd, &stat))
		if stat.Mtim.Nsec == 0 { // the filesystem may keep whole seconds
			earliest = earliest.Truncate(time.Second)
		}
		if stamp := time.Unix(stat.Mtim.Unix()); p.err != nil || stamp.Before(earliest) || time.Until(stamp) > maxSkew {
			return false
		}
	}
	return true
}

// write has the kernel store into the mapping, so that a full disk gives an error and not SIGBUS.
func (p *probe) write() error {
	zeros, err := os.Open("/dev/zero")
	if err != nil {
		return err
	}
	defer zeros.Close()
	_, err = io.ReadFull(zeros, p.page)
	return err
}
