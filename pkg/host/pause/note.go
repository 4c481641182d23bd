package pause

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const (
	noteName = "pause.json"
	// The file is kept at least this long and is overwritten in place, so that a full state folder can still take
	// a note of some 150 pods.
	reservedNoteBytes = 32 << 10
	maxNoteBytes      = 4 << 20
)

// A note says what may be frozen. It is not synced, since no freeze outlives a power cut.
type note struct {
	Cgroups    []cgroupNote    `json:"cgroups,omitempty"`
	Filesystem *filesystemNote `json:"filesystem,omitempty"`
}

func (n note) empty() bool { return len(n.Cgroups) == 0 && n.Filesystem == nil }

func (n note) thaw(host *linux.Dir) (err error) {
	for _, group := range n.Cgroups {
		err = errors.Join(err, group.thaw(host))
	}
	if n.Filesystem != nil {
		err = errors.Join(err, n.Filesystem.thaw())
	}
	return err
}

type noteFile struct{ dir *linux.Dir }

// open gives the note that the last driver left.
func (f *noteFile) open(stateDir string) (left note, err error) {
	if err := os.MkdirAll(stateDir, 0o700); err != nil {
		return note{}, err
	}
	if f.dir, err = linux.OpenDir(stateDir, nil); err != nil {
		return note{}, err
	}
	data, err := f.dir.ReadFile(noteName, maxNoteBytes)
	if linux.IgnoreMissing(err) != nil {
		f.close()
		return note{}, err
	}
	if json.Unmarshal(data, &left) != nil {
		left = note{} // a note is only ever half written while nothing is frozen
	}
	return left, nil
}

func (f *noteFile) write(n note) error {
	data, err := json.Marshal(n)
	if err != nil {
		return err
	}
	data = append(data, bytes.Repeat([]byte{' '}, max(0, reservedNoteBytes-len(data)))...)
	file, err := f.dir.Open(noteName, os.O_WRONLY|os.O_CREATE)
	if err != nil {
		return err
	}
	defer file.Close()
	linux.OverwriteInPlace(file)
	if _, err := file.Write(data); err != nil {
		return err
	}
	return file.Truncate(int64(len(data)))
}

// clear may fail: a stale note costs only a needless thaw at the next start.
func (f *noteFile) clear() {
	if err := f.write(note{}); err != nil {
		klog.ErrorS(err, "Cannot write the note of pauses")
	}
}

func (f *noteFile) close() {
	if f.dir != nil {
		f.dir.Close()
		f.dir = nil
	}
}
