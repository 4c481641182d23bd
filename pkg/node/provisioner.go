package node

import (
	"context"
	"path/filepath"

	"google.golang.org/grpc"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/node/provision"
	"github.com/localpath-csi/localpath-csi/pkg/server"
)

// provisionerSocket lies beside the CSI socket. csi-provisioner has one of its own because its answers differ from
// the kubelet's, and because closing it is what makes the sidecar start again.
const provisionerSocket = "provisioner.sock"

func (c *cluster) addProvisioner(
	group *server.Group, e *engine.Engine, csiSocket string, newServer func(...grpc.ServerOption) *grpc.Server,
) {
	gate := provision.NewGate(c.client, e, c.Name)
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
	group.Go(gate.Run)
	group.Add(func(ctx context.Context) (err error) {
		for err == nil && ctx.Err() == nil {
			err = serveUntilOutdated(ctx)
		}
		return err
	})
}
