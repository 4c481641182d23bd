package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"

	"google.golang.org/grpc"

	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/peers"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/node/clone"
	"github.com/localpath-csi/localpath-csi/pkg/node/events"
	"github.com/localpath-csi/localpath-csi/pkg/node/guard"
	"github.com/localpath-csi/localpath-csi/pkg/node/history"
	"github.com/localpath-csi/localpath-csi/pkg/node/lookup"
	"github.com/localpath-csi/localpath-csi/pkg/node/move"
	"github.com/localpath-csi/localpath-csi/pkg/node/nodestatus"
	"github.com/localpath-csi/localpath-csi/pkg/node/oldmounts"
	"github.com/localpath-csi/localpath-csi/pkg/node/provision"
	"github.com/localpath-csi/localpath-csi/pkg/node/records"
	"github.com/localpath-csi/localpath-csi/pkg/node/route"
	"github.com/localpath-csi/localpath-csi/pkg/node/snapshot"
	"github.com/localpath-csi/localpath-csi/pkg/node/standby"
	"github.com/localpath-csi/localpath-csi/pkg/server"
	"github.com/localpath-csi/localpath-csi/pkg/shared"
	"github.com/localpath-csi/localpath-csi/pkg/transfer"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// cluster is the node's part in Kubernetes.
type cluster struct {
	Options
	client  *kube.Client
	lookup  lookup.Cluster
	keeper  *records.Keeper // set by addJobs, as is gate
	gate    *provision.Gate
	history *history.Service

	status   *nodestatus.Publisher // nil outside the DaemonSet, as is guard
	guard    *guard.Guard
	endpoint *transfer.Endpoint // nil without a transfer port, as are the rest

	agent            *move.Agent
	standbys         *standby.Service
	pendingSnapshots func(volume.ID) int64
}

// newCluster also gives the engine its ways to ask the cluster and other nodes.
func newCluster(o Options, client *kube.Client, options *engine.Options) (c *cluster, err error) {
	c = &cluster{
		Options: o, client: client, lookup: lookup.Cluster{Client: client, Node: o.Name, Namespace: o.Namespace},
	}
	options.NodeRunning, options.Cluster = lookup.Running(client), c.lookup
	c.history = history.New(client, o.Name, cmp.Or(o.Namespace, v1alpha1.Namespace), cmp.Or(o.HostRoot, "/"))
	options.Restorer = c.history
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
		c.guard = guard.New(c.lookup, o.Namespace, c.status.Update)
		options.Cluster = struct {
			lookup.Cluster
			engine.ClaimGuard
		}{c.lookup, c.guard}
	}
	return c, nil
}

func (c *cluster) directory() peers.Directory {
	return peers.Directory{Client: c.client, Namespace: c.Namespace}
}

func (c *cluster) forShares(hostRoot string) shared.Cluster {
	shares := lookup.Shares{Cluster: c.lookup, HostRoot: hostRoot}
	if c.guard == nil {
		return shares
	}
	return struct {
		lookup.Shares
		engine.ClaimGuard
	}{shares, c.guard}
}

func (c *cluster) addJobs(group *server.Group, volumes *route.Volumes) {
	e := volumes.Engine
	c.keeper, c.gate = records.NewKeeper(c.lookup, volumes), provision.NewGate(c.client, e, volumes.Shares, c.Name)
	c.history.Engine, c.history.Watches, volumes.ClassesWith = volumes, c.gate, c.gate.ClassesWith
	c.history.ShareHangs = volumes.Shares.Hangs
	volumes.StandsFor = c.lookup.StandsFor
	group.Go(c.history.Run)
	warner := events.NewWarner(c.client, c.Name, c.StateDir, route.WithShares{Volumes: volumes})
	warner.Orphans = c.keeper.Orphans
	group.Go(c.keeper.Run)
	group.Go(warner.Run)
	group.Go(oldmounts.Sweeper{
		Client: c.client, Engine: e, Node: c.Name, HostRoot: filepath.Clean(c.HostRoot),
		HasShares: func() bool { return len(volumes.Shares.Disks()) > 0 },
	}.Run)
	group.Go(func(ctx context.Context) { records.ClearAbandoned(ctx, c.lookup, volumes) })
	group.Go(func(ctx context.Context) { warner.WarnWaitingClaims(ctx, e) })
	if c.status != nil {
		group.Go(c.status.Run)
		group.Go(func(ctx context.Context) { c.guard.Run(ctx, guardedEngine{volumes, c}, c.keeper.WithPVs) })
	}
	if c.Snapshots {
		group.Go(snapshot.Router{
			Client: c.client, Engine: volumes, Node: c.Name, Sidecar: c.Pod, Keeps: volumes.Shares.Keeps,
		}.Run)
	}
	if c.endpoint != nil {
		c.addTransfers(group, e)
	}
}

// addTransfers serves clones, moves and standbys to other nodes.
func (c *cluster) addTransfers(group *server.Group, e *engine.Engine) {
	var handlers noderpc.Handlers
	agent := move.New(move.Options{
		Node: c.Name, Engine: e, Peers: move.RemotePeers{Directory: c.directory(), Endpoint: c.endpoint},
		Store: movestore.New(c.client, c.Namespace), Swaps: pvswap.New(c.client, c.Namespace),
		Volumes: c.client.Volumes(), Publish: c.status.Update,
		Warn: func(ctx context.Context, id volume.ID, message string) error {
			const reason = "MoveLeftCopy"
			return c.client.Raise(ctx, kube.NewWarning(kube.NodeRef(c.Name), reason, message, reason+string(id)))
		},
		Failovers: c.addStandbys(group, e, &handlers),
	})
	group.Go(agent.Run)
	pending, tellSnapshots := c.addFollowing(group, e, &handlers)
	c.agent, c.pendingSnapshots = agent, pending
	group.Go(func(ctx context.Context) {
		c.client.Moves().Follow(ctx, kube.OnEach(func(m *v1alpha1.VolumeMove) {
			tellSnapshots(m) // first, so that a drain finds them pending
			agent.MoveChanged(m)
		}))
	})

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

// provisionerSocket lies beside the CSI socket. csi-provisioner has one of its own because its answers differ from
// the kubelet's, and because closing it is what makes the sidecar start again.
const provisionerSocket = "provisioner.sock"

// addProvisioner comes after addJobs.
func (c *cluster) addProvisioner(
	group *server.Group, csiSocket string, newServer func(...grpc.ServerOption) *grpc.Server,
) {
	gate := c.gate
	serveUntilOutdated := func(ctx context.Context) error {
		listener, err := server.ListenUnix(ctx, filepath.Join(filepath.Dir(csiSocket), provisionerSocket))
		if err != nil {
			return err
		}
		ctx, stop := context.WithCancel(ctx)
		defer stop()
		topology := gate.NewTopology()
		go func() {
			topology.WaitOutdated(ctx)
			stop()
		}()
		interceptors := grpc.ChainUnaryInterceptor(topology.AddLabels, gate.CheckCreate)
		return server.Serve(ctx, listener, newServer(interceptors), server.StopTimeout)
	}
	group.Go(func(ctx context.Context) { gate.Run(ctx, c.keeper.ClaimFollower()) })
	group.Add(func(ctx context.Context) (err error) {
		for err == nil && ctx.Err() == nil {
			err = serveUntilOutdated(ctx)
		}
		return err
	})
}
