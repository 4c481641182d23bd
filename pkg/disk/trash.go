package disk

import (
	"context"
	"errors"
	"fmt"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Discard durably moves a volume's data to the trash, and then its record. It can be repeated after any failure.
func (d *Disk) Discard(v *volume.Volume) error {
	if err := d.discardData(v, v.ID); err != nil {
		return err
	}
	if err := d.removeParents(v); err != nil {
		return err
	}
	if err := d.volumes.Replace(recordFile(v), d.trash, trashRecord(v)); linux.IgnoreMissing(err) != nil {
		return err
	}
	return errors.Join(d.trash.Sync(), d.volumes.Sync())
}

// Exchange durably moves a volume's data to the trash, under the id of a draft, and that draft to the volume's path.
// It can be repeated after any failure.
func (d *Disk) Exchange(v, draft *volume.Volume) error {
	waiting, err := d.HasDraft(draft)
	if err != nil {
		return err
	}
	if waiting {
		if err := d.discardData(v, draft.ID); err != nil {
			return err
		}
		if err := d.moveIn(d.tmp, draft.ID, v); err != nil {
			return err
		}
	}
	parent, _, err := d.Locate(v)
	if err != nil {
		return err
	}
	defer parent.Close()
	return errors.Join(parent.Sync(), d.tmp.Sync())
}

func (d *Disk) discardData(v *volume.Volume, as volume.ID) error {
	parent, name, err := d.Locate(v)
	if err != nil {
		return linux.IgnoreMissing(err)
	}
	defer parent.Close()
	// Once the data has moved, whatever lies at the path is someone else's.
	moved, err := d.trash.Has(string(as))
	if err == nil && !moved {
		err = linux.IgnoreMissing(parent.Move(name, d.trash, string(as)))
	}
	if err != nil {
		return err
	}
	return errors.Join(d.trash.Sync(), parent.Sync())
}

// EraseInPlace erases a volume and its record without the trash, for a disk too full even for a rename.
func (d *Disk) EraseInPlace(ctx context.Context, v *volume.Volume) error {
	moved, err := d.trash.Has(string(v.ID))
	if err != nil {
		return err
	}
	if !moved {
		parent, name, err := d.Locate(v)
		if err == nil {
			defer parent.Close()
			err = erase(ctx, parent, name)
		}
		if linux.IgnoreMissing(err) != nil {
			return err
		}
	}
	if err := d.removeParents(v); err != nil {
		return err
	}
	// Discard may have got as far as moving the data, or the record too.
	if err := d.Purge(ctx, v); err != nil {
		return err
	}
	return d.Drop(v)
}

// Trash reads the records in the trash. Damaged ones are reported in damage, and their data is left alone.
func (d *Disk) Trash() (volumes []*volume.Volume, damage error) {
	names, damage := recordNames(d.trash)
	for _, name := range names {
		v, err := readRecord(d.trash, name+recordSuffix)
		if err == nil && string(v.ID) != name {
			err = fmt.Errorf("it is a copy of the record of volume %s", v.ID)
		}
		if err != nil {
			damage = errors.Join(damage, fmt.Errorf("record %s is damaged: %w", d.trash.Path(name+recordSuffix), err))
			continue
		}
		volumes = append(volumes, v)
	}
	return volumes, damage
}

// Purge erases a volume in the trash and its history, and then its record.
func (d *Disk) Purge(ctx context.Context, v *volume.Volume) error {
	if err := erase(ctx, d.trash, string(v.ID)); err != nil {
		return err
	}
	if err := d.EraseHistory(ctx, v.ID); err != nil {
		return err
	}
	return linux.IgnoreMissing(d.trash.Unlink(trashRecord(v)))
}

// Trashed is where the data of a volume in the trash lies. The directory is the disk's: do not close it.
func (d *Disk) Trashed(v *volume.Volume) (parent *linux.Dir, name string) {
	return d.trash, string(v.ID)
}

// SetTrashState is SetState for a volume in the trash.
func (d *Disk) SetTrashState(v *volume.Volume) error { return d.setState(v, d.trash, trashRecord(v)) }

// CheckTrashed fails unless the trash has a volume's data.
func (d *Disk) CheckTrashed(v *volume.Volume) error {
	kept, err := d.trash.Has(string(v.ID))
	if err == nil && !kept {
		return volume.ErrNotFound.Errorf("the data of volume %s was missing when it was deleted, "+
			"or has been removed by hand", v.ID)
	}
	return err
}

// Revive durably undoes Discard. The record goes first, so that Discard can undo this after any failure.
func (d *Disk) Revive(v *volume.Volume) error {
	was, err := d.trash.ReadFile(trashRecord(v), maxRecordBytes)
	if linux.IgnoreMissing(err) != nil {
		return err
	}
	if err := d.write(v, was, d.volumes, recordFile(v), d.tmp.Move); err != nil {
		return err
	}
	if err := d.trash.Unlink(trashRecord(v)); err != nil {
		return err
	}
	if err := d.moveIn(d.trash, v.ID, v); err != nil {
		return err
	}
	return d.trash.Sync()
}

func trashRecord(v *volume.Volume) string { return string(v.ID) + recordSuffix }

func erase(ctx context.Context, parent *linux.Dir, name string) error {
	if err := tree.Remove(ctx, parent, name); err != nil {
		return err
	}
	return parent.Sync()
}

// RenameTrashed durably gives a volume in the trash another id. A crash may leave a second record, which has no data.
func (d *Disk) RenameTrashed(old, v *volume.Volume) (renamed bool, err error) {
	if err = d.write(v, nil, d.trash, trashRecord(v), d.tmp.Move); err == nil {
		err = d.trash.Move(string(old.ID), d.trash, string(v.ID))
	}
	if err != nil {
		return false, errors.Join(err, linux.IgnoreMissing(d.trash.Unlink(trashRecord(v))))
	}
	if histories, failure := d.meta.Sub(historyDir); failure == nil {
		if !holds(histories, old.ID, LeavingFile) {
			err = linux.IgnoreMissing(histories.Move(string(old.ID), histories, string(v.ID)))
		}
		histories.Close()
	}
	if err = errors.Join(err, d.trash.Sync()); err != nil {
		return true, err
	}
	return true, errors.Join(d.trash.Unlink(trashRecord(old)), d.trash.Sync())
}
