package tartree

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/archive"
)

const (
	tarChunkBytes = 1 << 20
	tarBlockBytes = 4096
	tarInodeBytes = 512 // with its name

	tarDevices           = "device nodes"
	tarCompanions        = "AppleDouble (._) files of macOS's tar"
	tarForeignAttributes = "attributes that Linux cannot hold"
)

// ReadTar unpacks an archive into an empty directory, or its one file into a zeroed image. Nothing else may write
// there. reserve is as in Options. After an error the place holds a part, which the caller removes.
func ReadTar(
	ctx context.Context, r io.Reader, to Place, reserve func(bytes int64, shared bool) error,
) (LeftOut, error) {
	in, err := archive.NewReader(r)
	if err != nil {
		return nil, err
	}
	u := tarUnpacker{
		ctx: ctx, in: in, to: to, reserve: func(bytes int64) error { return reserve(bytes, false) },
		leftOut: LeftOut{}, devices: map[string]bool{}, buffer: make([]byte, tarChunkBytes),
	}
	if to.Name != "" {
		return u.leftOut, u.image()
	}
	err = u.each(u.unpack)
	if in.ForeignAttributes > 0 {
		u.leftOut[tarForeignAttributes] += in.ForeignAttributes
	}
	return u.leftOut, errors.Join(err, u.leave())
}

type tarUnpacker struct {
	ctx     context.Context
	in      *archive.Reader
	to      Place
	reserve func(bytes int64) error
	at      *tarDirectory // nil if none is open
	leftOut LeftOut
	devices map[string]bool // that were left out, and so are their hard links
	buffer  []byte
}

func (u *tarUnpacker) each(take func(*archive.Entry) error) error {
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

func (u *tarUnpacker) unpack(e *archive.Entry) error {
	if e.Companion != "" { // its directory is still the open one
		u.leftOut[tarCompanions]++
		if err := u.remove(path.Base(e.Companion)); err != nil {
			return err
		}
	}
	switch {
	case e.Path == "." && e.Type == tar.TypeDir:
		return errors.Join(u.leave(), u.describe(u.to.Dir.Fd(), ".", e, true))
	case e.Path == ".":
		return errors.New("the volume's root can only be a directory")
	case u.isDevice(e):
		u.leftOut[tarDevices]++
		return nil
	}
	if err := u.enter(path.Dir(e.Path), e); err != nil {
		return err
	}
	name, stale := path.Base(e.Path), u.at.passesOnACL
	err := u.create(name, e)
	if errors.Is(err, unix.EEXIST) {
		stale, err = true, u.replace(name, e)
	}
	if errors.Is(err, unix.ENAMETOOLONG) {
		//nolint:staticcheck // a name
		return errors.New("Linux takes 255 bytes for a name, and 4095 for a symlink's text: shorten it")
	}
	if err != nil || e.Type == tar.TypeLink {
		return err
	}
	return u.describe(u.at.fd, name, e, stale)
}

// isDevice picks out what would open the node's own disks to a pod. Character device 0:0 is only overlayfs's mark of a
// deleted file.
func (u *tarUnpacker) isDevice(e *archive.Entry) bool {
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
func (u *tarUnpacker) create(name string, e *archive.Entry) error {
	bytes := int64(tarInodeBytes)
	// these need a block
	if e.Type == tar.TypeDir || e.Type == tar.TypeSymlink && len(e.Link) >= 60 || len(e.Xattrs) > 0 {
		bytes += tarBlockBytes
	}
	if err := u.reserve(bytes); err != nil {
		return err
	}
	switch dirfd := u.at.fd; e.Type {
	case tar.TypeDir:
		return unix.Mkdirat(dirfd, name, 0o700)
	case tar.TypeSymlink:
		return unix.Symlinkat(e.Link, dirfd, name)
	case tar.TypeFifo:
		return unix.Mknodat(dirfd, name, unix.S_IFIFO, 0)
	case tar.TypeChar:
		return unix.Mknodat(dirfd, name, unix.S_IFCHR, 0)
	case tar.TypeLink:
		return u.link(name, e.Link)
	}
	fd, err := unix.Openat(u.at.fd, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), "it")
	defer file.Close()
	err = u.eachChunk(e, func(chunk []byte, offset int64) error {
		first, end := offset/tarBlockBytes, (offset+int64(len(chunk))+tarBlockBytes-1)/tarBlockBytes
		if err := u.reserve((end - first) * tarBlockBytes); err != nil {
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

func (u *tarUnpacker) eachChunk(e *archive.Entry, write func(chunk []byte, offset int64) error) error {
	for _, extent := range e.Data {
		for done := int64(0); done < extent.Length; done += tarChunkBytes {
			chunk := u.buffer[:min(extent.Length-done, tarChunkBytes)]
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

func (u *tarUnpacker) link(name, target string) error {
	dirfd, err := openDeep(u.to.Dir.Fd(), path.Dir(target))
	if err == nil {
		defer unix.Close(dirfd)
		err = unix.Linkat(dirfd, path.Base(target), u.at.fd, name, 0)
	}
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) ||
		errors.Is(err, unix.EPERM) {
		return fmt.Errorf("it is a hard link to %s, which is outside the archive or is no file in it",
			archive.Quote(target))
	}
	return err
}

// replace lets the later of two entries win. A directory keeps what it holds.
func (u *tarUnpacker) replace(name string, e *archive.Entry) error {
	if e.Type == tar.TypeLink && e.Link == e.Path { // how GNU tar writes a file that it was given twice
		return nil
	}
	if e.Type == tar.TypeDir {
		if fd, err := openDir(u.at.fd, name, unix.RESOLVE_BENEATH); err == nil {
			return unix.Close(fd)
		}
	}
	if err := u.remove(name); err != nil {
		return err
	}
	return u.create(name, e)
}

func (u *tarUnpacker) remove(name string) error {
	var stat unix.Stat_t
	if err := unix.Fstatat(u.at.fd, name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return err
	}
	flags := 0
	if stat.Mode&unix.S_IFMT == unix.S_IFDIR {
		flags = unix.AT_REMOVEDIR
	}
	err := unix.Unlinkat(u.at.fd, name, flags)
	if errors.Is(err, unix.ENOTEMPTY) {
		return errors.New("it would replace a directory that holds files: pack the archive again with one of the two")
	}
	if err != nil || stat.Nlink > 1 {
		return err
	}
	return u.reserve(-stat.Blocks * 512)
}
