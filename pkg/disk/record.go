package disk

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/stored"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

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
	if merged := stored.WithUnknown[volume.Volume](was, body); merged != nil {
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
		volume.Creating, volume.Placing, volume.Ready, volume.Deleting, volume.Purging,
	}, v.State):
		return nil, fmt.Errorf("unknown state %q", v.State)
	case v.Block && v.Backend != volume.Image:
		return nil, errors.New("only an image can be a raw device")
	case v.Size < 0 || v.Shared < 0:
		return nil, errors.New("its size is negative")
	}
	return &v, v.CheckPath()
}

// RecordPath is where the host has the record of the volume with this key.
func (d *Disk) RecordPath(key string) string {
	return path.Join(d.path, metaDir, volumesDir, key+recordSuffix)
}
