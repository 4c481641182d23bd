package inventory

import (
	"context"
	"maps"
	"slices"

	"github.com/localpath-csi/localpath-csi/pkg/admin/api"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Record is a volume as some node has it.
type Record struct {
	Node string
	api.Volume
}

// Records lists the nodes' volumes, whether or not they have PVs.
func (c Cluster) Records(ctx context.Context) (List[Record], error) {
	answers, unreachable, err := askAll[api.Inventory](ctx, c, "volumes")
	list := newList[Record](unreachable)
	list.Items = append(list.Items, recordsOf(answers, func(found api.Inventory) []api.Volume { return found.Volumes })...)
	return list, err
}

// Copies is Records with the whole copies that moves have brought and not put in service. It also gives the snapshots.
func (c Cluster) Copies(ctx context.Context) (volumes List[Record], snapshots []Record, err error) {
	answers, unreachable, err := askAll[api.Inventory](ctx, c, "volumes")
	volumes = newList[Record](unreachable)
	volumes.Items = append(volumes.Items, recordsOf(answers, func(found api.Inventory) []api.Volume {
		whole := slices.DeleteFunc(found.Arriving, func(v api.Volume) bool { return v.Moving != volume.Arrived })
		return append(found.Volumes, whole...)
	})...)
	return volumes, recordsOf(answers, func(found api.Inventory) []api.Volume { return found.Snapshots }), err
}

func recordsOf(answers map[string]api.Inventory, pick func(api.Inventory) []api.Volume) (records []Record) {
	for _, node := range slices.Sorted(maps.Keys(answers)) {
		for _, v := range pick(answers[node]) {
			records = append(records, Record{node, v})
		}
	}
	return records
}
