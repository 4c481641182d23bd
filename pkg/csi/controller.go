package csi

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// controller is the Controller service of one node, for the provisioner that runs beside it.
type controller struct {
	csi.UnimplementedControllerServer
	engine   Engine
	topology *csi.Topology
}

func (*controller) ControllerGetCapabilities(
	context.Context, *csi.ControllerGetCapabilitiesRequest,
) (*csi.ControllerGetCapabilitiesResponse, error) {
	return controllerCapabilities(
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME,
		csi.ControllerServiceCapability_RPC_LIST_VOLUMES,
		csi.ControllerServiceCapability_RPC_GET_VOLUME,
		csi.ControllerServiceCapability_RPC_GET_CAPACITY,
		csi.ControllerServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
		csi.ControllerServiceCapability_RPC_CLONE_VOLUME,
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT,
		csi.ControllerServiceCapability_RPC_LIST_SNAPSHOTS,
	), nil
}

func controllerCapabilities(calls ...csi.ControllerServiceCapability_RPC_Type) *csi.ControllerGetCapabilitiesResponse {
	response := &csi.ControllerGetCapabilitiesResponse{}
	for _, call := range calls {
		response.Capabilities = append(response.Capabilities, &csi.ControllerServiceCapability{
			Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: call}},
		})
	}
	return response
}

func (c *controller) CreateVolume(
	ctx context.Context, request *csi.CreateVolumeRequest,
) (*csi.CreateVolumeResponse, error) {
	switch {
	case len(request.GetVolumeCapabilities()) == 0:
		return nil, missing("volume_capabilities")
	case request.GetVolumeContentSource() != nil && sourceOf(request.GetVolumeContentSource()).ID == "":
		return nil, missing("the id in volume_content_source")
	case len(request.GetMutableParameters()) > 0:
		return nil, volume.ErrInvalid.Errorf("mutable parameters are not supported: " +
			"remove the claim's volumeAttributesClassName")
	}
	class, asked, err := readClass(request.GetParameters(), request.GetVolumeCapabilities())
	if err != nil {
		return nil, err
	}
	if allowed := request.GetAccessibilityRequirements().GetRequisite(); len(allowed) > 0 &&
		!slices.ContainsFunc(allowed, c.includesThisNode) {
		return nil, volume.ErrNoSpace.Errorf("the volume is required on another node: this driver serves only %s=%s",
			volume.TopologyKey, c.topology.GetSegments()[volume.TopologyKey])
	}
	created, err := c.engine.Create(ctx, engine.Request{
		Name: request.GetName(), Size: sizeRange(request.GetCapacityRange()), Class: class,
		MixedAccess: asked.readers && asked.writers, Source: sourceOf(request.GetVolumeContentSource()),
	})
	if err != nil {
		return nil, err
	}
	described := c.describe(created)
	described.ContentSource = request.GetVolumeContentSource() // without it the provisioner deletes the volume
	return &csi.CreateVolumeResponse{Volume: described}, nil
}

func sourceOf(source *csi.VolumeContentSource) engine.Source {
	if snapshot := source.GetSnapshot(); snapshot != nil {
		return engine.Source{ID: volume.ID(snapshot.GetSnapshotId()), Snapshot: true}
	}
	return engine.Source{ID: volume.ID(source.GetVolume().GetVolumeId())}
}

func sizeRange(r *csi.CapacityRange) engine.SizeRange {
	return engine.SizeRange{Required: r.GetRequiredBytes(), Limit: r.GetLimitBytes()}
}

func (c *controller) includesThisNode(topology *csi.Topology) bool {
	return len(topology.GetSegments()) == 0 ||
		topology.GetSegments()[volume.TopologyKey] == c.topology.GetSegments()[volume.TopologyKey]
}

// describe gives a topology unless the volume is shared: every node tries to delete a PV that has none.
// The context is for others to read, and is never taken back from a request.
func (c *controller) describe(v engine.Volume) *csi.Volume {
	described := &csi.Volume{
		VolumeId: string(v.ID), CapacityBytes: v.Size,
		VolumeContext: map[string]string{"path": v.HostPath(), "backend": string(v.Backend)},
	}
	if !v.ID.Shared() {
		described.AccessibleTopology = []*csi.Topology{c.topology}
	}
	return described
}

func (c *controller) DeleteVolume(
	_ context.Context, request *csi.DeleteVolumeRequest,
) (*csi.DeleteVolumeResponse, error) {
	if err := require("volume_id", request.GetVolumeId()); err != nil {
		return nil, err
	}
	return &csi.DeleteVolumeResponse{}, c.engine.Delete(volume.ID(request.GetVolumeId()))
}

