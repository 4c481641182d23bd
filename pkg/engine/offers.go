package engine

import (
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Offer is what one disk could give a volume.
type Offer struct {
	Disk       string
	Filesystem uint64 // disks that share one share their room
	Room       int64  // a hard volume's largest size, or the most that a soft one may hold
	Overhead   int64  // that a hard volume takes beyond its size
}

// Offers lists the disks that could take a volume of a class now, or says why there are none. It reserves nothing.
func (e *Engine) Offers(class volume.Class, className string) ([]Offer, error) {
	p, err := e.planClass(class, className)
	if err != nil {
		return nil, err
	}
	disks := e.survey()
	defer disks.release()
	found, refusals := disks.offers(p)
	if len(found) == 0 {
		return nil, volume.ErrNoSpace.Errorf("%s", strings.Join(refusals, "; "))
	}
	offers := make([]Offer, len(found))
	for i, o := range found {
		offers[i] = Offer{
			Disk: o.store.disk.Path(), Filesystem: o.store.filesystem, Room: o.room, Overhead: o.limits().Overhead,
		}
	}
	return offers, nil
}

// planClass finds the disks of a class whose name is known.
func (e *Engine) planClass(class volume.Class, className string) (plan, error) {
	if class.ConfigEntry == "" && e.config.Load().PerClass() {
		class.ConfigEntry = className
	}
	return e.planDisks(class)
}
