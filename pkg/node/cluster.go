package node

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/peers"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/node/clone"
	"github.com/localpath-csi/localpath-csi/pkg/node/guard"
	"github.com/localpath-csi/localpath-csi/pkg/node/move"
	"github.com/localpath-csi/localpath-csi/pkg/node/nodestatus"
	"github.com/localpath-csi/localpath-csi/pkg/node/oldmounts"
	"github.com/localpath-csi/localpath-csi/pkg/node/records"
	"github.com/localpath-csi/localpath-csi/pkg/node/snapshot"
	"github.com/localpath-csi/localpath-csi/pkg/server"
	"github.com/localpath-csi/localpath-csi/pkg/transfer"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// cluster is the node's part in Kubernetes.
type cluster struct {
	Options
	client  *kube.Client
	records records.Cluster

	status   *nodestatus.Publisher // nil outside the DaemonSet, as is guard
	guard    *guard.Guard
	endpoint *transfer.Endpoint // nil without a transfer port
}

// newCluster also gives the engine its ways to ask the cluster and other nodes.
func newCluster(o Options, client *kube.Client, options *engine.Options) (c *cluster, err error) {
	c = &cluster{Options: o, client: client, records: records.Cluster{Client: client, Node: o.Name}}
	options.NodeRunning, options.Cluster = records.Running(client), c.records
	status := v1alpha1.LocalPathNodeStatus{Version: o.Version, Pod: o.Pod}
	if o.TransferEndpoint != "" {
		if !o.inPod() {
			return nil, errors.New("--transfer-endpoint needs this pod's name and namespace: " +
				"set POD_NAME and NAMESPACE")
		}
		if c.endpoint, err = transfer.New(o.Name, c.directory()); err != nil {
			return nil, err
		}
		status.TransferKey = c.endpoint.Fingerprint()
		options.Peers = clone.Fetcher{Directory: c.directory(), Endpoint: c.endpoint, Node: o.Name}
	}
	if o.inPod() {
		c.status = nodestatus.New(client, o.Name, status)
		c.guard = guard.New(c.records, o.Namespace, c.status.Update)
		options.Cluster = struct {
			records.Cluster
			engine.ClaimGuard
		}{c.records, c.guard}
	}
	return c, nil
}

func (c *cluster) directory() peers.Directory {
	return peers.Directory{Client: c.client, Namespace: c.Namespace}
}

func (c *cluster) addJobs(group *server.Group, e *engine.Engine) {
	keeper, warner := records.NewKeeper(c.records, e), records.NewWarner(c.client, c.Name, c.StateDir, e)
	warner.Orphans = keeper.Orphans
	group.Go(keeper.Run)
	group.Go(warner.Run)
	group.Go(oldmounts.Sweeper{Client: c.client, Engine: e, Node: c.Name, HostRoot: filepath.Clean(c.HostRoot)}.Run)
	group.Go(func(ctx context.Context) { c.records.ClearAbandoned(ctx, e) })
	group.Go(func(ctx context.Context) { c.records.WarnWaitingClaims(ctx, e) })
	if c.status != nil {
		group.Go(c.status.Run)
		group.Go(func(ctx context.Context) { c.guard.Run(ctx, e, keeper.WithPVs) })
	}
	if c.Snapshots {
		group.Go(snapshot.Router{Client: c.client, Engine: e, Node: c.Name, Sidecar: c.Pod}.Run)
	}
	if c.endpoint != nil {
		c.addTransfers(group, e)
	}
}

// addTransfers serves clones and moves to other nodes.
func (c *cluster) addTransfers(group *server.Group, e *engine.Engine) {
	agent := move.New(move.Options{
		Node: c.Name, Engine: e, Peers: move.RemotePeers{Directory: c.directory(), Endpoint: c.endpoint},
		Store: movestore.New(c.client, c.Namespace), Swaps: pvswap.New(c.client, c.Namespace),
		Volumes: c.client.Volumes(), Publish: c.status.Update,
		Warn: func(ctx context.Context, id volume.ID, message string) error {
			const reason = "MoveLeftCopy"
			about := corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: c.Name, UID: types.UID(c.Name)}
			return records.Warn(ctx, c.client, sha256.Sum256([]byte(reason+id)), about, reason, message)
		},
	})
	group.Go(agent.Run)
	group.Go(func(ctx context.Context) { c.client.Moves().Follow(ctx, kube.OnEach(agent.MoveChanged)) })

	var handlers noderpc.Handlers
	agent.Handle(&handlers)
	clone.Handle(&handlers, c.client, e)
	group.Add(func(ctx context.Context) error {
		config := net.ListenConfig{}
		config.SetMultipathTCP(false) // gRPC sets a user timeout, which such sockets refuse
		listener, err := config.Listen(ctx, "tcp", c.TransferEndpoint)
		if err != nil {
			return fmt.Errorf("--transfer-endpoint: %w", err)
		}
		return server.Serve(ctx, listener, handlers.NewServer(c.endpoint.ServerOptions()...), 0)
	})
}
