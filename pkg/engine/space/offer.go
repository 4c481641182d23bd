package space

import (
	"errors"
	"fmt"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Only making an image shows whether the kernel and the disk can. After a refusal the disk offers no room
// for that format for this long, so that claims go to other nodes.
const unsupportedFor = 5 * time.Minute

type unsupportedFormat struct {
	err   error
	until time.Time
}

// Offer is what one disk can give a class.
type Offer struct {
	backend.Limits
	Disk       string
	Filesystem uint64        // disks that share one share their room
	Volume     volume.Volume // with only its backend's fields
	Room       int64         // a hard volume's largest size, or the most that a soft one may hold
	KeptFree   int64         // that Room leaves out
}

// Offer is what the disk could give once so many more bytes are free. It reserves nothing.
func (a *Account) Offer(class volume.Class, freed int64) (Offer, error) {
	soft, hard, err := a.room(freed)
	if err != nil {
		return Offer{}, err
	}
	b, err := a.backendFor(class)
	if err != nil {
		return Offer{}, err
	}
	o := Offer{Disk: a.disk.Path(), Filesystem: a.filesystem.id, Volume: volume.Volume{Backend: b.Traits().Name}}
	if b.Traits().File {
		o.Volume.Block, o.Volume.FSType = class.Block, class.FSType
	}
	if formatter, ok := b.(backend.Formatter); ok {
		noted, _ := a.unsupported.Load(formatter.Format(&o.Volume))
		if found, ok := noted.(unsupportedFormat); ok && time.Now().Before(found.until) {
			return Offer{}, found.err
		}
	}
	o.Limits, o.KeptFree = b.Limits(&o.Volume), a.KeptFree(class.Hard)
	if !class.Hard {
		o.Room = soft
	} else if hard-o.Overhead >= o.MinSize {
		o.Room = (hard - o.Overhead) &^ (1<<20 - 1)
	}
	return o, nil
}

func (a *Account) backendFor(class volume.Class) (backend.Backend, error) {
	for _, b := range a.backends {
		if accepted, err := b.Accepts(a.disk.Root(), class); err != nil {
			return nil, fmt.Errorf("disk %s %w", a.disk.Path(), err)
		} else if accepted {
			return b, nil
		}
	}
	return nil, fmt.Errorf("disk %s has no backend for this class", a.disk.Path())
}

// NoteFailure takes the error from making a volume. If the format is unsupported, it stops offers of that and gives
// ErrNoSpace.
func (a *Account) NoteFailure(v *volume.Volume, cause error) error {
	formatter, ok := a.backends.Of(v).(backend.Formatter)
	if !ok || !errors.Is(cause, errors.ErrUnsupported) {
		return cause
	}
	err := volume.ErrNoSpace.Errorf("disk %s cannot hold %s images (%s): use another disk, or a soft class",
		a.disk.Path(), formatter.Format(v), cause.Error())
	a.unsupported.Store(formatter.Format(v), unsupportedFormat{err: err, until: time.Now().Add(unsupportedFor)})
	return err
}
