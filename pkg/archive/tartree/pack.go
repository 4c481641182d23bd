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
)

const tarImageName = "disk.img"

var tarTypes = map[uint32]byte{
	unix.S_IFREG: tar.TypeReg, unix.S_IFDIR: tar.TypeDir, unix.S_IFLNK: tar.TypeSymlink,
	unix.S_IFIFO: tar.TypeFifo, unix.S_IFCHR: tar.TypeChar, unix.S_IFBLK: tar.TypeBlock,
}

// LeftOut counts what was not carried into or out of an archive, by its kind in the plural.
type LeftOut map[string]int64

// WriteTar writes a place that holds still as an archive. After an error the archive has no end.
func WriteTar(ctx context.Context, w io.Writer, from Place, label archive.Label) (LeftOut, error) {
	p := tarPacker{
		ctx: ctx, out: archive.NewWriter(w, label), leftOut: LeftOut{},
		linked: map[linux.FileID]*tarLinked{}, buffer: make([]byte, unix.PathMax),
	}
	var err error
	if from.Name == "" {
		err = walkTree(from.Dir.Fd(), ".", &p)
	} else {
		err = p.image(from)
	}
	if err != nil {
		return nil, err
	}
	return p.leftOut, p.out.Close()
}

type tarPacker struct {
	ctx     context.Context
	out     *archive.Writer
	leftOut LeftOut
	at      []byte // the current directory, as "./a/b/"
	linked  map[linux.FileID]*tarLinked
	buffer  []byte
}

// tarLinked is a file that has more names to come.
type tarLinked struct {
	path  string
	names uint64
}

func (p *tarPacker) image(from Place) error {
	var stat unix.Stat_t
	if err := unix.Fstatat(from.Dir.Fd(), from.Name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return fmt.Errorf("read %s: %w", from.Dir.Path(from.Name), err)
	}
	return p.file(from.Dir.Fd(), from.Name, tarEntry(tarImageName, &stat))
}

func (p *tarPacker) entry(dirfd int, name string) (bool, error) {
	if err := p.ctx.Err(); err != nil {
		return false, err
	}
	var stat unix.Stat_t
	err := unix.Fstatat(dirfd, name, &stat, unix.AT_SYMLINK_NOFOLLOW)
	switch {
	case err != nil:
	case stat.Mode&unix.S_IFMT == unix.S_IFDIR:
		return true, nil
	case stat.Mode&unix.S_IFMT == unix.S_IFSOCK:
		p.leftOut["sockets"]++
	default:
		err = p.add(dirfd, name, &stat)
	}
	return false, p.failed(name, err)
}

// entered writes a directory right before what it holds, without which tar does not restore its time.
func (p *tarPacker) entered(fd int, name string) error {
	var stat unix.Stat_t
	err := unix.Fstat(fd, &stat)
	if err == nil {
		err = p.addWithXattrs(fd, ".", tarEntry(p.path(name), &stat), nil)
	}
	err = p.failed(name, err)
	p.at = append(append(p.at, name...), '/')
	return err
}

func (p *tarPacker) left(_ int, name string, cause error) error {
	if cause == nil {
		p.at = p.at[:len(p.at)-len(name)-1]
	}
	return p.failed(name, cause)
}

func (p *tarPacker) path(name string) string { return strings.TrimPrefix(string(p.at)+name, "./") }

func (p *tarPacker) failed(name string, err error) error {
	if errors.Is(err, unix.EXDEV) {
		p.leftOut["mounts of other filesystems"]++
	} else if err != nil {
		return fmt.Errorf("pack %s: %w", archive.Quote(p.path(name)), err)
	}
	return nil
}

func tarEntry(path string, stat *unix.Stat_t) *archive.Entry {
	return &archive.Entry{
		Path: path, Type: tarTypes[stat.Mode&unix.S_IFMT], Mode: stat.Mode & 0o7777, UID: stat.Uid, GID: stat.Gid,
		Modified: time.Unix(stat.Mtim.Unix()), Accessed: time.Unix(stat.Atim.Unix()),
		Major: unix.Major(stat.Rdev), Minor: unix.Minor(stat.Rdev),
	}
}

func (p *tarPacker) add(dirfd int, name string, stat *unix.Stat_t) (err error) {
	e, id := tarEntry(p.path(name), stat), linux.FileID{Device: stat.Dev, Inode: stat.Ino}
	if first := p.linked[id]; first != nil {
		if first.names--; first.names == 0 {
			delete(p.linked, id)
		}
		e.Type, e.Link = tar.TypeLink, first.path
		return p.out.Add(e, nil)
	}
	if e.Type == tar.TypeSymlink {
		n, err := unix.Readlinkat(dirfd, name, p.buffer)
		if err != nil {
			return err
		}
		e.Link = string(p.buffer[:n])
	}
	if e.Type == tar.TypeReg {
		err = p.file(dirfd, name, e)
	} else {
		err = p.addWithXattrs(dirfd, name, e, nil)
	}
	if err == nil && stat.Nlink > 1 {
		p.linked[id] = &tarLinked{path: e.Path, names: uint64(stat.Nlink) - 1} //nolint:unconvert // 32 bits on arm64
	}
	return err
}

func (p *tarPacker) file(dirfd int, name string, e *archive.Entry) error {
	seen, err := openPath(dirfd, name)
	if err != nil {
		return err
	}
	defer unix.Close(seen)
	var stat unix.Stat_t
	if err := unix.Fstat(seen, &stat); err != nil {
		return err
	}
	if !isFile(&stat) {
		return errors.New("it was replaced meanwhile")
	}
	fd, err := reopen(seen)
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
	if err := stretches(p.ctx, fd, 0, stat.Size, stat.Size, add, skip); err != nil {
		return err
	}
	e.Size, e.Data = stat.Size, data.List
	err = p.addWithXattrs(dirfd, name, e, file)
	if errors.Is(err, io.EOF) {
		return errors.New("it shrank meanwhile")
	}
	return err
}

func (p *tarPacker) addWithXattrs(dirfd int, name string, e *archive.Entry, content io.ReaderAt) error {
	xattrs, err := entryXattrs(dirfd, name)
	if err != nil {
		return err
	}
	e.Xattrs = make(map[string]string, len(xattrs))
	for _, x := range xattrs {
		e.Xattrs[x.name] = x.value
	}
	return p.out.Add(e, content)
}
