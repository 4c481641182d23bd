package move

import (
	"context"
	"io"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/kube/peers"
	"github.com/localpath-csi/localpath-csi/pkg/transfer"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Handle has the agent answer other nodes.
func (a *Agent) Handle(h *noderpc.Handlers) {
	noderpc.DescribeMove.Handle(h, func(ctx context.Context, r nodeapi.MoveRequest) (nodeapi.MoveSource, error) {
		return a.Describe(transfer.Caller(ctx), r)
	})
	noderpc.InService.Handle(h, func(_ context.Context, id volume.ID) (bool, error) { return a.InService(id), nil })
	noderpc.SendMove.Handle(h,
		func(ctx context.Context, r nodeapi.MoveRequest) (noderpc.StreamFunc[noderpc.None], error) {
			send, err := a.Send(transfer.Caller(ctx), r)
			return func(ctx context.Context, conn io.ReadWriteCloser) (noderpc.None, error) {
				return noderpc.None{}, send(ctx, transfer.LimitStalls(conn))
			}, err
		})
}

// RemotePeers are the Peers that a transfer endpoint reaches.
type RemotePeers struct {
	peers.Directory
	Endpoint *transfer.Endpoint
}

// Describe implements Peers.
func (p RemotePeers) Describe(ctx context.Context, node string, r nodeapi.MoveRequest) (nodeapi.MoveSource, error) {
	return noderpc.DescribeMove.Call(ctx, peers.Target(p.Endpoint, node), r)
}

// Send implements Peers.
func (p RemotePeers) Send(ctx context.Context, node string, r nodeapi.MoveRequest) (io.ReadWriteCloser, error) {
	return noderpc.SendMove.Open(ctx, peers.Target(p.Endpoint, node), r)
}

// InService implements Peers.
func (p RemotePeers) InService(ctx context.Context, node string, id volume.ID) (bool, error) {
	return noderpc.InService.Call(ctx, peers.Target(p.Endpoint, node), id)
}
