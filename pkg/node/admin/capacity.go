package admin

import (
	"context"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (s server) capacity(_ context.Context, kinds []nodeapi.VolumeKind) ([]nodeapi.KindCapacity, error) {
	answers := make([]nodeapi.KindCapacity, len(kinds))
	for i, kind := range kinds {
		var err error
		if answers[i].Disks, err = capacityFor(s.engine.Engine, kind); err != nil {
			answers[i].Refusal = err.Error()
		}
	}
	return answers, nil
}

func capacityFor(e *engine.Engine, kind nodeapi.VolumeKind) (disks []nodeapi.DiskCapacity, err error) {
	class, err := volume.ParseClass(kind.Parameters)
	if err != nil {
		return nil, err
	}
	if class, err = class.WithAccess(kind.Block, kind.FSType); err != nil {
		return nil, err
	}
	found, err := e.CapacityByDisk(class, kind.Class)
	for _, offer := range found {
		disks = append(disks, nodeapi.DiskCapacity(offer))
	}
	return disks, err
}
