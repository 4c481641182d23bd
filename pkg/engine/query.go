package engine

import (
	"cmp"
	"slices"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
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

func describe(s *pool.Store, v *volume.Volume) Volume { return describeWith(s, v, s.Entry(v).Usage) }

func describeWith(s *pool.Store, v *volume.Volume, usage catalog.Usage) Volume {
	return Volume{
		Volume: v, Disk: s.Disk.Path(), Unreserved: s.Space.Unreserved(v, usage),
		UsedBytes: usage.Bytes, UsedInodes: usage.Inodes, Unmeasured: !usage.Known,
	}
}

// Get describes a volume that is in service.
func (e *Engine) Get(id volume.ID) (Volume, error) { return e.get(id, catalog.InService) }

// GetSnapshot is Get for a snapshot.
func (e *Engine) GetSnapshot(id volume.ID) (Volume, error) { return e.get(id, catalog.Snapshot) }

func (e *Engine) get(id volume.ID, filter catalog.Filter) (found Volume, err error) {
	err = e.pool.With(id, filter, func(s *pool.Store, v *volume.Volume) error {
		found = describe(s, v)
		return nil
	})
	return found, err
}

// Describe is Get for a volume or a snapshot whose data is there.
func (e *Engine) Describe(source Source) (found Volume, err error) {
	err = e.pool.With(source.ID, source.Filter(), func(s *pool.Store, v *volume.Volume) error {
		found = describe(s, v)
		return s.CheckData(v)
	})
	return found, err
}

// CheckMountable says why a volume cannot be mounted, or gives nil.
func (e *Engine) CheckMountable(id volume.ID) error {
	return e.pool.With(id, catalog.Mutable, (*pool.Store).CheckData)
}

// MountPoints lists where a volume is mounted.
func (e *Engine) MountPoints(id volume.ID) (mountPoints []string, err error) {
	err = e.pool.With(id, catalog.InService, func(s *pool.Store, v *volume.Volume) error {
		return s.WithData(v, func(b backend.Backend, data backend.Data) (err error) {
			mountPoints, err = b.Users(data)
			return err
		})
	})
	return mountPoints, err
}

// List describes the volumes in service on every disk that is online, in order of id.
func (e *Engine) List() []Volume {
	return e.list(func(v *volume.Volume) bool { return v.State.InService() && !v.Snapshot })
}

// Snapshots is List for snapshots.
func (e *Engine) Snapshots() []Volume {
	return e.list(func(v *volume.Volume) bool { return v.State.InService() && v.Snapshot })
}

func (e *Engine) list(wanted func(*volume.Volume) bool) (volumes []Volume) {
	for s := range e.pool.Stores {
		for _, found := range s.Entries() {
			if wanted(found.Volume) {
				volumes = append(volumes, describeWith(s, found.Volume, found.Usage))
			}
		}
	}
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
	KeptFree   int64 // that Room leaves out
	Trashed    int64 // taken by volumes that can be restored
	Snapshots  int64 // held by snapshots, which may share some of it with their sources
	Volumes    int
	Purges     int      // deleted volumes that are not yet erased
	Damage     []string // one message for each damaged record
}

// Disks describes every disk.
func (e *Engine) Disks() (disks []Disk) {
	candidates := e.pool.Candidates()
	defer candidates.Release()
	for _, c := range candidates {
		d, err := Disk{}, c.Offline
		if c.Store != nil {
			if d, err = pool.Ask(c, func() (Disk, error) { return diskFigures(c.Store) }); err == nil {
				err = c.Stalled()
			}
		}
		d.Path, d.ID, d.Configured, d.Unfit, d.Offline = c.Path, c.ID, c.Configured, c.Unfit, err
		disks = append(disks, d)
	}
	slices.SortFunc(disks, func(a, b Disk) int { return cmp.Compare(a.Path, b.Path) })
	return disks
}

func diskFigures(s *pool.Store) (d Disk, err error) {
	found, err := s.Disk.Root().Space()
	if err != nil {
		return d, err
	}
	d.Size, d.Free, d.Room = found.Total, found.Available, s.Space.HardRoom(s.Space.SpareBytes())
	d.Damage, d.Reserved, d.KeptFree = s.Damage(), s.Reservation().Reserved, s.Space.KeptFree(true)
	s.Visit(func(job *catalog.Job) {
		if job.CanWithdraw() {
			d.Trashed += job.Value.Usage.Taken
		} else if job.Value.Erases {
			d.Purges++
		}
	}, func(e *catalog.Entry) {
		d.Snapshots += e.Volume.Used
		if !e.Volume.Snapshot {
			d.Volumes++
		}
	})
	return d, nil
}
