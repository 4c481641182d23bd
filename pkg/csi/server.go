// Package csi speaks CSI: each call is unpacked, handed to the engine, and its error mapped to a gRPC code.
package csi

import (
	"context"
	"path"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/grpcerr"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Engine is what CSI calls reach: the volumes on a node's own disks, and the shared ones.
type Engine interface {
	Create(context.Context, engine.Request) (engine.Volume, error)
	Delete(volume.ID) error
	Get(volume.ID) (engine.Volume, error)
	List() []engine.Volume // sorted by ID, as Snapshots is
	Capacity(volume.Class) engine.Capacity

	Publish(engine.PublishRequest) error
	Unpublish(id volume.ID, targetPath string) error
	Stats(id volume.ID, publishedAt string) (volume.Usage, error)
	Grow(id volume.ID, publishedAt string, size engine.SizeRange) (int64, error)

	CreateSnapshot(_ context.Context, name string, source volume.ID, _ volume.SnapshotClass) (engine.Volume, error)
	DeleteSnapshot(volume.ID) error
	GetSnapshot(volume.ID) (engine.Volume, error)
	Snapshots() []engine.Volume
}

// NewNodeServer serves the Identity, Controller and Node services for one node's disks.
func NewNodeServer(e Engine, nodeName, version string, options ...grpc.ServerOption) *grpc.Server {
	topology := &csi.Topology{Segments: map[string]string{volume.TopologyKey: volume.TopologyValue(nodeName)}}
	server := newServer(version, options)
	csi.RegisterControllerServer(server, &controller{engine: e, topology: topology})
	csi.RegisterNodeServer(server, &node{engine: e, name: nodeName, topology: topology})
	return server
}

// newServer puts the interceptors of options outside its own, so that they see each call's final code.
func newServer(version string, options []grpc.ServerOption) *grpc.Server {
	server := grpc.NewServer(append(slices.Clip(options),
		grpc.ChainUnaryInterceptor(report,
			recovery.UnaryServerInterceptor(recovery.WithRecoveryHandler(grpcerr.FromPanic))),
		// Fixed windows spare each call a ping that measures the link, and standing workers the growth of a new stack.
		grpc.StaticConnWindowSize(1<<20), grpc.StaticStreamWindowSize(1<<20), grpc.NumStreamWorkers(16),
	)...)
	csi.RegisterIdentityServer(server, &identity{version: version})
	return server
}

// report gives each failure its code and its line in the log. The engine logs the changes.
// Requests are never logged, since they may carry secrets.
func report(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	response, err := handler(ctx, request)
	answer := grpcerr.ToStatus(err)
	if code := answer.Code(); code == codes.OK || code == codes.Aborted {
		klog.V(4).InfoS("Answered a call", "method", path.Base(info.FullMethod), "code", code)
	} else {
		klog.ErrorS(err, "Call failed", "method", path.Base(info.FullMethod), "code", code)
	}
	return response, answer.Err()
}

// require takes pairs of a field's name and value, and refuses the first that is empty.
func require(pairs ...string) error {
	for i := 0; i < len(pairs); i += 2 {
		if pairs[i+1] == "" {
			return missing(pairs[i])
		}
	}
	return nil
}

func missing(field string) error { return volume.ErrInvalid.Errorf("%s is required", field) }
