package csi

import (
	"context"
	"strconv"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

type node struct {
	csi.UnimplementedNodeServer
	engine   Engine
	name     string
	topology *csi.Topology
}

func (n *node) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: n.name, AccessibleTopology: n.topology}, nil
}

func (*node) NodeGetCapabilities(
	context.Context, *csi.NodeGetCapabilitiesRequest,
) (*csi.NodeGetCapabilitiesResponse, error) {
	response := &csi.NodeGetCapabilitiesResponse{}
	for _, call := range []csi.NodeServiceCapability_RPC_Type{
		csi.NodeServiceCapability_RPC_GET_VOLUME_STATS,
		csi.NodeServiceCapability_RPC_EXPAND_VOLUME,
		csi.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
		csi.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP,
	} {
		response.Capabilities = append(response.Capabilities, &csi.NodeServiceCapability{
			Type: &csi.NodeServiceCapability_Rpc{Rpc: &csi.NodeServiceCapability_RPC{Type: call}},
		})
	}
	return response, nil
}

func (n *node) NodePublishVolume(
	_ context.Context, request *csi.NodePublishVolumeRequest,
) (*csi.NodePublishVolumeResponse, error) {
	if err := require("volume_id", request.GetVolumeId(), "target_path", request.GetTargetPath()); err != nil {
		return nil, err
	}
	asked, err := readCapability(request.GetVolumeCapability())
	if err != nil {
		return nil, err
	}
	if request.GetReadonly() {
		asked.flags |= volume.ReadOnly
	}
	group, err := readFSGroup(request)
	if err != nil {
		return nil, err
	}
	return &csi.NodePublishVolumeResponse{}, n.engine.Publish(engine.PublishRequest{
		ID: volume.ID(request.GetVolumeId()), Target: request.GetTargetPath(),
		Flags: asked.flags, Block: asked.block, ReaderOnly: asked.readerOnly, Exclusive: asked.exclusive,
		FSGroup: group,
	})
}

func readFSGroup(request *csi.NodePublishVolumeRequest) (*engine.FSGroup, error) {
	text := request.GetVolumeCapability().GetMount().GetVolumeMountGroup()
	if text == "" {
		return nil, nil
	}
	gid, err := strconv.ParseUint(text, 10, 31)
	if err != nil {
		return nil, volume.ErrInvalid.Errorf("volume_mount_group is %q: use a group's number", text)
	}
	attributes := request.GetVolumeContext()
	return &engine.FSGroup{
		GID:          uint32(gid),
		PodNamespace: attributes["csi.storage.k8s.io/pod.namespace"],
		PodName:      attributes["csi.storage.k8s.io/pod.name"],
	}, nil
}

func (n *node) NodeUnpublishVolume(
	_ context.Context, request *csi.NodeUnpublishVolumeRequest,
) (*csi.NodeUnpublishVolumeResponse, error) {
	if err := require("volume_id", request.GetVolumeId(), "target_path", request.GetTargetPath()); err != nil {
		return nil, err
	}
	return &csi.NodeUnpublishVolumeResponse{}, n.engine.Unpublish(volume.ID(request.GetVolumeId()),
		request.GetTargetPath())
}

func (n *node) NodeGetVolumeStats(
	_ context.Context, request *csi.NodeGetVolumeStatsRequest,
) (*csi.NodeGetVolumeStatsResponse, error) {
	if err := require("volume_id", request.GetVolumeId(), "volume_path", request.GetVolumePath()); err != nil {
		return nil, err
	}
	usage, err := n.engine.Stats(volume.ID(request.GetVolumeId()), request.GetVolumePath())
	if err != nil {
		return nil, err
	}
	response := &csi.NodeGetVolumeStatsResponse{
		Usage: []*csi.VolumeUsage{volumeUsage(csi.VolumeUsage_BYTES, usage.Bytes)},
	}
	if usage.Inodes != (volume.Amount{}) {
		response.Usage = append(response.Usage, volumeUsage(csi.VolumeUsage_INODES, usage.Inodes))
	}
	return response, nil
}

func (n *node) NodeExpandVolume(
	_ context.Context, request *csi.NodeExpandVolumeRequest,
) (*csi.NodeExpandVolumeResponse, error) {
	if err := require("volume_id", request.GetVolumeId(), "volume_path", request.GetVolumePath()); err != nil {
		return nil, err
	}
	size, err := n.engine.Grow(volume.ID(request.GetVolumeId()), request.GetVolumePath(),
		sizeRange(request.GetCapacityRange()))
	return &csi.NodeExpandVolumeResponse{CapacityBytes: size}, err
}

func volumeUsage(unit csi.VolumeUsage_Unit, amount volume.Amount) *csi.VolumeUsage {
	return &csi.VolumeUsage{Unit: unit, Total: amount.Total, Used: amount.Used, Available: amount.Available}
}
