package engine

import (
	"slices"
	"sync"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/host/pause"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// mappingWatch finds the writer that file times miss: one that is none of the volume's pods, and uses only a mapping.
type mappingWatch struct {
	mu       sync.Mutex
	watching bool
	read     []linux.FileID
}

func (w *mappingWatch) noteRead(file linux.FileID) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.watching {
		w.read = append(w.read, file)
	}
}

// during makes a pass inexact if it read a file that such a process could write to. It looks before and after the
// pass, and so adds nothing to a pause.
func (w *mappingWatch) during(o opened, pass func() (mirror.Result, error)) (mirror.Result, error) {
	if o.v.Backend == volume.Image { // a frozen filesystem holds every writer
		return pass()
	}
	users, err := o.users()
	if err != nil {
		return mirror.Result{}, err
	}
	before, err := pause.MappedByOthers(users)
	if err != nil {
		return mirror.Result{}, err
	}
	w.watching, w.read = true, nil
	result, err := pass()
	w.watching = false
	if err != nil || !result.Exact {
		return result, err
	}
	after, err := pause.MappedByOthers(users)
	result.Exact = !slices.ContainsFunc(w.read, func(file linux.FileID) bool { return before[file] || after[file] })
	return result, err
}
