package engine

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"sync"

	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// store is an online disk with its records in memory, so that no call has to list the disk.
type store struct {
	engine          *Engine
	disk            *disk.Disk
	filesystem      uint64
	memory          string // what keeps it in memory
	keepFreePercent int64

	users      sync.RWMutex // read-held by each call, so that the disk's descriptors outlive it
	ctx        context.Context
	stop       context.CancelFunc
	background sync.WaitGroup
	closed     chan struct{}

	unable   sync.Map // a kind of image, to its inability
	canClone func() bool
	quotas   quotaTotals
	writing  sync.Map // each new volume whose record is being written, to when that began

	// parents is read-held while the disk is asked which parents exist, so that no volume is forgotten meanwhile.
	parents sync.RWMutex

	// Calls for other disks take mu, so it is held during I/O only for a record that memory lacks.
	mu      sync.Mutex
	volumes map[string]*entry        // by key
	damaged map[string]damagedRecord // by key
	paths   pathIndex
	ledger  ledger
	purges  purgeQueue
}

// entry is one volume in memory. The Volume that it points to is never changed, only replaced.
type entry struct {
	volume    *volume.Volume
	usage     measurement
	growingTo int64 // reserved while a growth, or a return from the trash, is under way
	granted   int64 // to a copy that is being made, and not yet taken from the filesystem
	readers   int   // copies that are being made of it
}

type damagedRecord struct {
	err      error
	overlaps string // the key of a volume whose path it names
}

func (s *store) release() { s.users.RUnlock() }

// retain is acquire for a store that is known, and does not look at the disk. It reports false if that has gone.
func (s *store) retain() bool {
	if !s.users.TryRLock() {
		return false
	}
	if s.ctx.Err() != nil {
		s.release()
		return false
	}
	return true
}

func (s *store) close() {
	s.background.Wait()
	s.users.Lock()
	defer s.users.Unlock()
	s.disk.Close()
	close(s.closed)
}

func (s *store) count() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.volumes) + len(s.damaged)
}

func (s *store) idleAndEmpty() bool {
	if !s.users.TryLock() {
		return false
	}
	defer s.users.Unlock()
	return s.empty()
}

func (s *store) empty() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.volumes)+len(s.damaged)+len(s.purges.jobs) == 0
}

func (s *store) remembers(key string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.volumes[key] != nil
}

