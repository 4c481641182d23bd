package history

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/backup"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// PlanUndo plans to bring back what the last revert or restore took from a claim, and from others in the same step.
func (c Client) PlanUndo(ctx context.Context, r Request) (*Plan, error) {
	source, err := backup.Find(ctx, c.Cluster, r.Claim)
	if err != nil {
		return nil, err
	}
	c.Node = source.Node
	trash, place, err := c.trashBeside(ctx, source, r.Claim.Namespace)
	if err != nil {
		return nil, err
	}
	slices.Reverse(trash) // the latest first
	trash = slices.DeleteFunc(trash, func(t inventory.Trashed) bool { return t.Replaced == nil })
	i := slices.IndexFunc(trash, func(t inventory.Trashed) bool { return t.Replaced.Volume == source.ID })
	if i < 0 {
		return nil, fmt.Errorf("the trash of %s has nothing that a revert or a restore took from claim %s: "+
			"see `kubectl localpath trash list -n %s`", place, r.Claim, r.Claim.Namespace)
	}
	last := trash[i]
	p := &Plan{Source: FromTrash, Time: last.Deleted, Node: source.Node, client: c, request: r}
	p.Items = []Item{undoItem(r.Claim, last)}
	others := slices.DeleteFunc(trash, func(t inventory.Trashed) bool {
		return t.ID == last.ID || t.Replaced.Token != last.Replaced.Token
	})
	if r.Only || len(others) == 0 {
		return p.finish(ctx)
	}
	volumes, err := reached(c.Volumes(ctx, r.Claim.Namespace))
	if err != nil {
		return nil, err
	}
	for _, t := range others {
		i := slices.IndexFunc(volumes, func(v inventory.Volume) bool {
			return v.ID == t.Replaced.Volume && v.Phase == corev1.VolumeBound
		})
		if i < 0 {
			return nil, fmt.Errorf("claim %s was taken back together with %s, whose volume is no longer bound on "+
				"node %s: %s", r.Claim, t.Claim, source.Node, passOnly)
		}
		p.Items = append(p.Items, undoItem(volumes[i].Claim, t))
	}
	return p.finish(ctx)
}

// trashBeside lists the trash of a volume's node or share, and names that.
func (c Client) trashBeside(
	ctx context.Context, s backup.Source, namespace string,
) (trash []inventory.Trashed, place string, err error) {
	if s.ID.Shared() {
		shared := inventory.AskShared(ctx, c.Nodes, []string{s.Node}, c.Timeout)
		trash, err = reached(inventory.List[inventory.Trashed]{
			Items: shared.Trash(namespace), Unreachable: shared.Unreachable,
		}, nil)
		return trash, "the share", err
	}
	trash, err = reached(c.Trash(ctx, namespace))
	return trash, "node " + s.Node, err
}

func undoItem(claim volume.Claim, t inventory.Trashed) Item {
	return Item{
		Claim: claim, From: string(t.ID), replacement: nodeapi.Replacement{Volume: t.Replaced.Volume, Trashed: t.ID},
	}
}

// reached gives the items of a list that no node is missing from.
func reached[T any](list inventory.List[T], err error) ([]T, error) {
	if err == nil && len(list.Unreachable) > 0 {
		err = fmt.Errorf("node %s is unreachable: %s", list.Unreachable[0].Node, list.Unreachable[0].Reason)
	}
	return list.Items, err
}
