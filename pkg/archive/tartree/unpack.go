package tartree

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

const (
	chunkBytes = 1 << 20
	blockBytes = 4096
	inodeBytes = 512 // with its name

	kindDevices       = "device nodes"
	kindAppleDouble   = "AppleDouble (._) files of macOS's tar"
	kindForeignXattrs = "attributes that Linux cannot hold"
)

// Unpack unpacks an archive into an empty directory, or its one file into a zeroed image. Nothing else may write
// there. reserve is as in mirror.Options. After an error the place holds a part, which the caller removes.
func Unpack(ctx context.Context, r io.Reader, to tree.Place, reserve func(int64, bool) error) (LeftOut, error) {
	in, err := archive.NewReader(r)
	if err != nil {
		return nil, err
	}
	u := unpacker{
		ctx: ctx, in: in, to: to, reserve: func(bytes int64) error { return reserve(bytes, false) },
		leftOut: LeftOut{}, devices: map[string]bool{}, buffer: make([]byte, chunkBytes),
		owners: tree.NewDestination(to),
	}
	if to.Name != "" {
		return u.leftOut, u.image()
	}
	err = u.each(u.unpack)
	if in.ForeignAttributes > 0 {
		u.leftOut[kindForeignXattrs] += in.ForeignAttributes
	}
	return u.leftOut, errors.Join(err, u.leave())
}

type unpacker struct {
	ctx     context.Context
	in      *archive.Reader
	to      tree.Place
	owners  tree.Destination
	reserve func(bytes int64) error
	at      *openDir // nil if none is open
	leftOut LeftOut
	devices map[string]bool // that were left out, and so are their hard links
	buffer  []byte
}

func (u *unpacker) each(take func(*archive.Entry) error) error {
	for u.ctx.Err() == nil {
		e, err := u.in.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if err := take(e); err != nil {
			return fmt.Errorf("entry %s: %w", archive.Quote(e.Path), err)
		}
	}
	return u.ctx.Err()
}

func (u *unpacker) unpack(e *archive.Entry) error {
	if e.Companion != "" { // its directory is still the open one
		u.leftOut[kindAppleDouble]++
		if err := u.remove(path.Base(e.Companion)); err != nil {
			return err
		}
	}
	switch {
	case e.Path == "." && e.Type == tar.TypeDir:
		return errors.Join(u.leave(), u.setAttrs(u.to.Dir.Fd(), ".", e, true))
	case e.Path == ".":
		return errors.New("the volume's root can only be a directory")
	case u.isDevice(e):
		u.leftOut[kindDevices]++
		return nil
	}
	if err := u.enter(path.Dir(e.Path), e); err != nil {
		return err
	}
	name, stale := path.Base(e.Path), u.at.hasDefaultACL
	err := u.create(name, e)
	if errors.Is(err, unix.EEXIST) {
		stale, err = true, u.replace(name, e)
	}
	if errors.Is(err, unix.ENAMETOOLONG) {
		//nolint:staticcheck // a name
		return errors.New("Linux takes 255 bytes for a name, and 4095 for a symlink's text: shorten it")
	}
	if errors.Is(err, unix.EFBIG) {
		return fmt.Errorf("with its holes it has %d bytes, and the volume's filesystem takes no file that long: "+
			"pack the archive again without it", e.Size)
	}
	if err != nil || e.Type == tar.TypeLink {
		return err
	}
	return u.setAttrs(u.at.fd, name, e, stale)
}

// isDevice picks out what would open the node's disks to a pod. Character device 0:0 is only overlayfs's whiteout.
func (u *unpacker) isDevice(e *archive.Entry) bool {
	const remembered = 10000
	device := e.Type == tar.TypeBlock || e.Type == tar.TypeChar && e.Major|e.Minor != 0 ||
		e.Type == tar.TypeLink && u.devices[e.Link]
	if !device {
		delete(u.devices, e.Path)
	} else if len(u.devices) < remembered && len(e.Path) < unix.PathMax {
		u.devices[e.Path] = true
	}
	return device
}

