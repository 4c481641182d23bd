package inventory

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// The values of Orphan.Kind.
const (
	OrphanRecord    = "record"    // a volume with no PV
	OrphanDirectory = "directory" // or a file, with no record
	OrphanSnapshot  = "snapshot"  // with no VolumeSnapshotContent
)

// Orphan is data on a disk that nothing in the cluster names. A directory has no field after Path.
type Orphan struct {
	Name   string       `json:"name"` // NODE:PATH, by which it is removed
	Kind   string       `json:"kind"`
	Node   string       `json:"node"`
	Path   string       `json:"path"`
	ID     volume.ID    `json:"id,omitempty"`
	Volume string       `json:"volume,omitempty"`
	Claim  volume.Claim `json:"claim,omitzero"`
	Used   *int64       `json:"usedBytes,omitempty"`
	Moving volume.State `json:"moving,omitempty"` // in which a move left it
}

func fromRecord(node string, v nodeapi.Volume) Orphan {
	return Orphan{
		Name: node + ":" + v.Path, Kind: OrphanRecord, Node: node, Path: v.Path, ID: v.ID, Volume: v.Name,
		Claim: v.Claim, Used: used(v), Moving: v.Moving,
	}
}

// suspects is all that lies on the disks, orphan or not.
func (c Cluster) suspects(ctx context.Context) (List[Orphan], error) {
	answers, unreachable, err := askAll[nodeapi.Inventory](ctx, c, "volumes")
	list := newList[Orphan](unreachable)
	for node, answer := range answers {
		for _, v := range slices.Concat(answer.Volumes, answer.Arriving) {
			list.Items = append(list.Items, fromRecord(node, v))
		}
		for _, v := range answer.Snapshots {
			snapshot := fromRecord(node, v)
			snapshot.Kind = OrphanSnapshot
			list.Items = append(list.Items, snapshot)
		}
		for _, stray := range answer.Strays {
			list.Items = append(list.Items,
				Orphan{Name: node + ":" + stray, Kind: OrphanDirectory, Node: node, Path: stray})
		}
	}
	slices.SortFunc(list.Items, func(a, b Orphan) int { return cmp.Compare(a.Name, b.Name) })
	return list, err
}

// Orphans lists the orphans of all namespaces.
func (c Cluster) Orphans(ctx context.Context) (List[Orphan], error) {
	list, err := c.suspects(ctx) // first, so that the owner of whatever a node reports is in what is read next
	if err != nil {
		return list, err
	}
	owners, err := c.readOwners(ctx, list.Items...)
	if err != nil {
		return list, err
	}
	list.Items = slices.DeleteFunc(list.Items, func(o Orphan) bool { return owners.of(o) != "" })
	return list, nil
}

// FindOrphan finds the orphan of a name, or says why that is none.
func (c Cluster) FindOrphan(ctx context.Context, name string) (Orphan, error) {
	node, where, _ := strings.Cut(name, ":")
	if node == "" || !path.IsAbs(where) {
		return Orphan{}, fmt.Errorf("%q is not the name of an orphan: use NODE:PATH, "+
			"as `kubectl localpath volumes --orphans` prints it", name)
	}
	c.Node = node
	list, err := c.suspects(ctx)
	if err != nil {
		return Orphan{}, err
	}
	if len(list.Unreachable) > 0 {
		return Orphan{}, fmt.Errorf("node %s is unreachable: %s", node, list.Unreachable[0].Reason)
	}
	i := slices.IndexFunc(list.Items, func(o Orphan) bool { return o.Path == strings.TrimSuffix(where, "/") })
	if i < 0 {
		return Orphan{}, fmt.Errorf("there is no orphan %q: `kubectl localpath volumes --orphans` lists them", name)
	}
	return list.Items[i], c.checkUnowned(ctx, list.Items[i])
}

// CheckUnowned refuses a record that anything in the cluster names.
func (c Cluster) CheckUnowned(ctx context.Context, r Record) error {
	return c.checkUnowned(ctx, fromRecord(r.Node, r.Volume))
}

func (c Cluster) checkUnowned(ctx context.Context, o Orphan) error {
	owners, err := c.readOwners(ctx, o)
	if err != nil {
		return err
	}
	if owner := owners.of(o); owner != "" {
		return fmt.Errorf("%s is not an orphan: %s", o.Name, owner)
	}
	return nil
}

// RemoveOrphan erases an orphan. It looks for an owner once more, since a user may have been long in confirming.
func (c Cluster) RemoveOrphan(ctx context.Context, o Orphan) error {
	if err := c.checkUnowned(ctx, o); err != nil {
		return err
	}
	if o.Kind != OrphanDirectory {
		return c.Nodes.Run(ctx, o.Node, nil, nil, "delete", string(o.ID))
	}
	return c.Nodes.Run(ctx, o.Node, nil, nil, "remove-stray", o.Path)
}
