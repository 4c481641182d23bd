package engine

import (
	"fmt"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A disk with less than this is full even for a soft volume.
const minSoftRoom = 1 << 20

// candidate is one disk as a call found it.
type candidate struct {
	path       string
	configured bool
	store      *store // nil if offline
	offline    error
}

type survey []candidate

// survey looks at every disk. The caller releases the result.
func (e *Engine) survey() survey {
	var disks survey
	for _, slot := range e.allSlots() {
		s, err := slot.acquire()
		disks = append(disks, candidate{path: slot.path, configured: slot.describe().configured, store: s, offline: err})
	}
	return disks
}

func (disks survey) release() {
	for _, d := range disks {
		if d.store != nil {
			d.store.release()
		}
	}
}

// offer is what one disk can give a class.
type offer struct {
	store *store
	room  int64
}

// offers lists the disks that can take a volume of the class, and says why the others cannot.
func (disks survey) offers(class volume.Class) (offers []offer, refusals []string) {
	var paths []string
	for _, d := range disks {
		if !d.configured {
			continue
		}
		paths = append(paths, d.path)
		if class.NodePath != "" && class.NodePath != d.path {
			continue
		}
		room, err := d.room()
		if err != nil {
			refusals = append(refusals, err.Error())
			continue
		}
		offers = append(offers, offer{store: d.store, room: room})
	}
	switch {
	case len(paths) == 0:
		refusals = []string{"it has no disk configured"}
	case len(offers)+len(refusals) == 0:
		refusals = []string{fmt.Sprintf("nodePath %q is none of its disks (%s)", class.NodePath, strings.Join(paths, ", "))}
	}
	return offers, refusals
}

func (d candidate) room() (int64, error) {
	if d.store == nil {
		return 0, d.offline
	}
	space, err := d.store.disk.Root().Space()
	switch {
	case err != nil:
		return 0, err
	case space.ReadOnly:
		return 0, fmt.Errorf("disk %s is read-only", d.path)
	case space.Available < minSoftRoom || (space.Inodes > 0 && space.FreeInodes == 0):
		return 0, fmt.Errorf("disk %s is full", d.path)
	}
	return space.Available, nil
}

// choose picks the disk with most room.
func (e *Engine) choose(disks survey, request Request) (*store, error) {
	offers, refusals := disks.offers(request.Class)
	var best offer
	for _, o := range offers {
		if o.room > best.room {
			best = o
		}
	}
	if best.store == nil {
		return nil, volume.ErrNoSpace.Errorf("node %s cannot take the volume: %s", e.options.Node, strings.Join(refusals, "; "))
	}
	return best.store, nil
}

// Capacity is the room that a node has for one class.
type Capacity struct {
	Available int64 // on all its disks
	Largest   int64 // the largest volume that fits now
}

// Unlimited is the Largest of a class whose sizes are not reserved.
const Unlimited = 1 << 62

// Capacity says what room the node has for volumes of a class.
func (e *Engine) Capacity(class volume.Class) Capacity {
	disks := e.survey()
	defer disks.release()
	offers, _ := disks.offers(class)
	var capacity Capacity
	for _, o := range offers {
		capacity.Available += o.room
		capacity.Largest = Unlimited
	}
	return capacity
}
