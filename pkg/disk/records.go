package disk

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Keys lists the keys of all records.
func (d *Disk) Keys() ([]string, error) { return recordNames(d.volumes) }

func recordNames(dir *linux.Dir) ([]string, error) {
	names, err := dir.Names()
	stems := names[:0]
	for _, name := range names {
		if stem, isRecord := strings.CutSuffix(name, recordSuffix); isRecord {
			stems = append(stems, stem)
		}
	}
	return stems, err
}

// Read reads the record with this key. An error other than fs.ErrNotExist means that it is damaged.
func (d *Disk) Read(key string) (*volume.Volume, error) {
	v, err := readRecord(d.volumes, key+recordSuffix)
	if err != nil {
		return nil, err
	}
	if v.ID.Disk() != d.id || v.ID.Key() != key {
		return nil, fmt.Errorf("it is a copy of the record of volume %s", v.ID)
	}
	if v.State == volume.Purging {
		return nil, errors.New("it belongs in the trash")
	}
	return v, nil
}

// Add durably records a new volume. It never replaces a record.
func (d *Disk) Add(v *volume.Volume) error { return d.add(v, nil) }

func (d *Disk) add(v *volume.Volume, was []byte) error {
	return d.write(v, was, d.volumes, recordFile(v), d.tmp.Move)
}

// Update durably replaces a volume's record.
func (d *Disk) Update(v *volume.Volume) error {
	was, err := d.volumes.ReadFile(recordFile(v), maxRecordBytes)
	if linux.IgnoreMissing(err) != nil {
		return err
	}
	return d.write(v, was, d.volumes, recordFile(v), d.tmp.Replace)
}

type renameFunc func(from string, dir *linux.Dir, to string) error

func (d *Disk) write(v *volume.Volume, was []byte, dir *linux.Dir, name string, rename renameFunc) error {
	record, err := encodeRecord(v, was)
	if err != nil {
		return err
	}
	draft := string(v.ID) + recordSuffix
	if err = d.tmp.WriteFile(draft, record); err == nil {
		err = rename(draft, dir, name)
	}
	if err != nil {
		return errors.Join(err, linux.IgnoreMissing(d.tmp.Unlink(draft)))
	}
	return dir.Sync()
}

// SetState is Update for a volume of which only State and Since have changed. It needs no free space.
func (d *Disk) SetState(v *volume.Volume) error { return d.setState(v, d.volumes, recordFile(v)) }

func (d *Disk) setState(v *volume.Volume, dir *linux.Dir, name string) error {
	record, err := encodeRecord(v, nil)
	if err != nil {
		return err
	}
	was, err := dir.ReadFile(name, maxRecordBytes)
	if err != nil || !differsOnlyInState(was, record) {
		return d.write(v, was, dir, name, d.tmp.Replace) // edited or removed by hand
	}
	return dir.Overwrite(name, record[:headerBytes])
}

// Drop durably removes a volume's record, if it has one. A record of another volume of that name stays.
func (d *Disk) Drop(v *volume.Volume) error {
	stored, err := d.Read(v.ID.Key())
	if err == nil && stored.ID == v.ID {
		err = d.volumes.Unlink(recordFile(v))
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return d.volumes.Sync()
}

func recordFile(v *volume.Volume) string { return v.ID.Key() + recordSuffix }
