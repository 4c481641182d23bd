package inventory

import (
	"context"
	"maps"
	"slices"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Record is a volume as some node has it.
type Record struct {
	Node string
	nodeapi.Volume
}

// Records lists the nodes' volumes, whether or not they have PVs.
func (c Cluster) Records(ctx context.Context) (List[Record], error) {
	answers, unreachable, err := askAll[nodeapi.Inventory](ctx, c, "volumes")
	list := newList[Record](unreachable)
	list.Items = append(list.Items,
		recordsOf(answers, func(found nodeapi.Inventory) []nodeapi.Volume { return found.Volumes })...)
	return list, err
}

// Copies is Records with the whole copies that moves have brought and not put in service. It also gives the snapshots.
func (c Cluster) Copies(ctx context.Context) (volumes List[Record], snapshots []Record, err error) {
	answers, unreachable, err := askAll[nodeapi.Inventory](ctx, c, "volumes")
	volumes = newList[Record](unreachable)
	volumes.Items = append(volumes.Items, recordsOf(answers, func(found nodeapi.Inventory) []nodeapi.Volume {
		whole := slices.DeleteFunc(found.Arriving, func(v nodeapi.Volume) bool { return v.Moving != volume.Arrived })
		return append(found.Volumes, whole...)
	})...)
	return volumes, recordsOf(answers, func(found nodeapi.Inventory) []nodeapi.Volume { return found.Snapshots }), err
}

func recordsOf(answers map[string]nodeapi.Inventory, pick func(nodeapi.Inventory) []nodeapi.Volume) (records []Record) {
	for _, node := range slices.Sorted(maps.Keys(answers)) {
		for _, v := range pick(answers[node]) {
			records = append(records, Record{node, v})
		}
	}
	return records
}
