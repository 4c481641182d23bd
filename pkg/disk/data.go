package disk

import (
	"context"
	"errors"
	"io/fs"
	"path"
	"strings"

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
func (d *Disk) Place(v *volume.Volume) error { return d.moveIn(d.tmp, v) }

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
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !isOthers(err) {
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
