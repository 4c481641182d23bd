package engine

import (
	"cmp"
	"slices"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Volume is a volume as the node has it now.
type Volume struct {
	*volume.Volume        // shared: do not change it
	Disk           string // the path of its disk
	UsedBytes      int64  // as last measured
	UsedInodes     int64
	Unmeasured     bool // so far, since the driver started
	// Unreserved says why the disk no longer keeps the room of a hard volume. It is empty while it does.
	Unreserved string
}

// RestoreSize is the smallest request that a snapshot is restored with: its source's, whatever that was rounded up to.
func (v Volume) RestoreSize() int64 { return cmp.Or(v.Requested, v.Size) }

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
	return Volume{
		Volume: found.volume, Disk: s.disk.Path(), Unreserved: s.unreserved(found),
		UsedBytes: found.usage.Bytes, UsedInodes: found.usage.Inodes, Unmeasured: !found.usage.known,
	}
}

// List describes the volumes in service on every disk that is online, in order of id.
func (e *Engine) List() []Volume {
	return e.list(func(v *volume.Volume) bool { return v.State.InService() && !v.Snapshot })
}

// Snapshots is List for snapshots.
func (e *Engine) Snapshots() []Volume {
	return e.list(func(v *volume.Volume) bool { return v.State.InService() && v.Snapshot })
}

func (e *Engine) list(wanted func(*volume.Volume) bool) []Volume {
	var volumes []Volume
	e.eachStore(func(s *store) {
		for _, found := range s.entries() {
			if wanted(found.volume) {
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
	Unfit      error // an UnfitError
	Offline    error // if set, the fields below are empty

	Size, Free int64
	Reserved   int64 // by its hard volumes
	Room       int64 // that hard volumes may still reserve on its filesystem
	Trashed    int64 // taken by volumes that can be restored
	Snapshots  int64 // held by snapshots, which may share some of it with their sources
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
		disks = append(disks, c.describe())
	}
	slices.SortFunc(disks, func(a, b Disk) int { return cmp.Compare(a.Path, b.Path) })
	return disks
}

func (d candidate) describe() Disk {
	if d.store == nil {
		return Disk{Path: d.path, ID: d.id, Configured: d.configured, Unfit: d.unfit, Offline: d.offline}
	}
	described, err := ask(d, d.store.figures)
	described.Path, described.ID, described.Configured = d.path, d.id, d.configured
	if described.Unfit, described.Offline = d.unfit, err; err == nil && d.stalled() {
		described.Offline = d.slot.hangError()
	}
	return described
}

func (s *store) figures() (d Disk, err error) {
	space, err := s.disk.Root().Space()
	if err != nil {
		return d, err
	}
	room, _ := s.roomWith(s.spareBytes()) // a full disk has none
	d.Room = room.hard
	d.Size, d.Free, d.Damage = space.Total, space.Available, s.damage()
	s.mu.Lock()
	defer s.mu.Unlock()
	d.Reserved = s.ledger.reserved
	for _, found := range s.volumes {
		if d.Snapshots += found.volume.Used; !found.volume.Snapshot {
			d.Volumes++
		}
	}
	for _, job := range s.purges.jobs {
		if job.restorable() {
			d.Trashed += job.usage.Taken
		} else if !job.chore {
			d.Purges++
		}
	}
	return d, nil
}

// Users lists where a volume is mounted.
func (e *Engine) Users(id volume.ID) (mountPoints []string, err error) {
	err = e.inspect(id, func(s *store, v *volume.Volume) error {
		return s.withData(v, func(b backend.Backend, data backend.Data) (err error) {
			mountPoints, err = b.Users(data)
			return err
		})
	})
	return mountPoints, err
}

// Check says why a volume cannot be mounted, or gives nil.
func (e *Engine) Check(id volume.ID) error {
	return e.inspect(id, func(s *store, v *volume.Volume) error {
		if v.State == volume.Fenced {
			return beingMoved(v)
		}
		return s.checkData(v)
	})
}
