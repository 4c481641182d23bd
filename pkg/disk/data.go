package disk

import (
	"context"
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Draft is where a new volume's data is built. The directory is the disk's: do not close it.
func (d *Disk) Draft(v *volume.Volume) (parent *linux.Dir, name string) { return d.tmp, string(v.ID) }

// CanClone reports whether files on the disk can share blocks.
func (d *Disk) CanClone() bool { return d.tmp.CanClone() }

// Locate opens the directory that holds a volume's data, and gives the data's name in it.
func (d *Disk) Locate(v *volume.Volume) (parent *linux.Dir, name string, err error) {
	parent, err = d.root.Sub(path.Dir(v.Path))
	return parent, path.Base(v.Path), err
}

// Place durably moves a volume's finished draft to its path. It fails with fs.ErrExist if something is there.
func (d *Disk) Place(v *volume.Volume) error { return d.moveIn(d.tmp, v.ID, v) }

// HasDraft reports whether a new volume's data is begun and not yet placed.
func (d *Disk) HasDraft(v *volume.Volume) (bool, error) { return d.tmp.Has(string(v.ID)) }

// Unmake durably takes a creation that did not finish off its path, and removes its record.
// Its draft is the proof that the path is not ours, so the caller removes that afterwards.
func (d *Disk) Unmake(v *volume.Volume) error {
	unplaced, err := d.HasDraft(v)
	if err != nil {
		return err
	}
	if !unplaced {
		if err := d.unplace(v); err != nil {
			return err
		}
	}
	if err := d.removeParents(v); err != nil {
		return err
	}
	return d.Drop(v)
}

// unplace removes a new volume from its path. Such a volume was never mounted, so a directory with files is not it.
func (d *Disk) unplace(v *volume.Volume) error {
	parent, name, err := d.Locate(v)
	if err != nil {
		return linux.IgnoreMissing(err)
	}
	defer parent.Close()
	if v.Backend == volume.Image { // its name holds the id, so it can be no one else's
		err = parent.Unlink(name)
	} else {
		err = parent.Rmdir(name)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !isOccupied(err) {
		return err
	}
	return parent.Sync()
}

// Drafts lists what lies unfinished in tmp. Only names that this disk's driver could have made are listed.
func (d *Disk) Drafts() ([]string, error) {
	names, err := d.tmp.Names()
	ours := names[:0]
	for _, name := range names {
		if id := volume.ID(strings.TrimSuffix(name, recordSuffix)); id.Valid() && id.Disk() == d.id {
			ours = append(ours, name)
		}
	}
	return ours, err
}

// RemoveDraft erases one of Drafts.
func (d *Disk) RemoveDraft(ctx context.Context, name string) error {
	return tree.Remove(ctx, d.tmp, name)
}

// Exists reports whether anything lies at a path of the disk.
func (d *Disk) Exists(p string) (bool, error) {
	if path.Dir(p) == "." {
		return d.root.Has(p)
	}
	parent, err := d.root.Sub(path.Dir(p))
	if err != nil {
		return false, linux.IgnoreMissing(err)
	}
	defer parent.Close()
	return parent.Has(path.Base(p))
}

// moveIn durably moves the entry named by an id to a volume's path, making the parents that it needs.
// It fails with fs.ErrExist if something is there.
func (d *Disk) moveIn(from *linux.Dir, id volume.ID, v *volume.Volume) error {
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
		parent = child
		if err != nil {
			return err
		}
	}
	if err := from.Move(string(id), parent, path.Base(v.Path)); err != nil {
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
		if isOccupied(err) {
			return nil
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// isOccupied reports whether rmdir failed because someone else has put something there.
func isOccupied(err error) bool {
	return errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.EBUSY)
}

// Strays lists the paths on the disk that belong to none of the volumes at the given paths.
// It looks inside a directory only if that leads to a volume.
func (d *Disk) Strays(volumePaths []string) ([]string, error) {
	known := map[string]bool{metaDir: true, "lost+found": true}
	folders := []string{".", path.Join(metaDir, volume.ImagesDir)}
	for _, p := range volumePaths {
		known[p] = true
		if strings.HasPrefix(p, metaDir+"/") {
			continue
		}
		for p = path.Dir(p); p != "." && !known[p]; p = path.Dir(p) {
			known[p] = true
			folders = append(folders, p)
		}
	}
	var strays []string
	for _, folder := range folders {
		dir, err := d.root.Sub(folder)
		if err != nil {
			continue // its volumes report that themselves
		}
		names, err := dir.Names()
		dir.Close()
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			if p := path.Join(folder, name); !known[p] {
				strays = append(strays, p)
			}
		}
	}
	slices.Sort(strays)
	return strays, nil
}

// IsFull reports whether the filesystem, or a quota, has refused the space for a write.
func IsFull(err error) bool { return errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) }