func (c *controller) get(id string) (engine.Volume, error) {
	if err := require("volume_id", id); err != nil {
		return engine.Volume{}, err
	}
	return c.engine.Get(volume.ID(id))
}

func (c *controller) ControllerGetVolume(
	_ context.Context, request *csi.ControllerGetVolumeRequest,
) (*csi.ControllerGetVolumeResponse, error) {
	v, err := c.get(request.GetVolumeId())
	if err != nil {
		return nil, err
	}
	return &csi.ControllerGetVolumeResponse{
		Volume: c.describe(v), Status: &csi.ControllerGetVolumeResponse_VolumeStatus{},
	}, nil
}

func (c *controller) ValidateVolumeCapabilities(
	_ context.Context, request *csi.ValidateVolumeCapabilitiesRequest,
) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	if len(request.GetVolumeCapabilities()) == 0 {
		return nil, missing("volume_capabilities")
	}
	v, err := c.get(request.GetVolumeId())
	if err != nil {
		return nil, err
	}
	if reason := unsupported(v, request); reason != nil {
		//nolint:nilerr // "no" is an answer here
		return &csi.ValidateVolumeCapabilitiesResponse{Message: reason.Error()}, nil
	}
	return &csi.ValidateVolumeCapabilitiesResponse{Confirmed: &csi.ValidateVolumeCapabilitiesResponse_Confirmed{
		VolumeContext: request.GetVolumeContext(), VolumeCapabilities: request.GetVolumeCapabilities(),
		Parameters: request.GetParameters(),
	}}, nil
}

func unsupported(v engine.Volume, request *csi.ValidateVolumeCapabilitiesRequest) error {
	class, asked, err := readClass(request.GetParameters(), request.GetVolumeCapabilities())
	switch {
	case err != nil:
		return err
	case len(class.Parameters) > 0 && !maps.Equal(class.Parameters, v.Parameters):
		return errors.New("the volume was made with other parameters")
	case asked.fsType != "" && v.FSType != "" && asked.fsType != v.FSType:
		return errors.New("the volume's filesystem is " + v.FSType)
	}
	return v.CheckMode(asked.block)
}

func (c *controller) ListVolumes(_ context.Context, request *csi.ListVolumesRequest) (*csi.ListVolumesResponse, error) {
	volumes, next, err := page(c.engine.List(), request.GetStartingToken(), request.GetMaxEntries())
	response := &csi.ListVolumesResponse{NextToken: next}
	for _, v := range volumes {
		response.Entries = append(response.Entries, &csi.ListVolumesResponse_Entry{Volume: c.describe(v)})
	}
	return response, err
}

// page uses the last id of a page as its token, which stays good when volumes come and go.
func page(sorted []engine.Volume, token string, limit int32) (part []engine.Volume, next string, err error) {
	after := volume.ID(token)
	if limit < 0 {
		return nil, "", volume.ErrInvalid.Errorf("max_entries is negative: use 0 for all")
	}
	if after != "" && !after.Valid() {
		return nil, "", volume.ErrBusy.Errorf("starting_token %.140q is not from this driver: "+
			"list again from the start", after)
	}
	part = slices.DeleteFunc(sorted, func(v engine.Volume) bool { return v.ID <= after })
	if limit == 0 || len(part) <= int(limit) {
		return part, "", nil
	}
	return part[:limit], string(part[limit-1].ID), nil
}

// GetCapacity never fails, since an error would leave the last published figure standing.
func (c *controller) GetCapacity(_ context.Context, request *csi.GetCapacityRequest) (*csi.GetCapacityResponse, error) {
	var capacity engine.Capacity
	class, _, invalid := readClass(request.GetParameters(), request.GetVolumeCapabilities())
	switch {
	case !c.includesThisNode(request.GetAccessibleTopology()):
	case invalid != nil:
		// Room gets CreateVolume called, whose message reaches the claim. No room would pass for a full disk.
		capacity = engine.Capacity{Available: volume.Unlimited, Largest: volume.Unlimited}
	default:
		capacity = c.engine.Capacity(class)
	}
	if class.Claim != (volume.Claim{}) {
		// The provisioner asks about one claim of an Immediate class, and looks at available_capacity alone.
		capacity.Available = capacity.Largest
	}
	return &csi.GetCapacityResponse{
		AvailableCapacity: capacity.Available, MaximumVolumeSize: wrapperspb.Int64(capacity.Largest),
	}, nil
}
