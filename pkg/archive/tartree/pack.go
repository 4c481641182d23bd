// Package tartree packs a tree or a disk image into an archive, and unpacks an archive that may be hostile into one.
// It is the part of backups that touches files, and so builds only for Linux.
package tartree

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

const imageName = "disk.img"

var entryTypes = map[uint32]byte{
	unix.S_IFREG: tar.TypeReg, unix.S_IFDIR: tar.TypeDir, unix.S_IFLNK: tar.TypeSymlink,
	unix.S_IFIFO: tar.TypeFifo, unix.S_IFCHR: tar.TypeChar, unix.S_IFBLK: tar.TypeBlock,
}

// LeftOut counts what was not carried into or out of an archive, by its kind in the plural.
type LeftOut map[string]int64

// Pack writes a place that nothing writes to as an archive. After an error the archive has no end.
func Pack(ctx context.Context, w io.Writer, from tree.Place, label archive.Label) (LeftOut, error) {
	p := packer{
		ctx: ctx, out: archive.NewWriter(w, label), leftOut: LeftOut{},
		linked: map[linux.FileID]*linkedFile{}, buffer: make([]byte, unix.PathMax),
	}
	var err error
	if from.Name == "" {
		err = tree.Walk(from.Dir.Fd(), ".", tree.Visitor{Entered: p.entered, Entry: p.entry, Left: p.left})
	} else {
		err = p.image(from)
	}
	if err != nil {
		return nil, err
	}
	return p.leftOut, p.out.Close()
}

type packer struct {
	ctx     context.Context
	out     *archive.Writer
	leftOut LeftOut
	at      []byte // the current directory, as "./a/b/"
	linked  map[linux.FileID]*linkedFile
	buffer  []byte
}

// linkedFile is a file that has more names to come.
type linkedFile struct {
	path  string
	names uint64
}

func (p *packer) image(from tree.Place) error {
	var stat unix.Stat_t
	if err := unix.Fstatat(from.Dir.Fd(), from.Name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return fmt.Errorf("read %s: %w", from.Dir.Path(from.Name), err)
	}
	return p.file(from.Dir.Fd(), from.Name, newEntry(imageName, &stat))
}

func (p *packer) entry(dirfd int, name string) (bool, error) {
	if err := p.ctx.Err(); err != nil {
		return false, err
	}
	var stat unix.Stat_t
	err := tree.Lstat(dirfd, name, &stat)
	switch {
	case err != nil:
	case tree.IsDir(&stat):
		return true, nil
	case stat.Mode&unix.S_IFMT == unix.S_IFSOCK:
		p.leftOut["sockets"]++
	default:
		err = p.add(dirfd, name, &stat)
	}
	return false, p.failed(name, err)
}

// entered writes a directory right before what it holds, without which tar does not restore its time.
func (p *packer) entered(fd int, name string) error {
	var stat unix.Stat_t
	err := tree.Fstat(fd, &stat)
	if err == nil {
		err = p.addWithXattrs(fd, ".", newEntry(p.path(name), &stat), nil)
	}
	err = p.failed(name, err)
	p.at = append(append(p.at, name...), '/')
	return err
}

func (p *packer) left(_ int, name string, cause error) error {
	if cause == nil {
		p.at = p.at[:len(p.at)-len(name)-1]
	}
	return p.failed(name, cause)
}

func (p *packer) path(name string) string { return strings.TrimPrefix(string(p.at)+name, "./") }

func (p *packer) failed(name string, err error) error {
	if errors.Is(err, unix.EXDEV) {
		p.leftOut["mounts of other filesystems"]++
	} else if err != nil {
		return fmt.Errorf("pack %s: %w", archive.Quote(p.path(name)), err)
	}
	return nil
}

func newEntry(path string, stat *unix.Stat_t) *archive.Entry {
	return &archive.Entry{
		Path: path, Type: entryTypes[stat.Mode&unix.S_IFMT], Mode: stat.Mode & 0o7777, UID: stat.Uid, GID: stat.Gid,
		Modified: time.Unix(stat.Mtim.Unix()), Accessed: time.Unix(stat.Atim.Unix()),
		Major: unix.Major(stat.Rdev), Minor: unix.Minor(stat.Rdev),
	}
}

func (p *packer) add(dirfd int, name string, stat *unix.Stat_t) (err error) {
	e, id := newEntry(p.path(name), stat), linux.FileID{Device: stat.Dev, Inode: stat.Ino}
	if first := p.linked[id]; first != nil {
		first.names--
		if first.names == 0 {
			delete(p.linked, id)
		}
		e.Type, e.Link = tar.TypeLink, first.path
		return p.out.Add(e, nil)
	}
	if e.Type == tar.TypeSymlink {
		if e.Link, err = tree.Readlink(dirfd, name, p.buffer); err != nil {
			return err
		}
	}
	if e.Type == tar.TypeReg {
		err = p.file(dirfd, name, e)
	} else {
		err = p.addWithXattrs(dirfd, name, e, nil)
	}
	if err == nil && stat.Nlink > 1 {
		p.linked[id] = &linkedFile{path: e.Path, names: uint64(stat.Nlink) - 1} //nolint:unconvert // 32 bits on arm64
	}
	return err
}

func (p *packer) file(dirfd int, name string, e *archive.Entry) error {
	var stat unix.Stat_t
	path, err := tree.OpenPath(dirfd, name, &stat)
	if err != nil {
		return err
	}
	defer unix.Close(path)
	if !tree.IsFile(&stat) {
		return errors.New("it was replaced meanwhile")
	}
	fd, err := tree.Reopen(path)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), name)
	defer file.Close()
	var data archive.Extents
	add := func(offset, length int64) error {
		data.Add(archive.Extent{Offset: offset, Length: length})
		return nil
	}
	if err := tree.EachExtent(p.ctx, fd, 0, stat.Size, stat.Size, add, nil); err != nil {
		return err
	}
	e.Size, e.Data = stat.Size, data.List
	err = p.addWithXattrs(dirfd, name, e, file)
	if errors.Is(err, io.EOF) {
		return errors.New("it shrank meanwhile")
	}
	return err
}

func (p *packer) addWithXattrs(dirfd int, name string, e *archive.Entry, content io.ReaderAt) error {
	var stat unix.Stat_t
	fd, err := tree.OpenPath(dirfd, name, &stat)
	if err != nil {
		return err
	}
	xattrs, err := tree.Inode{Fd: fd, PathOnly: true}.XattrsOf(&stat)
	_ = unix.Close(fd)
	if err != nil {
		return err
	}
	e.Xattrs = make(map[string]string, len(xattrs))
	for _, x := range xattrs {
		e.Xattrs[x.Name] = x.Value
	}
	return p.out.Add(e, content)
}
