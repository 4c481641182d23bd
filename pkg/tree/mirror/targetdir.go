package mirror

import (
	"errors"
	"path"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

// What an entry is estimated to take, beside a file's data.
const (
	diskBlock = 4096
	dirBytes  = diskBlock
	nameBytes = 256
)

const openFlags = unix.O_RDWR | unix.O_NOFOLLOW | unix.O_NOATIME | unix.O_CLOEXEC

func wholeBlocks(bytes int64) int64 { return (bytes + diskBlock - 1) &^ (diskBlock - 1) }

func dataBytes(s *unix.Stat_t) int64 { return min(s.Blocks*512, wholeBlocks(s.Size)) }

// TargetDir is the SinkDir of a Target.
type TargetDir struct {
	target *Target
	fd     int
}

func (d *TargetDir) Close(a *Attrs) error {
	defer unix.Close(d.fd)
	if a == nil {
		return nil
	}
	return d.target.setAttrs(tree.Inode{Fd: d.fd}, a)
}

func (d *TargetDir) Special(name string, a *Attrs) error {
	err := d.target.replace(d.fd, name, nameBytes+int64(len(a.Symlink)), func() error {
		return d.target.owners.Create(d.fd, a.UID, a.GID, func() error {
			if a.Mode&unix.S_IFMT == unix.S_IFLNK {
				return unix.Symlinkat(a.Symlink, d.fd, name)
			}
			return unix.Mknodat(d.fd, name, a.Mode&unix.S_IFMT, int(a.Rdev))
		})
	})
	if err != nil {
		return err
	}
	fd, err := tree.OpenPath(d.fd, name, nil)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return d.target.setAttrs(tree.Inode{Fd: fd, PathOnly: true}, a)
}

func (d *TargetDir) Link(name, to string) error {
	parent, err := tree.OpenDeep(d.target.to.Dir.Fd(), path.Dir(to))
	if err != nil {
		return err
	}
	defer unix.Close(parent)
	var existing, first unix.Stat_t
	if tree.Lstat(d.fd, name, &existing) == nil && tree.Lstat(parent, path.Base(to), &first) == nil &&
		existing.Ino == first.Ino {
		return nil
	}
	link := func() error { return d.target.owners.Link(parent, path.Base(to), d.fd, name) }
	return d.target.replace(d.fd, name, nameBytes, link)
}

func (d *TargetDir) File(name string, a *Attrs, from *Content) error {
	f, err := d.Open(name, a)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := f.fill(from); err != nil {
		return err
	}
	if from.inOnlyPass {
		d.target.writeBackNowAndThen()
	}
	return f.Finish(a)
}

// Open gives the file that has the name if it can be patched, else a new one.
func (d *TargetDir) Open(name string, a *Attrs) (*TargetFile, error) {
	f := &TargetFile{target: d.target, Size: a.Size}
	var found unix.Stat_t
	patching := false
	open := func() (err error) {
		// With the usual modes this saves a chmod. Until it has its owner, nobody else may write to it.
		f.fd, err = unix.Openat(d.fd, name, openFlags|unix.O_CREAT|unix.O_EXCL, 0o600|a.Mode&0o755)
		patching = errors.Is(err, unix.EEXIST) && !d.target.reflinks &&
			unix.Fstatat(d.fd, name, &found, unix.AT_SYMLINK_NOFOLLOW) == nil && tree.IsFile(&found) &&
			d.target.mayPatch(&found, a.Linked) && d.target.owners.MayRewrite(&found, a.UID)
		if patching {
			f.fd, err = unix.Openat(d.fd, name, openFlags, 0)
		}
		return err
	}
	err := d.target.replace(d.fd, name, nameBytes, func() error {
		return d.target.owners.Create(d.fd, a.UID, a.GID, open)
	})
	if err != nil {
		return nil, err
	}
	if patching {
		f.OldSize, err = min(found.Size, a.Size), d.target.reserve(-nameBytes)
		if found.Size > a.Size {
			err = errors.Join(err, f.shrink(func() error { return unix.Ftruncate(f.fd, a.Size) }))
		}
	}
	if err := errors.Join(err, f.noteSource(a)); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// OpenExisting is Open for a sender that knows what the file holds, and sends only the rest.
func (d *TargetDir) OpenExisting(name string, a *Attrs) (*TargetFile, error) {
	var found unix.Stat_t
	err := unix.Fstatat(d.fd, name, &found, unix.AT_SYMLINK_NOFOLLOW)
	if err != nil || !tree.IsFile(&found) {
		return nil, errors.Join(errors.New("the copy lacks a file that it was known to have"), err)
	}
	f := &TargetFile{target: d.target, Size: a.Size, OldSize: min(found.Size, a.Size), getsChanges: true}
	if f.fd, err = unix.Openat(d.fd, name, openFlags, 0); err != nil {
		return nil, err
	}
	if found.Size > a.Size {
		if err := f.shrink(func() error { return unix.Ftruncate(f.fd, a.Size) }); err != nil {
			f.Close()
			return nil, err
		}
	}
	return f, nil
}

// Vacate removes what has a name that is about to be made anew, if that takes much room.
func (d *TargetDir) Vacate(name string) error {
	var found unix.Stat_t
	err := unix.Fstatat(d.fd, name, &found, unix.AT_SYMLINK_NOFOLLOW)
	if err != nil || !tree.IsDir(&found) && found.Size <= SmallFile {
		return linux.IgnoreMissing(err)
	}
	return d.target.remove(d.fd, name)
}

// mayPatch is false for a file whose other names may stand for another file of the source.
func (t *Target) mayPatch(s *unix.Stat_t, source linux.FileID) bool {
	if s.Nlink == 1 {
		return true
	}
	known, _ := t.sources.Load(s.Ino)
	return known == source
}

// noteSource records for mayPatch which inode of the source the file now stands for.
func (f *TargetFile) noteSource(a *Attrs) error {
	if a.Linked == (linux.FileID{}) {
		return nil // it gains no other name before it is opened again
	}
	var stat unix.Stat_t
	if err := unix.Fstat(f.fd, &stat); err != nil {
		return err
	}
	if a.Size > SmallFile {
		f.target.sources.Store(stat.Ino, a.Linked)
	} else {
		f.target.sources.Delete(stat.Ino)
	}
	return nil
}
