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
func (c Cluster) Records(ctx context.Context) (List[Record], error) { return c.records(ctx, false) }

// Copies is Records with the whole copies that moves have brought and not put in service.
func (c Cluster) Copies(ctx context.Context) (List[Record], error) { return c.records(ctx, true) }

func (c Cluster) records(ctx context.Context, arrived bool) (List[Record], error) {
	answers, unreachable, err := askAll[api.Inventory](ctx, c, "volumes")
	list := newList[Record](unreachable)
	for _, node := range slices.Sorted(maps.Keys(answers)) {
		for _, v := range answers[node].Volumes {
			list.Items = append(list.Items, Record{node, v})
		}
		for _, v := range answers[node].Arriving {
			if arrived && v.Moving == volume.Arrived {
				list.Items = append(list.Items, Record{node, v})
			}
		}
	}
	return list, err
}
