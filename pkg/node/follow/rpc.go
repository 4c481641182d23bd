package follow

import (
	"context"
	"io"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/kube/peers"
	"github.com/localpath-csi/localpath-csi/pkg/transfer"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Handle has the service answer other nodes.
func (s *Service) Handle(h *noderpc.Handlers) {
	noderpc.ExpectFollower.Handle(h, func(ctx context.Context, f nodeapi.Follower) (noderpc.None, error) {
		return noderpc.None{}, s.Expect(ctx, transfer.Caller(ctx), f)
	})
	noderpc.ReceiveFollower.Handle(h,
		func(ctx context.Context, f nodeapi.Follower) (noderpc.StreamFunc[noderpc.None], error) {
			receive, err := s.Receive(ctx, transfer.Caller(ctx), f)
			return func(ctx context.Context, conn io.ReadWriteCloser) (noderpc.None, error) {
				return noderpc.None{}, receive(ctx, conn)
			}, err
		})
	noderpc.KeepFollower.Handle(h, func(ctx context.Context, f nodeapi.Follower) (nodeapi.Kept, error) {
		return s.Keep(ctx, transfer.Caller(ctx), f)
	})
	noderpc.SnapshotInUse.Handle(h, func(_ context.Context, id volume.ID) (bool, error) { return s.InUse(id), nil })
}

// RemotePeers are the Peers that a transfer endpoint reaches.
type RemotePeers struct {
	peers.Directory
	Endpoint *transfer.Endpoint
}

// Expect implements Peers.
func (p RemotePeers) Expect(ctx context.Context, node string, f nodeapi.Follower) error {
	_, err := noderpc.ExpectFollower.Call(ctx, peers.Target(p.Endpoint, node), f)
	return err
}

// Receive implements Peers.
func (p RemotePeers) Receive(ctx context.Context, node string, f nodeapi.Follower) (io.ReadWriteCloser, error) {
	conn, err := noderpc.ReceiveFollower.Open(ctx, peers.Target(p.Endpoint, node), f)
	if err != nil {
		return nil, err
	}
	return transfer.LimitStalls(conn), nil
}

// Keep implements Peers.
func (p RemotePeers) Keep(ctx context.Context, node string, f nodeapi.Follower) (nodeapi.Kept, error) {
	return noderpc.KeepFollower.Call(ctx, peers.Target(p.Endpoint, node), f)
}

// InUse implements Peers.
func (p RemotePeers) InUse(ctx context.Context, node string, id volume.ID) (bool, error) {
	return noderpc.SnapshotInUse.Call(ctx, peers.Target(p.Endpoint, node), id)
}
