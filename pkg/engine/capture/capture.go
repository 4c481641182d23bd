// Package capture reads one instant of a volume that pods may be writing to, into a draft, to another node or
// into a repository.
//
// An Origin is the volume or snapshot that is read. It is pinned meanwhile, so it cannot be deleted. A pass makes the
// copy equal to the origin, and is exact if nothing wrote during it. A pause holds the origin's writers for one pass.
//
// The package takes the origin's task lock to pin it, to open it and during a pause, those of a group in the order of
// their ids. So its caller must not hold that.
package capture

import (
	"context"
	"errors"
	"sync"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/host/pause"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

var (
	errMounted = errors.New("a pod mounted the volume while it was being read: try again")
	// ErrOutsideWriter ends a read that no pause can make exact.
	ErrOutsideWriter = volume.ErrRefused.Errorf("something that is not one of its pods writes to the volume: stop that")
)

// Capturer makes the captures of one node.
type Capturer struct {
	Pool   *pool.Pool
	Locks  *task.Locks
	Pauser *pause.Pauser
	Host   *linux.Dir

	idleReads sync.Map // an *idleRead, to its volume's id
}

// Origin is a pinned volume or snapshot.
type Origin struct {
	Store  *pool.Store
	Volume *volume.Volume

	capturer *Capturer
	file     bool // as backend.Traits.File
}

// opened is an origin with its content at hand.
type opened struct {
	*Origin
	backend backend.Backend
	data    backend.Data
	from    tree.Place
}

// Pin keeps a source and its disk until Unpin.
func (c *Capturer) Pin(ctx context.Context, source catalog.Source) (*Origin, error) {
	s, err := c.Pool.Acquire(source.ID)
	if err != nil {
		return nil, err
	}
	v, err := c.addReader(ctx, s, source)
	if err != nil {
		s.Release()
		return nil, err
	}
	return &Origin{Store: s, Volume: v, capturer: c, file: s.Backend(v).Traits().File}, nil
}

func (c *Capturer) addReader(ctx context.Context, s *pool.Store, source catalog.Source) (*volume.Volume, error) {
	// One that is still being made is locked for long, and may be the caller's own.
	if _, err := s.Get(source.ID, source.Filter()); err != nil {
		return nil, err
	}
	unlock, err := c.Locks.Wait(ctx, task.Volume, source.ID.Key())
	if err != nil {
		return nil, err
	}
	defer unlock()
	v, err := s.Get(source.ID, source.Filter())
	if err == nil {
		err = s.CheckData(v)
	}
	if err == nil {
		s.Update(v, func(e *catalog.Entry) { e.Readers++ })
	}
	return v, err
}

func (o *Origin) Unpin() {
	o.Store.Update(o.Volume, func(e *catalog.Entry) { e.Readers-- })
	o.Store.Release()
}

// lock keeps mounts and other calls off the origin.
func (o *Origin) lock(ctx context.Context) (unlock func(), err error) {
	return o.capturer.Locks.Wait(ctx, task.Volume, o.Volume.ID.Key())
}

// open calls use with the origin's content, which pods may go on using.
func (o *Origin) open(ctx context.Context, use func(context.Context, opened) error) error {
	ctx, cancel := o.Store.WhileOnline(ctx)
	defer cancel()
	unlock, err := o.lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	return o.Store.WithData(o.Volume, func(b backend.Backend, data backend.Data) error {
		return b.Open(data, func(from tree.Place) error {
			unlock()
			return use(ctx, opened{Origin: o, backend: b, data: data, from: from})
		})
	})
}

func (o opened) users() ([]string, error) {
	if o.Volume.Snapshot {
		return nil, nil
	}
	return o.backend.Users(o.data)
}

// stamping finds out which files a later pass may skip. The probe's file passes for a draft, so a restart removes it.
func (o *Origin) stamping() mirror.MmapTimes {
	if o.Volume.Snapshot || o.Volume.OwnFilesystem { // the first takes one pass, and the second is not on the disk
		return mirror.MmapTimesUnknown
	}
	stamping, err := mirror.ProbeMmapTimes(o.Store.Disk.Draft(o.Volume))
	if stamping == mirror.MmapTimesUnknown {
		klog.InfoS("File times on this disk may miss a write, so each pass reads all files",
			"disk", o.Store.Disk.Path(), "err", err)
	}
	return stamping
}

// checkSize fails if the origin has grown, since a copy of it would then be recorded or made too small.
func (o *Origin) checkSize() error {
	now, err := o.Store.Get(o.Volume.ID, catalog.Any)
	if err == nil && now.Size != o.Volume.Size && o.Volume.Hard() {
		return volume.ErrRefused.Errorf("volume %s grew while it was copied: try again", o.Volume.ID)
	}
	return err
}

type idleRead struct{ interrupt context.CancelCauseFunc }

// ReadIfIdle calls use with the origin itself, unless that is mounted. It fails if a pod mounts it meanwhile.
func (o *Origin) ReadIfIdle(ctx context.Context, use func(context.Context, tree.Place) error) (inUse bool, err error) {
	err = o.open(ctx, func(ctx context.Context, o opened) error {
		ctx, interrupt := context.WithCancelCause(ctx)
		defer interrupt(nil)
		read := &idleRead{interrupt}
		defer o.capturer.idleReads.Delete(read)
		unlock, err := o.lock(ctx)
		if err != nil {
			return err
		}
		users, err := o.users()
		o.capturer.idleReads.Store(read, o.Volume.ID)
		unlock()
		inUse = len(users) > 0
		if err != nil || inUse {
			return err
		}
		if err = use(ctx, o.from); errors.Is(context.Cause(ctx), errMounted) {
			return volume.ErrRefused.Errorf("%w", errMounted)
		}
		return err
	})
	return inUse, err
}

// InterruptReads comes before a mount. A pod matters more than a copy, which can be made again.
func (c *Capturer) InterruptReads(id volume.ID) {
	for read, reading := range c.idleReads.Range {
		if r, ok := read.(*idleRead); ok && reading == id {
			r.interrupt(errMounted)
		}
	}
}
