package recovery

import (
	"cmp"
	"context"
	"slices"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// SnapshotItem is a snapshot on one node that no VolumeSnapshot leads to.
type SnapshotItem struct {
	Name      string    `json:"name"` // NODE:PATH
	ID        volume.ID `json:"id"`
	Namespace string    `json:"namespace"`
	Snapshot  string    `json:"snapshot"`
	Node      string    `json:"node"`
	Action    Action    `json:"action"` // Create or Skip
	Reason    string    `json:"reason,omitempty"`
	Done      bool      `json:"done"`
	Error     string    `json:"error,omitempty"`

	record inventory.Record
}

func (s *SnapshotItem) String() string { return s.Namespace + "/" + s.Snapshot }

func namesSnapshot(word string, v inventory.Record) bool {
	return v.SnapshotBinding != nil && (word == v.Location() || word == string(v.ID))
}

// planSnapshots takes in the snapshots that a request names, or whose volumes it names.
func (s *clusterState) planSnapshots(
	ctx context.Context, r Request, node string, volumes []*Item,
) ([]*SnapshotItem, error) {
	items := []*SnapshotItem{}
	if len(s.snapshots) == 0 {
		return items, nil
	}
	contents, err := s.cluster.Contents(ctx)
	if err != nil {
		return nil, err
	}
	// A content that no VolumeSnapshot has taken up yet may be from a recovery that was interrupted.
	lost := slices.DeleteFunc(slices.Clone(s.snapshots), func(v inventory.Record) bool {
		return v.SnapshotBinding == nil || slices.ContainsFunc(contents, func(c snapshotv1.VolumeSnapshotContent) bool {
			return inventory.ContentID(&c) == v.ID &&
				(c.Spec.VolumeSnapshotRef.UID != "" || c.Name != v.SnapshotBinding.Content)
		})
	})
	for _, v := range lost {
		b := v.SnapshotBinding
		chosen := slices.ContainsFunc(r.Names, func(word string) bool { return namesSnapshot(word, v) })
		wanted := chosen || slices.ContainsFunc(volumes, func(item *Item) bool {
			return item.ID == v.Source && item.Node == v.Node
		})
		if len(r.Names) == 0 {
			wanted = (node == "" || node == v.Node) && (!r.OnlyNamespace || b.Namespace == r.Namespace)
		}
		if !wanted || !chosen && (b.Released || v.Left && !s.isOrBecomesOwn(v.Source, volumes)) {
			continue
		}
		item := &SnapshotItem{
			Name: v.Location(), ID: v.ID, Namespace: b.Namespace, Snapshot: b.Name, Node: v.Node,
			Action: Create, record: v,
		}
		if item.Reason, err = s.snapshotObstacle(ctx, v, lost, chosen); err != nil {
			return nil, err
		}
		if item.Reason != "" {
			item.Action = Skip
		}
		items = append(items, item)
	}
	slices.SortFunc(items, func(a, b *SnapshotItem) int {
		return cmp.Or(cmp.Compare(a.String(), b.String()), cmp.Compare(a.Name, b.Name))
	})
	return items, nil
}

// isOrBecomesOwn keeps the snapshots of a cluster that may only be switched off with their volume.
func (s *clusterState) isOrBecomesOwn(id volume.ID, planned []*Item) bool {
	v := inventory.FindRecord(s.records, id)
	return v != nil && !v.Left ||
		slices.ContainsFunc(planned, func(item *Item) bool { return item.ID == id && item.Action != Skip })
}

func (s *clusterState) snapshotObstacle(
	ctx context.Context, v inventory.Record, lost []inventory.Record, chosen bool,
) (string, error) {
	b := v.SnapshotBinding
	if taken, err := s.cluster.SnapshotNameTaken(ctx, b); err != nil || taken {
		return "Its name is another snapshot's now. Run this again when that one is gone.", err
	}
	rival := slices.ContainsFunc(lost, func(other inventory.Record) bool {
		o := other.SnapshotBinding
		return other.Location() != v.Location() && !o.Released && o.Namespace == b.Namespace && o.Name == b.Name
	})
	if rival && !chosen {
		return "It is one of several. To choose it, run `kubectl localpath recover " +
			inventory.Quote(v.Location()) + "`.", nil
	}
	return "", nil
}

func (s *clusterState) makeSnapshot(ctx context.Context, item *SnapshotItem) error {
	if item.Action == Skip {
		return nil
	}
	err := s.ensureNamespace(ctx, item.Namespace)
	if v := item.record; err == nil && v.Left {
		err = s.cluster.Nodes.Run(ctx, v.Via, nil, nil, "assign", string(v.ID), v.Claim.String())
	}
	if err == nil {
		err = s.cluster.MakeSnapshot(ctx, item.record)
	}
	item.Done = err == nil
	if err != nil {
		item.Error = err.Error()
	}
	return nil
}