// named finds the volume with this key, in any state. It gives nil if there is none.
func (s *store) named(key string) (*volume.Volume, error) {
	s.mu.Lock()
	found, known := s.volumes[key]
	if known {
		defer s.mu.Unlock()
		return found.volume, nil
	}
	_, damaged := s.damaged[key]
	s.mu.Unlock()
	if _, err := s.disk.Read(key); errors.Is(err, fs.ErrNotExist) && !damaged {
		return nil, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if found := s.volumes[key]; found != nil {
		return found.volume, nil
	}
	return s.reread(key)
}

// reread looks on the disk for a record that memory lacks, so that one which was mended or put back by hand
// needs no restart. The caller holds s.mu.
func (s *store) reread(key string) (*volume.Volume, error) {
	v, err := s.disk.Read(key)
	if errors.Is(err, fs.ErrNotExist) {
		delete(s.damaged, key)
		return nil, nil
	}
	if err := s.admit(key, v, err); err != nil {
		return nil, err
	}
	return v, nil
}

// admit takes in the result of reading a record. The caller holds s.mu.
func (s *store) admit(key string, v *volume.Volume, err error) error {
	if err == nil && backends[v.Backend] == nil {
		err = fmt.Errorf("this driver has no backend %q", v.Backend)
	}
	var owner string
	if err == nil {
		if owner = s.paths.overlap(v.Path); owner != "" {
			err = fmt.Errorf("its path overlaps that of volume %s", owner)
		}
	}
	if err != nil {
		err = volume.ErrRefused.Errorf("the record %s on node %s is damaged (%s). The volume's data is untouched: "+
			"mend or restore that file",
			s.disk.RecordPath(key), s.engine.options.Node, err.Error())
		s.damaged[key] = damagedRecord{err: err, overlaps: owner}
		return err
	}
	delete(s.damaged, key)
	s.insert(v)
	return nil
}

// insert adds a volume to memory. The caller holds s.mu.
func (s *store) insert(v *volume.Volume) {
	added := &entry{volume: v}
	if v.Snapshot {
		added.usage = usageOfSnapshot(v)
	} else if v.Backend == volume.Image && (v.State == volume.Ready || v.State.Moving()) {
		added.usage.Taken = footprint(v, v.Size) // until it is measured
	}
	s.volumes[v.ID.Key()] = added
	s.ledger.add(added.ledger(), 1)
	s.paths.add(v)
}

// get finds the volume with this id, in any state.
func (s *store) get(id volume.ID) (*volume.Volume, error) {
	v, err := s.named(id.Key())
	if err == nil && (v == nil || v.ID != id) {
		return nil, s.noSuchVolume(id)
	}
	return v, err
}

// ready finds the volume with this id, if it is in service.
func (s *store) ready(id volume.ID) (*volume.Volume, error) { return s.readyAs(Source{ID: id}) }

// staying is ready for a call that would mount or change the volume.
func (s *store) staying(id volume.ID) (*volume.Volume, error) {
	v, err := s.ready(id)
	if err == nil && v.State == volume.Fenced {
		return nil, beingMoved(v)
	}
	return v, err
}

// readyAs is ready for a volume or a snapshot. Neither passes for the other.
func (s *store) readyAs(source Source) (*volume.Volume, error) {
	id := source.ID
	v, err := s.get(id)
	if err != nil {
		return nil, err
	}
	if v.State == volume.Arrived {
		return nil, beingMoved(v)
	}
	if !v.State.InService() || v.Snapshot != source.Snapshot {
		return nil, s.noSuchVolume(id)
	}
	return v, s.undisputed(v)
}

// undisputed refuses a volume whose path a damaged record names too, since either record may be the wrong one.
func (s *store) undisputed(v *volume.Volume) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for rival, damaged := range s.damaged {
		if damaged.overlaps != v.ID.Key() {
			continue
		}
		if _, err := s.reread(rival); err != nil && s.damaged[rival].overlaps == v.ID.Key() {
			return volume.ErrRefused.Errorf("the records %s and %s name the same directory. Its data is untouched: "+
				"mend or remove the wrong record",
				s.disk.RecordPath(v.ID.Key()), s.disk.RecordPath(rival))
		}
	}
	return nil
}

func (s *store) noSuchVolume(id volume.ID) error {
	options := s.engine.options
	return volume.ErrNotFound.Errorf("disk %s on node %s has no volume or snapshot %s: `%s` lists them",
		s.disk.Path(), options.Node, id, options.Command("volumes"))
}

// set replaces a volume in memory.
func (s *store) set(v *volume.Volume) { s.update(v, func(e *entry) { e.volume = v }) }

// update changes a volume's entry, if it still has one.
func (s *store) update(v *volume.Volume, change func(*entry)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if found := s.volumes[v.ID.Key()]; found != nil && found.volume.ID == v.ID {
		s.ledger.add(found.ledger(), -1)
		change(found)
		s.ledger.add(found.ledger(), 1)
	}
}

// forget drops a volume from memory, once its record is gone.
func (s *store) forget(v *volume.Volume) {
	s.parents.Lock()
	defer s.parents.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ledger.add(s.volumes[v.ID.Key()].ledger(), -1)
	delete(s.volumes, v.ID.Key())
	s.paths.remove(v)
}

// entries copies every entry, in no order.
func (s *store) entries() []entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	entries := make([]entry, 0, len(s.volumes))
	for _, found := range s.volumes {
		entries = append(entries, *found)
	}
	return entries
}

// damage describes each damaged record.
func (s *store) damage() (messages []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, key := range slices.Sorted(maps.Keys(s.damaged)) {
		if _, err := s.reread(key); err != nil {
			messages = append(messages, err.Error())
		}
	}
	return messages
}
