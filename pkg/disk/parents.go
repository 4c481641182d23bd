package disk

import (
	"errors"
	"io/fs"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Exists reports whether anything lies at a path of the disk.
func (d *Disk) Exists(p string) (bool, error) {
	parent, err := d.root.Sub(path.Dir(p))
	if err != nil {
		return false, linux.IgnoreMissing(err)
	}
	defer parent.Close()
	return parent.Has(path.Base(p))
}

// moveIn durably moves the entry named by a volume's id to the volume's path, making the parents that it needs.
// It fails with fs.ErrExist if something is there.
func (d *Disk) moveIn(from *linux.Dir, v *volume.Volume) error {
	d.parents.RLock()
	defer d.parents.RUnlock()
	parent, err := d.root.Sub(".")
	if err != nil {
		return err
	}
	defer func() { parent.Close() }()
	elements := strings.Split(v.Path, "/")
	for _, element := range elements[:len(elements)-1] {
		child, err := parent.EnsureSub(element, 0o755)
		if err != nil {
			return err
		}
		// Another call may have made it and not yet synced.
		err = parent.Sync()
		parent.Close()
		if parent = child; err != nil {
			return err
		}
	}
	if err := from.Move(string(v.ID), parent, path.Base(v.Path)); err != nil {
		return err
	}
	return parent.Sync()
}

// removeParents durably removes those of a volume's parents that the driver made, as far as they are empty.
func (d *Disk) removeParents(v *volume.Volume) error {
	if v.MadeParents == 0 {
		return nil
	}
	d.parents.Lock()
	defer d.parents.Unlock()
	for _, p := range v.Parents()[:v.MadeParents] {
		above, err := d.root.Sub(path.Dir(p))
		if err == nil {
			if err = linux.IgnoreMissing(above.Rmdir(path.Base(p))); err == nil {
				err = above.Sync()
			}
			above.Close()
		}
		if isOthers(err) {
			return nil
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// isOthers reports whether rmdir failed because someone else has put something there.
func isOthers(err error) bool {
	return errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.EBUSY)
}
