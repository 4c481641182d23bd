package engine

import (
	"context"
	"errors"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// origin is a volume or snapshot that is being copied, and so cannot be deleted.
type origin struct {
	s *store
	v *volume.Volume
}

// opened is an origin with its content at hand.
type opened struct {
	*origin
	backend backend.Backend
	data    backend.Data
	from    tree.Place
}

func (e *Engine) pin(ctx context.Context, source Source) (*origin, error) {
	s, err := e.storeOf(source.ID)
	if err != nil {
		return nil, err
	}
	v, err := s.pin(ctx, source)
	if err != nil {
		s.release()
		return nil, err
	}
	return &origin{s: s, v: v}, nil
}

func (s *store) pin(ctx context.Context, source Source) (*volume.Volume, error) {
	// One that is still being made is busy for long, and may be the caller's own.
	if _, err := s.readyAs(source); err != nil {
		return nil, err
	}
	release, err := s.engine.busy.wait(ctx, "volume", source.ID.Key())
	if err != nil {
		return nil, err
	}
	defer release()
	v, err := s.readyAs(source)
	if err == nil {
		err = s.checkData(v)
	}
	if err == nil {
		s.update(v, func(e *entry) { e.readers++ })
	}
	return v, err
}

func (o *origin) unpin() {
	o.s.update(o.v, func(e *entry) { e.readers-- })
	o.s.release()
}

func (s *store) beingRead(v *volume.Volume) (read bool) {
	s.update(v, func(e *entry) { read = e.readers > 0 })
	return read
}

// exclusively keeps mounts and other calls off the origin until release is called.
func (o *origin) exclusively(ctx context.Context) (release func(), err error) {
	return o.s.engine.busy.wait(ctx, "volume", o.v.ID.Key())
}

// open calls use with the origin's content, which pods may go on using.
func (o *origin) open(ctx context.Context, use func(context.Context, opened) error) error {
	ctx, cancel := o.s.whileOnline(ctx)
	defer cancel()
	release, err := o.exclusively(ctx)
	if err != nil {
		return err
	}
	defer release()
	return o.s.withData(o.v, func(b backend.Backend, data backend.Data) error {
		return b.Open(data, func(from tree.Place) error {
			release()
			return use(ctx, opened{origin: o, backend: b, data: data, from: from})
		})
	})
}

// stamping finds out which files a later pass may skip.
// The probe's file passes for a draft, so a restart clears it away.
func (o *origin) stamping() mirror.MmapTimes {
	if o.v.Snapshot || o.v.OwnFilesystem { // the first takes one pass, and the second is not on the disk
		return mirror.MmapTimesUnknown
	}
	stamping, err := mirror.ProbeMmapTimes(o.s.disk.Draft(o.v))
	if stamping == mirror.MmapTimesUnknown {
		klog.InfoS("File times on this disk may miss a write, so each pass reads all files",
			"disk", o.s.disk.Path(), "err", err)
	}
	return stamping
}

// checkSize fails if the origin has grown, since a copy of it would then be recorded or made too small.
func (o *origin) checkSize() error {
	now, err := o.s.get(o.v.ID)
	if err == nil && now.Size != o.v.Size && o.v.Hard() {
		return volume.ErrRefused.Errorf("volume %s grew while it was copied: try again", o.v.ID)
	}
	return err
}

var (
	errMounted  = errors.New("a pod mounted the volume while it was being read: try again")
	errStranger = volume.ErrRefused.Errorf("something that is not one of its pods writes to the volume: stop that")
)

type directRead struct{ interrupt context.CancelCauseFunc }

// Read calls use with one instant of a volume, which holds still until use returns.
// That is a temporary snapshot if pods use the volume. Otherwise it takes no room, and fails if a pod starts or
// anything else writes.
func (e *Engine) Read(
	ctx context.Context, id volume.ID, use func(ctx context.Context, v Volume, from tree.Place) error,
) error {
	err := e.read(ctx, Source{ID: id}, &job{}, func(ctx context.Context, v Volume, from tree.Place) error {
		return mirror.ReadUnchanged(ctx, from, func() error { return use(ctx, v, from) })
	})
	if errors.Is(err, mirror.ErrChanged) {
		return errStranger
	}
	return err
}

func (e *Engine) read(
	ctx context.Context, source Source, j *job, use func(ctx context.Context, v Volume, from tree.Place) error,
) error {
	o, err := e.pin(ctx, source)
	if err != nil {
		return err
	}
	defer o.unpin()
	described, inUse := o.s.describe(o.v), false
	err = o.open(ctx, func(ctx context.Context, o opened) error {
		ctx, interrupt := context.WithCancelCause(ctx)
		defer interrupt(nil)
		read := &directRead{interrupt}
		defer e.direct.Delete(read)
		release, err := o.exclusively(ctx)
		if err != nil {
			return err
		}
		users, err := o.users()
		e.direct.Store(read, source.ID)
		release()
		if inUse = len(users) > 0; err != nil || inUse {
			return err
		}
		if err = use(ctx, described, o.from); errors.Is(context.Cause(ctx), errMounted) {
			return volume.ErrRefused.Errorf("%w", errMounted)
		}
		return err
	})
	if err != nil || !inUse {
		return err
	}
	return o.withTemporarySnapshot(ctx, j, func(ctx context.Context, from tree.Place) error {
		return use(ctx, described, from)
	})
}

// interruptReads comes before a mount. A pod matters more than a copy, which can be made again.
func (e *Engine) interruptReads(id volume.ID) {
	for read, reading := range e.direct.Range {
		if r, ok := read.(*directRead); ok && reading == id {
			r.interrupt(errMounted)
		}
	}
}

func (o opened) users() ([]string, error) {
	if o.v.Snapshot {
		return nil, nil
	}
	return o.backend.Users(o.data)
}
