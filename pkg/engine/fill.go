package engine

import (
	"context"
	"errors"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Source names what a new volume is a copy of.
type Source struct {
	ID       volume.ID
	Snapshot bool
}

// content finds what a new volume will hold, before anything is made, and may raise the request's size to fit it.
type content func(ctx context.Context, request *Request) (fill filler, done func(), err error)

// filler writes a draft's content.
type filler func(ctx context.Context, to tree.Place, g *grant) error

// Fill is Create for a volume that begins with what fill writes: into an empty directory, or into the zeroed file of a
// raw device. Fill calls reserve as package tree does, and need not sync.
func (e *Engine) Fill(
	ctx context.Context, request Request,
	fill func(ctx context.Context, to tree.Place, reserve func(bytes int64, shared bool) error) error,
) (Volume, error) {
	if err := errors.Join(volume.CheckName(request.Name), request.Size.check()); err != nil {
		return Volume{}, err
	}
	request.mustBeNew = true
	return e.create(ctx, request, func(context.Context, *Request) (filler, func(), error) {
		return func(ctx context.Context, to tree.Place, g *grant) error {
			return fill(ctx, to, g.reserve)
		}, func() {}, nil
	})
}

// fill durably gives a draft its content.
func (s *store) fill(ctx context.Context, v *volume.Volume, fill filler) error {
	ctx, cancel := s.whileOnline(ctx)
	defer cancel()
	g := &grant{s: s, v: v}
	defer g.end()
	data := s.draft(v)
	return g.explain(backends[v.Backend].Open(data, func(to tree.Place) error {
		if err := fill(ctx, to, g); err != nil {
			return err
		}
		return data.Parent.Change("syncfs", data.Name, to.Dir.SyncFilesystem)
	}))
}

func (s *store) whileOnline(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(s.ctx, cancel)
	return ctx, func() { stop(); cancel() }
}

// copyOf is the content of a clone or of a restored snapshot.
func (e *Engine) copyOf(source Source, j *job) content {
	return func(ctx context.Context, request *Request) (filler, func(), error) {
		o, err := e.pin(ctx, source)
		if errors.Is(err, errOtherDisk) && e.options.Peers != nil {
			fill, err := e.fetch(ctx, source, request, j)
			return fill, func() {}, err
		}
		if errors.Is(err, errOtherDisk) && e.options.Cluster != nil {
			return nil, nil, volume.ErrRefused.Errorf("the source %s is on another node than %s: "+
				"start the driver with --transfer-endpoint", source.ID, e.options.Node)
		}
		if err != nil {
			return nil, nil, err
		}
		if err := request.fit(o.v); err != nil {
			o.unpin()
			return nil, nil, err
		}
		return func(ctx context.Context, to tree.Place, g *grant) error {
			// Shared blocks would undo what a hard volume has reserved, on either side.
			soft := !g.v.Hard() && !o.v.Hard() && o.v.Shared == 0
			_, err := o.copyTo(ctx, to, mirror.Options{Reflink: soft, Reserve: g.reserve}, o.v.MaxPause(), j)
			return err
		}, o.unpin, nil
	}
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
