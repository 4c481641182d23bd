package engine

import (
	"cmp"
	"slices"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Volume is a volume as the node has it now.
type Volume struct {
	*volume.Volume        // shared: do not change it
	Disk           string // the path of its disk
	UsedBytes      int64  // as last measured
	UsedInodes     int64
}

// HostPath is where the host has the volume's data.
func (v Volume) HostPath() string { return v.Disk + "/" + v.Path }

// Get describes a volume that is ready.
func (e *Engine) Get(id volume.ID) (found Volume, err error) {
	err = e.inspect(id, func(s *store, v *volume.Volume) error {
		found = s.describe(v)
		return nil
	})
	return found, err
}

// inspect runs a call that changes nothing, and so need not wait for others.
func (e *Engine) inspect(id volume.ID, call func(*store, *volume.Volume) error) error {
	s, err := e.storeOf(id)
	if err != nil {
		return err
	}
	defer s.release()
	v, err := s.ready(id)
	if err != nil {
		return err
	}
	return call(s, v)
}

func (s *store) describe(v *volume.Volume) Volume {
	return s.describeEntry(entry{volume: v, usage: s.usageOf(v)})
}

func (s *store) describeEntry(found entry) Volume {
	return Volume{Volume: found.volume, Disk: s.disk.Path(), UsedBytes: found.usage.Bytes, UsedInodes: found.usage.Inodes}
}

// List describes the ready volumes of every disk that is online, in order of id.
func (e *Engine) List() []Volume {
	var volumes []Volume
	e.eachStore(func(s *store) {
		for _, found := range s.entries() {
			if found.volume.State == volume.Ready {
				volumes = append(volumes, s.describeEntry(found))
			}
		}
	})
	slices.SortFunc(volumes, func(a, b Volume) int { return cmp.Compare(a.ID, b.ID) })
	return volumes
}

// Disk is a disk as the node has it now.
type Disk struct {
	Path       string
	ID         volume.DiskID
	Configured bool  // if not, it gets no new volumes
	Offline    error // if set, the fields below are empty

	Size, Free int64
	Reserved   int64 // by its hard volumes
	Room       int64 // that hard volumes may still reserve on its filesystem
	Volumes    int
	Purges     int      // deleted volumes that are not yet erased
	Damage     []string // one message for each damaged record
}

// Disks describes every disk.
func (e *Engine) Disks() []Disk {
	found := e.survey()
	defer found.release()
	var disks []Disk
	for _, c := range found {
		d := Disk{Path: c.path, ID: c.id, Configured: c.configured, Offline: c.offline}
		if c.store != nil {
			room, _ := found.room(c.store) // a full disk has none
			d.Room, d.Offline = room.hard, c.store.fillIn(&d)
		}
		disks = append(disks, d)
	}
	slices.SortFunc(disks, func(a, b Disk) int { return cmp.Compare(a.Path, b.Path) })
	return disks
}

func (s *store) fillIn(d *Disk) error {
	space, err := s.disk.Root().Space()
	if err != nil {
		return err
	}
	d.Size, d.Free, d.Damage = space.Total, space.Available, s.damage()
	s.mu.Lock()
	defer s.mu.Unlock()
	d.Volumes, d.Purges, d.Reserved = len(s.volumes), len(s.purges.jobs), s.ledger.reserved
	return nil
}

// Strays lists the host paths of all that lies on the disks and belongs to no volume. The driver leaves those alone.
func (e *Engine) Strays() (strays []string, err error) {
	e.eachStore(func(s *store) {
		found, failure := s.strays()
		for _, p := range found {
			strays = append(strays, s.disk.Path()+"/"+p)
		}
		err = cmp.Or(err, failure)
	})
	return strays, err
}

func (s *store) strays() ([]string, error) {
	var paths []string
	for _, found := range s.entries() {
		paths = append(paths, found.volume.Path)
	}
	strays, err := s.disk.Strays(paths)
	s.mu.Lock()
	defer s.mu.Unlock()
	// A volume may have been made during the listing.
	return slices.DeleteFunc(strays, func(p string) bool { return s.paths.overlap(p) != "" }), err
}
