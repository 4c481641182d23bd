package tartree

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/archive"
)

// image writes the archive's one file over a raw disk image, whose blocks are reserved already.
func (u *tarUnpacker) image() error {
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
