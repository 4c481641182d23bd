package disk

import (
	"context"
	"errors"
	"io/fs"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// historyDir has a folder for each volume that has had a backup or a scheduled snapshot. It is made with the first.
const historyDir = "history"

// LeavingFile, in a volume's folder, says that its snapshots have yet to follow it to another node. The folder then
// outlasts the volume.
const LeavingFile = "leaving"

// History opens a volume's folder, which is erased with the volume.
func (d *Disk) History(id volume.ID) (*linux.Dir, error) {
	return d.meta.Sub(historyDir + "/" + string(id))
}

// EnsureHistory is History after durably making the folder.
func (d *Disk) EnsureHistory(id volume.ID) (*linux.Dir, error) {
	all, err := d.meta.EnsureSub(historyDir, 0o700)
	if err != nil {
		return nil, err
	}
	defer all.Close()
	return all.EnsureSub(string(id), 0o700)
}

// EraseHistory erases a volume's folder, if it has one and that has no LeavingFile.
func (d *Disk) EraseHistory(ctx context.Context, id volume.ID) error {
	all, err := d.meta.Sub(historyDir)
	if err != nil {
		return linux.IgnoreMissing(err)
	}
	defer all.Close()
	if has, err := all.Has(string(id)); !has {
		return err
	}
	if holds(all, id, LeavingFile) {
		return nil
	}
	return erase(ctx, all, string(id))
}

// HistoriesWith lists the volumes whose folders have an entry of this name.
func (d *Disk) HistoriesWith(entry string) (ids []volume.ID) {
	all, err := d.meta.Sub(historyDir)
	if err != nil {
		return nil
	}
	defer all.Close()
	names, _ := all.Names() // the next call looks again
	for _, name := range names {
		if id := volume.ID(name); id.Valid() && id.Disk() == d.id && holds(all, id, entry) {
			ids = append(ids, id)
		}
	}
	return ids
}

func holds(all *linux.Dir, id volume.ID, entry string) bool {
	history, err := all.Sub(string(id))
	if err != nil {
		return false
	}
	defer history.Close()
	has, _ := history.Has(entry)
	return has
}

// LeftHistories lists the folders whose volumes have no record, not even a damaged one or one in the trash.
func (d *Disk) LeftHistories() (left []volume.ID) {
	all, err := d.meta.Sub(historyDir)
	if err != nil {
		return nil
	}
	defer all.Close()
	names, _ := all.Names() // the next start looks again
	for _, name := range names {
		id := volume.ID(name)
		if !id.Valid() || id.Disk() != d.id {
			continue
		}
		v, err := d.Read(id.Key())
		unrecorded := errors.Is(err, fs.ErrNotExist) || err == nil && v.ID != id
		if trashed, err := d.trash.Has(name + recordSuffix); unrecorded && !trashed && err == nil {
			left = append(left, id)
		}
	}
	return left
}
