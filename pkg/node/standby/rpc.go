package standby

import (
	"context"
	"io"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/peers"
	"github.com/localpath-csi/localpath-csi/pkg/transfer"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Handle has the service answer other nodes.
func (s *Service) Handle(h *noderpc.Handlers) {
	type stream = noderpc.StreamFunc[noderpc.None]
	serving := func(serve func(io.ReadWriteCloser) error, err error) (stream, error) {
		return func(_ context.Context, conn io.ReadWriteCloser) (noderpc.None, error) {
			return noderpc.None{}, serve(conn)
		}, err
	}
	noderpc.ReceiveRounds.Handle(h, func(ctx context.Context, r nodeapi.StandbyRequest) (stream, error) {
		return serving(s.ReceiveRounds(ctx, transfer.Caller(ctx), r))
	})
	noderpc.EchoPings.Handle(h, func(ctx context.Context, r nodeapi.StandbyRequest) (stream, error) {
		return serving(s.EchoPings(transfer.Caller(ctx), r))
	})
	noderpc.GetFate.Handle(h, func(_ context.Context, id volume.ID) (nodeapi.Fate, error) { return s.Fate(id), nil })
}

// Remote is the Peers that a transfer endpoint reaches, and the Cluster of its directory.
type Remote struct {
	peers.Directory
	Endpoint *transfer.Endpoint
}

func (r Remote) ReceiveRounds(ctx context.Context, node string, q nodeapi.StandbyRequest) (io.ReadWriteCloser, error) {
	return noderpc.ReceiveRounds.Open(ctx, peers.Target(r.Endpoint, node), q)
}

func (r Remote) EchoPings(ctx context.Context, node string, q nodeapi.StandbyRequest) (io.ReadWriteCloser, error) {
	return noderpc.EchoPings.Open(ctx, peers.Target(r.Endpoint, node), q)
}

func (r Remote) Fate(ctx context.Context, node string, id volume.ID) (nodeapi.Fate, error) {
	return noderpc.GetFate.Call(ctx, peers.Target(r.Endpoint, node), id)
}

func (r Remote) Heartbeat(ctx context.Context, node string) (string, error) {
	lease, err := r.Client.NodeLeases().Get(ctx, node)
	return lease.ResourceVersion, kube.IgnoreNotFound(err)
}

func (r Remote) Status(ctx context.Context, node string) (v1alpha1.LocalPathNodeStatus, error) {
	found, err := r.Client.LocalPathNodes().Get(ctx, node)
	return found.Status, kube.IgnoreNotFound(err)
}

func (r Remote) NodeOf(ctx context.Context, disk volume.DiskID) (string, error) {
	nodes, err := r.Client.LocalPathNodes().List(ctx, metav1.ListOptions{})
	for _, node := range nodes.Items {
		if slices.ContainsFunc(node.Status.Disks, func(d v1alpha1.DiskStatus) bool { return d.ID == disk }) {
			return node.Name, nil
		}
	}
	return "", err
}

func (r Remote) Raise(ctx context.Context, event *corev1.Event) error {
	return r.Client.Raise(ctx, event)
}
