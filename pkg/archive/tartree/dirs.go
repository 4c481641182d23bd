package tartree

import (
	"archive/tar"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

// openDir is the directory in which entries are being made. It gets its times back when it is left,
// so entries may come in any order, and nothing has to be remembered of the directories before.
type openDir struct {
	path          string
	fd            int
	times         []unix.Timespec
	hasDefaultACL bool
}

// enter opens a directory for the entry e, after making what is missing of it.
func (u *unpacker) enter(dir string, e *archive.Entry) error {
	if u.at != nil && u.at.path == dir {
		return nil
	}
	from, rest := u.to.Dir.Fd(), dir
	if u.at != nil && strings.HasPrefix(dir, u.at.path+"/") {
		from, rest = u.at.fd, dir[len(u.at.path)+1:]
	}
	err := u.chdir(from, rest, dir)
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
func (u *unpacker) makeParents(dir string, e *archive.Entry) error {
	parent := &archive.Entry{
		Type: tar.TypeDir, Mode: 0o755, UID: e.UID, GID: e.GID, Modified: e.Modified, Accessed: e.Accessed,
	}
	if err := u.chdir(u.to.Dir.Fd(), ".", "."); err != nil {
		return err
	}
	end := -1
	for name := range strings.SplitSeq(dir, "/") {
		end += 1 + len(name)
		err := u.chdir(u.at.fd, name, dir[:end])
		if errors.Is(err, unix.ENOENT) {
			if err = u.create(name, parent); err == nil {
				err = u.setAttrs(u.at.fd, name, parent, u.at.hasDefaultACL)
				err = errors.Join(err, u.chdir(u.at.fd, name, dir[:end]))
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// chdir leaves the open directory for the one at relative, below from. path is its name from the root.
func (u *unpacker) chdir(from int, relative, path string) error {
	fd, err := tree.OpenDeep(from, relative)
	if err != nil {
		return err
	}
	var stat unix.Stat_t
	if err := errors.Join(u.ctx.Err(), u.leave(), unix.Fstat(fd, &stat)); err != nil {
		_ = unix.Close(fd)
		return err
	}
	_, noACL := unix.Fgetxattr(fd, archive.DefaultACL, nil)
	u.at = &openDir{path: path, fd: fd, times: []unix.Timespec{stat.Atim, stat.Mtim}, hasDefaultACL: noACL == nil}
	return nil
}

func (u *unpacker) leave() error {
	at := u.at
	if at == nil {
		return nil
	}
	u.at = nil
	defer unix.Close(at.fd)
	return linux.AsOwner(at.fd, func() error { return unix.UtimesNanoAt(at.fd, "", at.times, unix.AT_EMPTY_PATH) })
}
