package main

import (
	"context"
	"path/filepath"

	"google.golang.org/grpc"

	"github.com/localpath-csi/localpath-csi/pkg/node/provision"
)

// provisionerSocket lies beside the CSI socket. csi-provisioner has one of its own because its answers differ from
// the kubelet's, and because closing it is what makes the sidecar start again.
const provisionerSocket = "provisioner.sock"

func provisionerServices(
	gate *provision.Gate, csiSocket string, newServer func(...grpc.ServerOption) *grpc.Server,
) []service {
	serveOnce := func(ctx context.Context) error {
		listener, err := listenUnix(ctx, filepath.Join(filepath.Dir(csiSocket), provisionerSocket))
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
		server := newServer(grpc.ChainUnaryInterceptor(topology.AddLabels, gate.CheckCreate))
		return grpcService(listener, server)(ctx)
	}
	return []service{background(gate.Run), func(ctx context.Context) (err error) {
		for err == nil && ctx.Err() == nil {
			err = serveOnce(ctx)
		}
		return err
	}}
}
