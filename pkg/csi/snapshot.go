package csi

import (
	"context"
	"errors"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// CreateSnapshot never answers "not ready": that would say that the instant is taken, and ours comes at the copy's end.
func (c *controller) CreateSnapshot(
	ctx context.Context, request *csi.CreateSnapshotRequest,
) (*csi.CreateSnapshotResponse, error) {
	if err := require("name", request.GetName(), "source_volume_id", request.GetSourceVolumeId()); err != nil {
		return nil, err
	}
	class, err := volume.ParseSnapshotClass(request.GetParameters())
	if err != nil {
		return nil, err
	}
	made, err := c.engine.CreateSnapshot(ctx, request.GetName(), volume.ID(request.GetSourceVolumeId()), class)
	if err != nil {
		return nil, err
	}
	return &csi.CreateSnapshotResponse{Snapshot: describeSnapshot(made)}, nil
}

func (c *controller) DeleteSnapshot(
	_ context.Context, request *csi.DeleteSnapshotRequest,
) (*csi.DeleteSnapshotResponse, error) {
	if err := require("snapshot_id", request.GetSnapshotId()); err != nil {
		return nil, err
	}
	return &csi.DeleteSnapshotResponse{}, c.engine.DeleteSnapshot(volume.ID(request.GetSnapshotId()))
}

func (c *controller) ListSnapshots(
	_ context.Context, request *csi.ListSnapshotsRequest,
) (*csi.ListSnapshotsResponse, error) {
	var all []engine.Volume
	if id := volume.ID(request.GetSnapshotId()); id == "" {
		all = c.engine.Snapshots()
	} else if found, err := c.engine.GetSnapshot(id); err == nil {
		all = append(all, found)
	} else if !errors.Is(err, volume.ErrNotFound) {
		return nil, err // one on an offline disk is not gone
	}
	if source := volume.ID(request.GetSourceVolumeId()); source != "" {
		all = slices.DeleteFunc(all, func(v engine.Volume) bool { return v.Source != source })
	}
	snapshots, next, err := page(all, request.GetStartingToken(), request.GetMaxEntries())
	response := &csi.ListSnapshotsResponse{NextToken: next}
	for _, v := range snapshots {
		response.Entries = append(response.Entries, &csi.ListSnapshotsResponse_Entry{Snapshot: describeSnapshot(v)})
	}
	return response, err
}

func describeSnapshot(v engine.Volume) *csi.Snapshot {
	return &csi.Snapshot{
		SnapshotId: string(v.ID), SourceVolumeId: string(v.Source), SizeBytes: v.RestoreSize(),
		CreationTime: timestamppb.New(v.Since), ReadyToUse: true,
	}
}
