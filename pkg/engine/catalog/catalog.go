// Package catalog holds one open disk's records in memory, so that no call has to list the disk. It knows which volume
// owns each path, what each has reserved and uses, where its data is, and what waits to be erased.
//
// A record's key is volume.Key of its name. A damaged record is one that cannot be read or served: it is reported and
// left alone. A *volume.Volume in the catalog is never changed, only replaced. A caller that changes a volume holds
// that volume's task lock.
//
// Lock order: parents, mu, the mutex of Cleanups.
package catalog

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/nodestate"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Node is what the catalogs of one node share.
type Node struct {
	Name     string
	Command  func(args ...string) string // as engine.Options.Command
	Backends backend.Set
	State    *nodestate.State
}

// Catalog is safe for concurrent use.
type Catalog struct {
	Node     Node
	Disk     *disk.Disk
	Cleanups *task.Queue[Cleanup]
	Ctx      context.Context // ends when the disk goes offline
	Closed   chan struct{}   // closed once the disk has been closed

	stop    context.CancelFunc
	users   sync.RWMutex // read-held by each call, so that the disk's descriptors outlive it
	workers sync.WaitGroup

	// parents is read-held while the disk is asked which parents exist, so that no volume is forgotten meanwhile.
	parents sync.RWMutex

	// Calls for other disks take mu, so it is held during I/O only for a record that memory lacks.
	mu      sync.Mutex
	entries map[string]*Entry // by key
	damaged map[string]string // by a damaged record's key: the key of the volume with the same path, or ""
	paths   pathIndex
	totals  Reservation // kept current, so that no call has to add up the entries
}

// Entry is one volume in memory.
type Entry struct {
	Volume    *volume.Volume
	Usage     Usage
	GrowingTo int64 // reserved while a growth, or a return from the trash, is under way
	Granted   int64 // to a copy that is being made, and not yet taken from the filesystem
	Readers   int   // copies that are being made of it
}

// After a reboot the records are not cached, and reading several at once hides the disk's latency.
const recordReaders = 8

// Load reads the records with these keys. The catalog owns the disk from then on.
func Load(node Node, d *disk.Disk, keys []string) *Catalog {
	c := &Catalog{
		Node: node, Disk: d, Cleanups: task.NewQueue[Cleanup](), Closed: make(chan struct{}),
		entries: make(map[string]*Entry, len(keys)), damaged: map[string]string{},
		paths: pathIndex{owners: map[string]string{}, below: map[string]map[string]bool{}, made: map[string]int{}},
	}
	c.Ctx, c.stop = context.WithCancel(context.Background())
	var readers sync.WaitGroup
	for share := range slices.Chunk(keys, len(keys)/recordReaders+1) {
		readers.Go(func() {
			for _, key := range share {
				v, err := d.Read(key)
				c.mu.Lock()
				err = c.admit(key, v, err)
				c.mu.Unlock()
				if err != nil {
					klog.ErrorS(err, "Volume is not served")
				}
			}
		})
	}
	readers.Wait()
	return c
}

// StartCleanups lets the queued clean-up begin.
func (c *Catalog) StartCleanups() { c.Cleanups.Start(c.Ctx, &c.workers) }

// Retain keeps the disk open until Release. It must not follow Stop.
func (c *Catalog) Retain() { c.users.RLock() }

// TryRetain is Retain at any time. It reports false if the disk has gone offline.
func (c *Catalog) TryRetain() bool {
	if !c.users.TryRLock() {
		return false
	}
	if c.Ctx.Err() != nil {
		c.Release()
		return false
	}
	return true
}

func (c *Catalog) Release() { c.users.RUnlock() }

// Stop ends Ctx, and closes the disk in the background when its last user is done.
func (c *Catalog) Stop() {
	c.stop()
	go func() {
		c.workers.Wait()
		c.users.Lock()
		defer c.users.Unlock()
		c.Disk.Close()
		close(c.Closed)
	}()
}

// WhileOnline gives a context that also ends with Ctx.
func (c *Catalog) WhileOnline(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(c.Ctx, cancel)
	return ctx, func() { stop(); cancel() }
}

// Len counts the records, damaged ones too.
func (c *Catalog) Len() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.entries) + len(c.damaged)
}

// Empty reports whether the disk has no record and nothing to clean up.
func (c *Catalog) Empty() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for range c.Cleanups.All {
		return false
	}
	return len(c.entries)+len(c.damaged) == 0
}

