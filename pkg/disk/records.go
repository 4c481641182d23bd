package disk

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/stored"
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
func (d *Disk) Add(v *volume.Volume) error {
	return d.write(v, nil, d.volumes, recordFile(v), d.tmp.Move)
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

const (
	recordSuffix   = ".json"
	maxRecordBytes = 1 << 20
	// A record's first line holds its state, padded to this length. So a change of state is one write
	// within one sector: atomic, and possible on a full disk.
	headerBytes = 80
)

func header(v *volume.Volume) []byte {
	line := fmt.Sprintf(`{ "state": %q, "since": %q,`, v.State, v.Since.UTC().Format("2006-01-02T15:04:05.000Z"))
	return fmt.Appendf(nil, "%-*s\n", headerBytes-1, line)
}

// encodeRecord keeps the fields that a later release has put in the record as it was, which may be nil.
func encodeRecord(v *volume.Volume, was []byte) ([]byte, error) {
	rest := *v
	rest.State, rest.Since = "", volume.Volume{}.Since
	body, err := json.MarshalIndent(&rest, "", "  ")
	var merged stored.Object
	if was != nil {
		merged = stored.WithUnknown[volume.Volume](was, body)
	}
	if merged != nil {
		delete(merged, "state")
		delete(merged, "since")
		body, err = json.MarshalIndent(merged, "", "  ")
	}
	if err != nil {
		return nil, err
	}
	record := slices.Concat(header(v), bytes.TrimPrefix(body, []byte("{\n")), []byte("\n"))
	if len(record) > maxRecordBytes {
		return nil, volume.ErrInvalid.Errorf("the class's parameters are over %s: shorten them",
			volume.FormatBytes(maxRecordBytes))
	}
	return record, nil
}

// differsOnlyInState reports whether a new header is all that a stored record needs to say what record does.
func differsOnlyInState(was, record []byte) bool {
	if len(was) < headerBytes {
		return false
	}
	if bytes.Equal(was[headerBytes-1:], record[headerBytes-1:]) {
		return true
	}
	// It may have fields, or an order of fields, from another release.
	var v volume.Volume
	if json.Unmarshal(was, &v) != nil || !bytes.HasPrefix(was, header(&v)) {
		return false
	}
	known, err := encodeRecord(&v, nil)
	return err == nil && bytes.Equal(known[headerBytes:], record[headerBytes:])
}

// readRecord reads one record, and refuses any that could lead to data which is not its own.
func readRecord(dir *linux.Dir, name string) (*volume.Volume, error) {
	data, err := dir.ReadFile(name, maxRecordBytes)
	if err != nil {
		return nil, err
	}
	var v volume.Volume
	if err := json.Unmarshal(data, &v); err != nil {
		return nil, err
	}
	switch {
	case !v.ID.Valid() || v.ID.Key() != volume.Key(v.Name):
		return nil, fmt.Errorf("id %q does not fit name %q", v.ID, v.Name)
	case !v.State.Moving() && !slices.Contains([]volume.State{
		volume.Creating, volume.Placing, volume.Ready, volume.Deleting, volume.Purging, volume.Standby,
	}, v.State):
		return nil, fmt.Errorf("unknown state %q", v.State)
	case v.State == volume.Standby && v.Standby == nil:
		return nil, errors.New("it does not say what the standby holds")
	case v.Block && v.Backend != volume.Image:
		return nil, errors.New("only an image can be a raw device")
	case v.Swap != nil && (!v.Swap.Draft.Valid() || !slices.Contains(v.Swap.Group, v.ID) ||
		slices.ContainsFunc(v.Swap.Group, func(id volume.ID) bool { return !id.Valid() })):
		return nil, errors.New("its swap names no volume")
	case v.Size < 0 || v.Shared < 0:
		return nil, errors.New("its size is negative")
	}
	return &v, v.CheckPath()
}

// RecordPath is where the host has the record of the volume with this key.
func (d *Disk) RecordPath(key string) string {
	return path.Join(d.path, metaDir, volumesDir, key+recordSuffix)
}
