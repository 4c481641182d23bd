package tartree

import (
	"archive/tar"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/archive"
)

// tarDirectory is the directory in which entries are being made. It gets its times back when it is left,
// so entries may come in any order, and nothing has to be remembered of the directories before.
type tarDirectory struct {
	path        string
	fd          int
	times       []unix.Timespec
	passesOnACL bool
}

// enter opens a directory for the entry e, after making what is missing of it.
func (u *tarUnpacker) enter(dir string, e *archive.Entry) error {
	if u.at != nil && u.at.path == dir {
		return nil
	}
	from, rest := u.to.Dir.Fd(), dir
	if u.at != nil && strings.HasPrefix(dir, u.at.path+"/") {
		from, rest = u.at.fd, dir[len(u.at.path)+1:]
	}
	err := u.move(from, rest, dir)
	if errors.Is(err, unix.ENOENT) {
		err = u.makeParents(dir, e)
	}
	if errors.Is(err, unix.ELOOP) || errors.Is(err, unix.ENOTDIR) {
		return fmt.Errorf("%s is or passes through a symlink or a file, and may lead outside the volume: "+
			"pack the files under their real names", archive.Quote(dir))
	}
	return err
}

// makeParents gives directories that the archive does not list to the owner of the first entry in them.
func (u *tarUnpacker) makeParents(dir string, e *archive.Entry) error {
	parent := &archive.Entry{
		Type: tar.TypeDir, Mode: 0o755, UID: e.UID, GID: e.GID, Modified: e.Modified, Accessed: e.Accessed,
	}
	if err := u.move(u.to.Dir.Fd(), ".", "."); err != nil {
		return err
	}
	end := -1
	for name := range strings.SplitSeq(dir, "/") {
		end += 1 + len(name)
		err := u.move(u.at.fd, name, dir[:end])
		if errors.Is(err, unix.ENOENT) {
			if err = u.create(name, parent); err == nil {
				err = errors.Join(u.describe(u.at.fd, name, parent, u.at.passesOnACL), u.move(u.at.fd, name, dir[:end]))
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// move makes a directory below from the open one. path is its name from the root.
func (u *tarUnpacker) move(from int, relative, path string) error {
	fd, err := openDeep(from, relative)
	if err != nil {
		return err
	}
	var stat unix.Stat_t
	if err := errors.Join(u.ctx.Err(), u.leave(), unix.Fstat(fd, &stat)); err != nil {
		_ = unix.Close(fd)
		return err
	}
	_, noACL := unix.Fgetxattr(fd, archive.DefaultACL, nil)
	u.at = &tarDirectory{path: path, fd: fd, times: []unix.Timespec{stat.Atim, stat.Mtim}, passesOnACL: noACL == nil}
	return nil
}

func (u *tarUnpacker) leave() error {
	at := u.at
	if at == nil {
		return nil
	}
	u.at = nil
	defer unix.Close(at.fd)
	return unix.UtimesNanoAt(at.fd, ".", at.times, 0)
}