// IdleAndEmpty is Empty with no call using the disk.
func (c *Catalog) IdleAndEmpty() bool {
	if !c.users.TryLock() {
		return false
	}
	defer c.users.Unlock()
	return c.Empty()
}

// Has reports whether memory has a volume with this key. It does not touch the disk.
func (c *Catalog) Has(key string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.entries[key] != nil
}

// Lookup finds the volume with this key, in any state. It gives nil if there is none.
func (c *Catalog) Lookup(key string) (*volume.Volume, error) {
	c.mu.Lock()
	if found := c.entries[key]; found != nil {
		defer c.mu.Unlock()
		return found.Volume, nil
	}
	_, damaged := c.damaged[key]
	c.mu.Unlock()
	if _, err := c.Disk.Read(key); errors.Is(err, fs.ErrNotExist) && !damaged {
		return nil, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if found := c.entries[key]; found != nil {
		return found.Volume, nil
	}
	return c.reread(key)
}

// Filter says what Get may find.
type Filter int

const (
	Any       Filter = iota // a volume or snapshot in any state
	InService               // a Ready or Fenced volume
	Mutable                 // a Ready volume, so one that may be mounted or changed
	Snapshot                // a Ready snapshot
)

// Source names what a new volume is a copy of.
type Source struct {
	ID       volume.ID
	Snapshot bool
}

// Filter finds the source only as what it is said to be.
func (s Source) Filter() Filter {
	if s.Snapshot {
		return Snapshot
	}
	return InService
}

// Get finds the volume with this id. If the filter rules it out, the error is ErrRefused for one that is being moved,
// and otherwise ErrNotFound.
func (c *Catalog) Get(id volume.ID, filter Filter) (*volume.Volume, error) {
	v, err := c.Lookup(id.Key())
	switch {
	case err != nil:
		return nil, err
	case v == nil || v.ID != id:
		return nil, c.notFound(id)
	case filter == Any:
		return v, nil
	case v.Swap != nil:
		return nil, ReplacingError(v)
	case v.State == volume.Arrived:
		return nil, MovingError(v)
	case !v.State.InService() || v.Snapshot != (filter == Snapshot):
		return nil, c.notFound(id)
	}
	if err = c.CheckUndisputed(v); err == nil && filter == Mutable && v.State == volume.Fenced {
		return nil, MovingError(v)
	}
	return v, err
}

func (c *Catalog) notFound(id volume.ID) error {
	return volume.ErrNotFound.Errorf("disk %s on node %s has no volume or snapshot %s: `%s` lists them",
		c.Disk.Path(), c.Node.Name, id, c.Node.Command("volumes"))
}

// reread looks on the disk for a record that memory lacks, so that one which was mended or put back by hand
// needs no restart. The caller holds c.mu.
func (c *Catalog) reread(key string) (*volume.Volume, error) {
	v, err := c.Disk.Read(key)
	if errors.Is(err, fs.ErrNotExist) {
		delete(c.damaged, key)
		return nil, nil
	}
	if err := c.admit(key, v, err); err != nil {
		return nil, err
	}
	return v, nil
}

// admit takes in the result of reading a record. The caller holds c.mu.
func (c *Catalog) admit(key string, v *volume.Volume, err error) error {
	if err == nil {
		err = c.CheckBackend(v)
	}
	var owner string
	if err == nil {
		owner = c.paths.overlap(v.Path)
	}
	if owner != "" {
		err = fmt.Errorf("its path overlaps that of volume %s", owner)
	}
	if err != nil {
		c.damaged[key] = owner
		return volume.ErrRefused.Errorf("the record %s on node %s is damaged (%s). The volume's data is untouched: "+
			"mend or restore that file", c.Disk.RecordPath(key), c.Node.Name, err.Error())
	}
	delete(c.damaged, key)
	c.insert(v)
	return nil
}

// CheckBackend refuses a record that names a backend of a later release.
func (c *Catalog) CheckBackend(v *volume.Volume) error {
	if c.Backend(v) == nil {
		return volume.ErrRefused.Errorf("this driver has no backend %q", v.Backend)
	}
	return nil
}

// CheckUndisputed refuses a volume whose path a damaged record names too, since either record may be the wrong one.
func (c *Catalog) CheckUndisputed(v *volume.Volume) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for rival, overlaps := range c.damaged {
		if overlaps != v.ID.Key() {
			continue
		}
		if _, err := c.reread(rival); err != nil && c.damaged[rival] == v.ID.Key() {
			return volume.ErrRefused.Errorf("the records %s and %s name the same directory. Its data is untouched: "+
				"mend or remove the wrong record", c.Disk.RecordPath(v.ID.Key()), c.Disk.RecordPath(rival))
		}
	}
	return nil
}

