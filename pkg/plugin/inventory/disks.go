package inventory

import (
	"context"
	"maps"
	"slices"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
)

// Disk is a disk of some node.
type Disk struct {
	Node string `json:"node"`
	nodeapi.Disk
}

// Disks lists the nodes' disks.
func (c Cluster) Disks(ctx context.Context) (List[Disk], error) {
	answers, unreachable, err := askAll[[]nodeapi.Disk](ctx, c, "disks")
	list := newList[Disk](unreachable)
	for _, node := range slices.Sorted(maps.Keys(answers)) {
		for _, disk := range answers[node] {
			list.Items = append(list.Items, Disk{node, disk})
		}
	}
	return list, err
}
