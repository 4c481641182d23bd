package mirror

import (
	"errors"
	"path"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

// What an entry is reckoned to take, beside a file's data.
const (
	diskBlock = 4096
	dirBytes  = diskBlock
	nameBytes = 256
)

func wholeBlocks(bytes int64) int64 { return (bytes + diskBlock - 1) &^ (diskBlock - 1) }

func dataBytes(s *unix.Stat_t) int64 { return min(s.Blocks*512, wholeBlocks(s.Size)) }

type targetDir struct {
	*target
	fd int
}

func (d *targetDir) release(a *attrs) error {
	defer unix.Close(d.fd)
	if a == nil {
		return nil
	}
	return d.describe(inode{fd: d.fd}, a)
}

func (d *targetDir) special(name string, a *attrs) error {
	err := d.replace(d.fd, name, nameBytes+int64(len(a.target)), func() error {
		if a.Mode&unix.S_IFMT == unix.S_IFLNK {
			return unix.Symlinkat(a.target, d.fd, name)
		}
		return unix.Mknodat(d.fd, name, a.Mode&unix.S_IFMT, int(a.Rdev))
	})
	if err != nil {
		return err
	}
	fd, err := openPath(d.fd, name)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return d.describe(inode{fd: fd, pathOnly: true}, a)
}

func (d *targetDir) link(name, to string) error {
	parent, err := openDeep(d.to.Dir.Fd(), path.Dir(to))
	if err != nil {
		return err
	}
	defer unix.Close(parent)
	var mine, first unix.Stat_t
	if unix.Fstatat(d.fd, name, &mine, unix.AT_SYMLINK_NOFOLLOW) == nil &&
		unix.Fstatat(parent, path.Base(to), &first, unix.AT_SYMLINK_NOFOLLOW) == nil && mine.Ino == first.Ino {
		return nil
	}
	return d.replace(d.fd, name, nameBytes, func() error { return unix.Linkat(parent, path.Base(to), d.fd, name, 0) })
}

func (d *targetDir) file(name string, a *attrs, from *content) error {
	f, err := d.open(name, a)
	if err != nil {
		return err
	}
	defer f.close()
	if err := f.fill(from); err != nil {
		return err
	}
	return f.finish(a)
}

// open gives the file that has the name if it can be patched, else a new one.
func (d *targetDir) open(name string, a *attrs) (*targetFile, error) {
	const flags = unix.O_RDWR | unix.O_NOFOLLOW | unix.O_NOATIME | unix.O_CLOEXEC
	f := &targetFile{target: d.target, size: a.Size}
	var found unix.Stat_t
	patching := false
	err := d.replace(d.fd, name, nameBytes, func() (err error) {
		f.fd, err = unix.Openat(d.fd, name, flags|unix.O_CREAT|unix.O_EXCL, 0o600)
		patching = errors.Is(err, unix.EEXIST) && !d.reflinks &&
			unix.Fstatat(d.fd, name, &found, unix.AT_SYMLINK_NOFOLLOW) == nil && isFile(&found) &&
			d.mayPatch(&found, a.Linked)
		if patching {
			f.fd, err = unix.Openat(d.fd, name, flags, 0)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	if patching {
		f.old, err = min(found.Size, a.Size), d.reserve(-nameBytes)
		if found.Size > a.Size {
			err = errors.Join(err, f.shrinking(func() error { return unix.Ftruncate(f.fd, a.Size) }))
		}
	}
	if err = errors.Join(err, f.noteSource(a)); err != nil {
		f.close()
		return nil, err
	}
	return f, nil
}

func (f *targetFile) noteSource(a *attrs) error {
	if a.Linked == (linux.FileID{}) {
		return nil // it gains no other name before it is opened again
	}
	var stat unix.Stat_t
	if err := unix.Fstat(f.fd, &stat); err != nil {
		return err
	}
	if a.Size > smallFile {
		f.sources.Store(stat.Ino, a.Linked)
	} else {
		f.sources.Delete(stat.Ino)
	}
	return nil
}
