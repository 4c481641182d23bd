package engine

import (
	"context"
	"io"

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

// Describe is Get for a volume or a snapshot whose data is there.
func (e *Engine) Describe(source Source) (Volume, error) {
	s, err := e.storeOf(source.ID)
	if err != nil {
		return Volume{}, err
	}
	defer s.release()
	v, err := s.readyAs(source)
	if err != nil {
		return Volume{}, err
	}
	return s.describe(v), s.checkData(v)
}

// SendCopy streams one instant of a source, as Read gives it, and closes the connection.
func (e *Engine) SendCopy(ctx context.Context, source Source, conn io.ReadWriteCloser) error {
	defer conn.Close()
	began := false
	mode := mirror.Idle
	if source.Snapshot {
		mode = mirror.Held
	}
	err := e.jobs.paced(source.ID, func(j *job) error {
		return e.read(ctx, source, j, func(ctx context.Context, _ Volume, from tree.Place) error {
			began = true
			send := stream.NewSender(from, conn, mirror.Options{})
			defer send.Close()
			return lastPass(ctx, send, mode, func() error { return nil })
		})
	})
	if err != nil && !began {
		stream.Refuse(ctx, conn, err)
	}
	return err
}

// lastPass ends a stream of a source that nothing should be writing to, unless check objects.
func lastPass(ctx context.Context, send *stream.Sender, mode mirror.Mode, check func() error) error {
	result, err := send.Pass(ctx, mode)
	if err != nil {
		return err
	}
	if err = check(); err == nil && !result.Exact {
		err = errStranger
	}
	if err != nil {
		send.Fail(ctx, err)
		return err
	}
	return send.Finish(ctx)
}

// fetch asks for the source's data only once there is room for it, since that may pause its writers.
func (e *Engine) fetch(ctx context.Context, source Source, request *Request, j *job) (filler, error) {
	peers, claim := e.options.Peers, request.Class.Claim
	v, err := peers.Describe(ctx, source, claim)
	if err == nil {
		err = request.fit(v)
	}
	if err != nil {
		return nil, err
	}
	j.expected.Store(v.Used)
	return func(ctx context.Context, to tree.Place, g *grant) error {
		conn, err := peers.Fetch(ctx, source, claim)
		if err != nil {
			return err
		}
		defer conn.Close()
		return stream.Receive(ctx, conn, to,
			mirror.Options{Reserve: g.reserve, Progress: func(bytes int64) { j.copied.Add(bytes) }})
	}, nil
}
