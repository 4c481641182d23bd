//go:build bench

package bench

import (
	"context"
	"errors"
	"flag"
	"net"
	"os/signal"
	"strings"
	"syscall"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
)

// bareServer is the second floor: what any CSI driver in Go pays for a bareDisk, since it is called over gRPC.
type bareServer struct {
	csi.UnimplementedControllerServer
	disk *bareDisk
}

func (s bareServer) CreateVolume(_ context.Context, r *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	id, err := s.disk.create(r.GetName())
	return &csi.CreateVolumeResponse{Volume: &csi.Volume{VolumeId: id}}, err
}

func (s bareServer) DeleteVolume(_ context.Context, r *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	return &csi.DeleteVolumeResponse{}, s.disk.delete(r.GetVolumeId())
}

// serveBareDisk takes the flags that package daemon gives the driver, and serves until SIGTERM.
func serveBareDisk(args []string) error {
	flags := flag.NewFlagSet("node", flag.ExitOnError)
	endpoint, root := flags.String("endpoint", "", ""), flags.String("data-dir", "", "")
	flags.String("node-id", "", "")
	flags.String("memory-disk", "", "")
	flags.String("keep-free-percent", "", "")
	_ = flags.Parse(args) // exits if it fails
	disk, err := openBareDisk(*root)
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	listener, err := new(net.ListenConfig).Listen(ctx, "unix", strings.TrimPrefix(*endpoint, "unix://"))
	if err != nil {
		return err
	}
	// The driver's settings, without which this would be slower than it has to be.
	server := grpc.NewServer(grpc.StaticConnWindowSize(1<<20), grpc.StaticStreamWindowSize(1<<20),
		grpc.NumStreamWorkers(manyCallers))
	csi.RegisterControllerServer(server, bareServer{disk: disk})
	context.AfterFunc(ctx, server.GracefulStop)
	return errors.Join(server.Serve(listener), disk.close())
}
