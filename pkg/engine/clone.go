package engine

import (
	"context"
	"errors"
	"io"

	"github.com/localpath-csi/localpath-csi/pkg/engine/capture"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/engine/space"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/tree/stream"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Peers reaches the node that has the source of a claim's clone or restore.
type Peers interface {
	Describe(ctx context.Context, source Source, claim volume.Claim) (*volume.Volume, error)
	// Fetch gives a connection at whose far end SendCopy runs.
	Fetch(ctx context.Context, source Source, claim volume.Claim) (io.ReadWriteCloser, error)
}

// content finds what a new volume will hold, before anything is made, and may raise the request's size to fit it.
type content func(ctx context.Context, request *Request) (fill filler, done func(), err error)

// filler writes a draft's content.
type filler func(ctx context.Context, to tree.Place, g *space.Grant) error

// Fill is Create for a volume that begins with what write writes.
func (e *Engine) Fill(ctx context.Context, request Request, write WriteFunc) (Volume, error) {
	if err := request.Check(); err != nil {
		return Volume{}, err
	}
	request.mustBeNew = true
	return e.create(ctx, request, func(context.Context, *Request) (filler, func(), error) {
		return fillWith(write), func() {}, nil
	})
}

// fillDraft durably gives a draft its content.
func fillDraft(ctx context.Context, s *pool.Store, v *volume.Volume, fill filler) error {
	ctx, cancel := s.WhileOnline(ctx)
	defer cancel()
	g := &space.Grant{Account: s.Space, Draft: v}
	defer g.End()
	return g.Explain(s.FillDraft(v, func(to tree.Place) error { return fill(ctx, to, g) }))
}

// copyOf is the content of a clone or of a restored snapshot.
func (e *Engine) copyOf(source Source, progress *task.Progress) content {
	return func(ctx context.Context, request *Request) (filler, func(), error) {
		o, err := e.captures.Pin(ctx, source)
		switch elsewhere := errors.Is(err, pool.ErrOtherDisk); {
		case elsewhere && e.options.Peers != nil:
			fill, err := e.fetch(ctx, source, request, progress)
			return fill, func() {}, err
		case elsewhere && e.options.Cluster != nil:
			return nil, nil, volume.ErrRefused.Errorf("the source %s is on another node than %s: "+
				"start the driver with --transfer-endpoint", source.ID, e.options.Node)
		case err != nil:
			return nil, nil, err
		}
		if err := request.fit(o.Volume); err != nil {
			o.Unpin()
			return nil, nil, err
		}
		return func(ctx context.Context, to tree.Place, g *space.Grant) error {
			// Shared blocks would undo what a hard volume has reserved, on either side.
			soft := !g.Draft.Hard() && !o.Volume.Hard() && o.Volume.Shared == 0
			_, err := o.CopyTo(ctx, to, mirror.Options{Reflink: soft, Reserve: g.Reserve},
				o.Volume.MaxPause(), progress)
			return err
		}, o.Unpin, nil
	}
}

// fetch asks for the source's data only once there is room for it, since that may pause its writers.
func (e *Engine) fetch(ctx context.Context, source Source, request *Request, progress *task.Progress) (filler, error) {
	peers, claim := e.options.Peers, request.Class.Claim
	v, err := peers.Describe(ctx, source, claim)
	if err == nil {
		err = request.fit(v)
	}
	if err != nil {
		return nil, err
	}
	progress.Expected.Store(v.Used)
	return func(ctx context.Context, to tree.Place, g *space.Grant) error {
		conn, err := peers.Fetch(ctx, source, claim)
		if err != nil {
			return err
		}
		defer conn.Close()
		return stream.Receive(ctx, conn, to,
			mirror.Options{Reserve: g.Reserve, Progress: func(bytes int64) { progress.Copied.Add(bytes) }})
	}, nil
}

// fit makes the request at least as large as its source.
func (r *Request) fit(source *volume.Volume) error {
	if err := source.CheckMode(r.Class.Block); err != nil {
		return err
	}
	if r.Size.Limit != 0 && r.Size.Limit < source.Size {
		return volume.ErrOutOfRange.Errorf("the source has a size of %s: ask for at least that",
			volume.FormatBytes(source.Size))
	}
	r.Size.Required = max(r.Size.Required, source.Size)
	r.Class.PreferQuota = source.HasDefaultQuota()
	return nil
}

// SendCopy streams one instant of a source, as Read gives it, and closes the connection.
func (e *Engine) SendCopy(ctx context.Context, source Source, conn io.ReadWriteCloser) error {
	defer conn.Close()
	began := false
	err := e.jobs.RunForPeer(source.ID, func(progress *task.Progress) error {
		return e.read(ctx, source, progress, func(ctx context.Context, _ Volume, from tree.Place) error {
			began = true
			return capture.SendOnce(ctx, from, conn, source.Snapshot)
		})
	})
	if err != nil && !began {
		stream.Refuse(ctx, conn, err)
	}
	return err
}

// ReadFunc is given a volume and its content.
type ReadFunc = func(ctx context.Context, v Volume, from tree.Place) error

// Read calls use with one instant of a volume, which holds still until use returns. That is a temporary snapshot if
// pods use the volume. Otherwise it takes no room, and fails if a pod starts or anything else writes.
func (e *Engine) Read(ctx context.Context, id volume.ID, use ReadFunc) error {
	err := e.read(ctx, Source{ID: id}, &task.Progress{}, func(ctx context.Context, v Volume, from tree.Place) error {
		return mirror.ReadUnchanged(ctx, from, func() error { return use(ctx, v, from) })
	})
	if errors.Is(err, mirror.ErrChanged) {
		return capture.ErrOutsideWriter
	}
	return err
}

func (e *Engine) read(ctx context.Context, source Source, progress *task.Progress, use ReadFunc) error {
	o, err := e.captures.Pin(ctx, source)
	if err != nil {
		return err
	}
	defer o.Unpin()
	s, described := o.Store, describe(o.Store, o.Volume)
	useFrom := func(ctx context.Context, from tree.Place) error { return use(ctx, described, from) }
	if inUse, err := o.ReadIfIdle(ctx, useFrom); err != nil || !inUse {
		return err
	}
	// This snapshot never leaves its draft, so a restart removes it.
	ctx, cancel := s.WhileOnline(ctx)
	defer cancel()
	name := volume.SnapshotName("temporary-" + string(volume.NewDiskID()))
	v, err := e.draftSnapshot(ctx, o, name, o.Volume.MaxPause(), progress)
	if err != nil {
		return err
	}
	err = s.Backend(v).Open(s.Draft(v), func(from tree.Place) error { return useFrom(ctx, from) })
	return e.abort(ctx, s, v, err)
}