// create makes an entry in the open directory, or fails with EEXIST before it has read any data.
func (u *unpacker) create(name string, e *archive.Entry) error {
	bytes := int64(inodeBytes)
	if e.Type == tar.TypeDir || e.Type == tar.TypeSymlink && len(e.Link) >= 60 || len(e.Xattrs) > 0 {
		bytes += blockBytes // for what does not fit in the inode
	}
	if err := u.reserve(bytes); err != nil {
		return err
	}
	if e.Type == tar.TypeLink {
		return u.link(name, e.Link)
	}
	fd := -1
	err := u.owners.Create(u.at.fd, e.UID, e.GID, func() (err error) {
		switch dirfd := u.at.fd; e.Type {
		case tar.TypeDir:
			return unix.Mkdirat(dirfd, name, 0o700)
		case tar.TypeSymlink:
			return unix.Symlinkat(e.Link, dirfd, name)
		case tar.TypeFifo:
			return unix.Mknodat(dirfd, name, unix.S_IFIFO, 0)
		case tar.TypeChar:
			return unix.Mknodat(dirfd, name, unix.S_IFCHR, 0)
		}
		fd, err = unix.Openat(u.at.fd, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
		return err
	})
	if err != nil || fd < 0 {
		return err
	}
	file := os.NewFile(uintptr(fd), "it")
	return errors.Join(u.fill(file, e), file.Close()) // NFS tells of a failed write at the close
}

func (u *unpacker) fill(file *os.File, e *archive.Entry) error {
	err := u.eachChunk(e, func(chunk []byte, offset int64) error {
		first, end := offset/blockBytes, (offset+int64(len(chunk))+blockBytes-1)/blockBytes
		if err := u.reserve((end - first) * blockBytes); err != nil {
			return err
		}
		_, err := file.WriteAt(chunk, offset)
		return err
	})
	if err != nil || len(e.Data) == 1 && e.Data[0].Length == e.Size {
		return err
	}
	return file.Truncate(e.Size)
}

func (u *unpacker) eachChunk(e *archive.Entry, write func(chunk []byte, offset int64) error) error {
	for _, extent := range e.Data {
		for done := int64(0); done < extent.Length; done += chunkBytes {
			chunk := u.buffer[:min(extent.Length-done, chunkBytes)]
			if err := errors.Join(u.ctx.Err(), u.in.Fill(chunk)); err != nil {
				return err
			}
			if err := write(chunk, extent.Offset+done); err != nil {
				return err
			}
		}
	}
	return nil
}

func (u *unpacker) link(name, target string) error {
	dirfd, err := tree.OpenDeep(u.to.Dir.Fd(), path.Dir(target))
	if err == nil {
		defer unix.Close(dirfd)
		err = u.owners.Link(dirfd, path.Base(target), u.at.fd, name)
	}
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) ||
		errors.Is(err, unix.EPERM) {
		return fmt.Errorf("it is a hard link to %s, which is outside the archive or is no file in it",
			archive.Quote(target))
	}
	return err
}

// replace lets the later of two entries win. A directory keeps what it holds.
func (u *unpacker) replace(name string, e *archive.Entry) error {
	if e.Type == tar.TypeLink && e.Link == e.Path { // how GNU tar writes a file that it was given twice
		return nil
	}
	if e.Type == tar.TypeDir {
		if fd, err := tree.OpenDir(u.at.fd, name); err == nil {
			return unix.Close(fd)
		}
	}
	if err := u.remove(name); err != nil {
		return err
	}
	return u.create(name, e)
}

func (u *unpacker) remove(name string) error {
	var stat unix.Stat_t
	if err := tree.Lstat(u.at.fd, name, &stat); err != nil {
		return err
	}
	flags := 0
	if tree.IsDir(&stat) {
		flags = unix.AT_REMOVEDIR
	}
	err := tree.Unlink(u.at.fd, name, flags)
	if errors.Is(err, unix.ENOTEMPTY) {
		return errors.New("it would replace a directory that holds files: pack the archive again with one of the two")
	}
	if err != nil || stat.Nlink > 1 {
		return err
	}
	return u.reserve(-stat.Blocks * 512)
}

// image writes the archive's one file over a raw disk image, whose blocks are reserved already.
func (u *unpacker) image() error {
	file, err := u.to.Dir.Open(u.to.Name, unix.O_WRONLY)
	if err != nil {
		return err
	}
	defer file.Close()
	stat, err := file.Stat()
	if err != nil {
		return err
	}
	found := false
	err = u.each(func(e *archive.Entry) error {
		switch {
		case e.Type == tar.TypeDir || strings.HasPrefix(path.Base(e.Path), "._"):
			return nil
		case e.Type != tar.TypeReg || found:
			return errors.New("a raw block volume takes an archive of one file, its image: " +
				"import this one as a filesystem")
		case e.Size > stat.Size():
			return fmt.Errorf("the image has %d bytes, and the volume %d: %w", e.Size, stat.Size(), unix.ENOSPC)
		}
		found = true
		return u.eachChunk(e, func(chunk []byte, offset int64) error {
			if bytes.Count(chunk, []byte{0}) == len(chunk) {
				return nil
			}
			_, err := file.WriteAt(chunk, offset)
			return err
		})
	})
	if err == nil && !found {
		return errors.New("the archive holds no image for a raw block volume")
	}
	return err
}