// Damage describes each damaged record.
func (c *Catalog) Damage() (messages []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, key := range slices.Sorted(maps.Keys(c.damaged)) {
		if _, err := c.reread(key); err != nil {
			messages = append(messages, err.Error())
		}
	}
	return messages
}

// Entry copies a volume's entry. It is zero if the volume has gone.
func (c *Catalog) Entry(v *volume.Volume) Entry {
	c.mu.Lock()
	defer c.mu.Unlock()
	if found := c.entries[v.ID.Key()]; found != nil && found.Volume.ID == v.ID {
		return *found
	}
	return Entry{}
}

// Entries copies every entry, in no order.
func (c *Catalog) Entries() []Entry {
	c.mu.Lock()
	defer c.mu.Unlock()
	entries := make([]Entry, 0, len(c.entries))
	for _, found := range c.entries {
		entries = append(entries, *found)
	}
	return entries
}

// insert adds a volume to memory. The caller holds c.mu.
func (c *Catalog) insert(v *volume.Volume) {
	added := &Entry{Volume: v}
	if v.Snapshot {
		added.Usage = SnapshotUsage(v)
	} else if c.Backend(v).Traits().Preallocated && (v.State.Placed() || v.State.Moving()) {
		added.Usage.Taken = c.Node.Backends.Footprint(v, v.Size) // until it is measured
	}
	c.entries[v.ID.Key()] = added
	c.count(added, 1)
	c.paths.add(v)
}

// Update changes a volume's entry, if it still has one.
func (c *Catalog) Update(v *volume.Volume, change func(*Entry)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if found := c.entries[v.ID.Key()]; found != nil && found.Volume.ID == v.ID {
		c.count(found, -1)
		change(found)
		c.count(found, 1)
	}
}

// Set replaces a volume in memory only.
func (c *Catalog) Set(v *volume.Volume) { c.Update(v, func(e *Entry) { e.Volume = v }) }

// Save durably replaces a volume's record, and then the volume in memory.
func (c *Catalog) Save(v *volume.Volume) error {
	err := c.Disk.Update(v)
	if err == nil {
		c.Set(v)
	}
	return err
}

// SaveState is Save for a change of state alone.
func (c *Catalog) SaveState(v *volume.Volume) error {
	err := c.Disk.SetState(v)
	if err == nil {
		c.Set(v)
	}
	return err
}

// Drop durably removes a volume's record, and leaves its data.
func (c *Catalog) Drop(v *volume.Volume) error {
	if err := c.CheckUndisputed(v); err != nil {
		return err
	}
	if err := c.Disk.Drop(v); err != nil {
		return err
	}
	c.Forget(v)
	c.EraseHistoryLater(v.ID)
	return nil
}

// Forget drops a volume from memory, once its record is gone.
func (c *Catalog) Forget(v *volume.Volume) {
	c.parents.Lock()
	defer c.parents.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.count(c.entries[v.ID.Key()], -1)
	delete(c.entries, v.ID.Key())
	c.paths.remove(v)
}

// WithState gives a copy of a volume that enters a state now.
func WithState(v *volume.Volume, state volume.State) *volume.Volume {
	changed := *v
	changed.State, changed.Since = state, time.Now().UTC().Truncate(time.Millisecond)
	return &changed
}

func Noun(v *volume.Volume) string {
	if v.Snapshot {
		return "snapshot"
	}
	return "volume"
}

// NameOf names a volume and its claim in a message.
func NameOf(v *volume.Volume) string {
	if v.Claim == (volume.Claim{}) {
		return string(v.ID)
	}
	return fmt.Sprintf("%s of claim %s", v.ID, v.Claim)
}

// MovingError refuses a call because a move has the volume.
func MovingError(v *volume.Volume) error {
	return volume.ErrRefused.Errorf("volume %s is being moved to or from another node: wait for that to end, "+
		"or see `kubectl localpath explain`", NameOf(v))
}

// ErrReplacing marks a ReplacingError.
var ErrReplacing = errors.New("is being replaced by a revert or a restore")

// ReplacingError refuses a call because a revert or a restore has the volume.
func ReplacingError(v *volume.Volume) error {
	return volume.ErrBusy.Errorf("the data of volume %s %w: this needs no action", NameOf(v), ErrReplacing)
}
