package pool

import (
	"cmp"
	"errors"
	"strings"
	"sync"
	"time"

	mountutils "k8s.io/mount-utils"

	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/space"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Store is a disk that is online.
type Store struct {
	*catalog.Catalog
	Space    *space.Account
	CanClone func() bool // disk.Disk.CanClone, asked once

	pool    *Pool
	memory  string   // what keeps the disk in memory
	writing sync.Map // each new volume whose record is being written, to when that began
}

func (p *Pool) openStore(d *disk.Disk, memory string) (*Store, error) {
	keys, err := d.Keys()
	if err != nil {
		return nil, err
	}
	if d.Traveled() {
		// Pods may have written there to a volume that this node never saw in use.
		if err := p.node.State.ClearAllNew(string(d.ID())); err != nil {
			return nil, err
		}
	}
	if err := d.Sign(p.node.Name); err != nil && !disk.IsFull(err) { // a full disk must still open
		return nil, err
	}
	drafts, err := d.Drafts()
	if err != nil {
		return nil, err
	}
	filesystem, err := d.Root().FilesystemID()
	if err != nil {
		return nil, err
	}
	keepFree := p.options.KeepFreePercent
	if keepFree == nil {
		keepFree = new(space.DefaultKeepFreePercent(p.options.Host, filesystem))
	}
	s := &Store{Catalog: catalog.Load(p.node, d, keys), CanClone: sync.OnceValue(d.CanClone), pool: p, memory: memory}
	s.Space = p.filesystems.NewAccount(s.Catalog, filesystem, *keepFree)
	p.options.Recover(s, drafts)
	s.StartCleanups()
	s.Space.Join()
	return s, nil
}

// AddRecord is disk.Disk.Add, timed for Candidate.Stalled.
func (s *Store) AddRecord(v *volume.Volume) error {
	s.writing.Store(v, time.Now())
	defer s.writing.Delete(v)
	return s.Disk.Add(v)
}

// CheckPath refuses a path that is not allowed, or that overlaps another volume or another disk.
func (s *Store) CheckPath(v *volume.Volume) error {
	if err := v.CheckPath(); err != nil {
		return volume.ErrInvalid.Errorf("%w", err)
	}
	p := s.HostPath(v)
	for _, other := range s.pool.Slots() {
		if strings.HasPrefix(other.Path, s.Disk.Path()+"/") &&
			(mountutils.PathWithinBase(p, other.Path) || mountutils.PathWithinBase(other.Path, p)) {
			return volume.ErrRefused.Errorf("%s overlaps disk %s: use another path", p, other.Path)
		}
	}
	return s.CheckOverlap(v)
}

// Candidate is one disk as a call found it.
type Candidate struct {
	Path           string
	ID             volume.DiskID
	Configured     bool
	Store          *Store // nil if offline
	Offline, Unfit error

	slot   *Slot
	cached *Store // as it is or was last online; only its memory may be used
}

// Candidates are all of a node's disks.
type Candidates []Candidate

// Candidates looks at every disk. The caller releases the result.
func (p *Pool) Candidates() (disks Candidates) {
	for _, slot := range p.Slots() {
		s, err := slot.Acquire()
		status, memory := slot.status(), ""
		if s != nil {
			memory = s.memory
		}
		disks = append(disks, Candidate{
			Path: slot.Path, ID: status.id, Configured: status.configured, Store: s, Offline: err,
			Unfit: p.unfit(slot.Path, memory), slot: slot, cached: cmp.Or(status.online, status.lastOnline),
		})
	}
	return disks
}

// Release releases the stores that are still held.
func (disks Candidates) Release() { disks.ReleaseExcept(nil) }

// ReleaseExcept lets the other disks come and go during long work on one.
func (disks Candidates) ReleaseExcept(kept *Store) {
	for i, d := range disks {
		if d.Store != nil && d.Store != kept {
			d.Store.Release()
			disks[i].Store = nil
		}
	}
}

// Stalled gives ErrOffline if a new record has long been on its way. A dead device may answer all else from the cache.
func (d Candidate) Stalled() error {
	for _, value := range d.Store.writing.Range {
		if began, ok := value.(time.Time); ok && time.Since(began) > d.slot.timeout() {
			return d.slot.hangError()
		}
	}
	return nil
}

// Responsive reports whether the disk is online, and neither hung nor stalled.
func (d Candidate) Responsive() bool { return d.Store != nil && !d.slot.hung() && d.Stalled() == nil }

// Offer is space.Account.Offer for any disk.
func (d Candidate) Offer(class volume.Class, freed int64) (space.Offer, error) {
	if d.Store == nil || d.Unfit != nil {
		return space.Offer{}, cmp.Or(d.Unfit, d.Offline)
	}
	if err := d.Stalled(); err != nil {
		return space.Offer{}, err
	}
	return Ask(d, func() (space.Offer, error) { return d.Store.Space.Offer(class, freed) })
}

// Lookup is catalog.Catalog.Lookup for any disk. One that does not answer is an error only if it was given that name.
func (d Candidate) Lookup(key string) (*volume.Volume, error) {
	offline := d.Offline
	if d.Store != nil {
		v, err := Ask(d, func() (*volume.Volume, error) { return d.Store.Lookup(key) })
		if !errors.Is(err, volume.ErrOffline) {
			return v, err
		}
		offline = err
	}
	if d.cached != nil {
		if d.cached.Has(key) {
			return nil, offline
		}
		return nil, nil
	}
	// The disk has been away since the driver started. A creation that is still retried has left its mark.
	marked, err := d.slot.pool.node.State.NewVolumes()
	for _, id := range marked {
		if id.Valid() && id.Disk() == d.ID && id.Key() == key {
			return nil, offline
		}
	}
	return nil, err
}
