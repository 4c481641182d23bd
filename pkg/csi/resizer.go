package csi

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// GrowthCheck says why a volume cannot grow to a size, or gives nil.
type GrowthCheck func(ctx context.Context, id volume.ID, size int64) error

// NewResizerServer serves the cluster's one csi-resizer. It grows nothing: the volume's node does.
// It exists to refuse, because a claim recovers from a refusal here and hardly from one on the node.
func NewResizerServer(check GrowthCheck, version string, options ...grpc.ServerOption) *grpc.Server {
	server := newServer(version, options)
	csi.RegisterControllerServer(server, &resizer{check: check})
	return server
}

type resizer struct {
	csi.UnimplementedControllerServer
	check GrowthCheck
}

func (*resizer) ControllerGetCapabilities(
	context.Context, *csi.ControllerGetCapabilitiesRequest,
) (*csi.ControllerGetCapabilitiesResponse, error) {
	return controllerCapabilities(csi.ControllerServiceCapability_RPC_EXPAND_VOLUME), nil
}

func (r *resizer) ControllerExpandVolume(
	ctx context.Context, request *csi.ControllerExpandVolumeRequest,
) (*csi.ControllerExpandVolumeResponse, error) {
	if err := require("volume_id", request.GetVolumeId()); err != nil {
		return nil, err
	}
	size := sizeRange(request.GetCapacityRange())
	switch {
	case size.Required <= 0:
		return nil, missing("a positive capacity_range.required_bytes")
	case size.Limit != 0 && size.Limit < size.Required:
		return nil, volume.ErrInvalid.Errorf("limit_bytes is below required_bytes: raise it, or leave it out")
	}
	if err := r.check(ctx, volume.ID(request.GetVolumeId()), size.Required); err != nil {
		return nil, err
	}
	// A soft volume needs its node too, which records the size that its use is held against.
	return &csi.ControllerExpandVolumeResponse{CapacityBytes: size.Required, NodeExpansionRequired: true}, nil
}
