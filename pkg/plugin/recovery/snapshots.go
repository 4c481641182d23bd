package recovery

import (
	"cmp"
	"context"
	"slices"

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

func callsSnapshot(word string, v inventory.Record) bool {
	return v.SnapshotBinding != nil && (word == place(v) || word == string(v.ID))
}

// planSnapshots takes in the snapshots that a request names, or whose volumes it names.
func (w *world) planSnapshots(ctx context.Context, r Request, node string, volumes []*Item) ([]*SnapshotItem, error) {
	items := []*SnapshotItem{}
	if len(w.snapshots) == 0 {
		return items, nil
	}
	contents, err := w.cluster.Contents(ctx)
	if err != nil {
		return nil, err
	}
	// A content that no VolumeSnapshot has taken up yet may be from a recovery that was interrupted.
	lost := slices.DeleteFunc(slices.Clone(w.snapshots), func(v inventory.Record) bool {
		return v.SnapshotBinding == nil || slices.ContainsFunc(contents, func(c inventory.Content) bool {
			return c.ID() == v.ID && (c.Spec.Snapshot.UID != "" || c.Name != v.SnapshotBinding.Content)
		})
	})
	for _, v := range lost {
		b := v.SnapshotBinding
		chosen := slices.ContainsFunc(r.Names, func(word string) bool { return callsSnapshot(word, v) })
		wanted := chosen || slices.ContainsFunc(volumes, func(item *Item) bool {
			return item.ID == v.Source && item.Node == v.Node
		})
		if len(r.Names) == 0 {
			wanted = (node == "" || node == v.Node) && (!r.OnlyNamespace || b.Namespace == r.Namespace)
		}
		if !wanted || b.Released && !chosen {
			continue
		}
		item := &SnapshotItem{
			Name: place(v), ID: v.ID, Namespace: b.Namespace, Snapshot: b.Name, Node: v.Node, Action: Create, record: v,
		}
		if item.Reason, err = w.snapshotObstacle(ctx, v, lost, chosen); err != nil {
			return nil, err
		} else if item.Reason != "" {
			item.Action = Skip
		}
		items = append(items, item)
	}
	slices.SortFunc(items, func(a, b *SnapshotItem) int {
		return cmp.Or(cmp.Compare(a.String(), b.String()), cmp.Compare(a.Name, b.Name))
	})
	return items, nil
}

func (w *world) snapshotObstacle(ctx context.Context, v inventory.Record, lost []inventory.Record,
	chosen bool,
) (string, error) {
	b := v.SnapshotBinding
	if taken, err := w.cluster.SnapshotNameTaken(ctx, b); err != nil || taken {
		return "Its name is another snapshot's now. Run this again when that one is gone.", err
	}
	rival := slices.ContainsFunc(lost, func(other inventory.Record) bool {
		o := other.SnapshotBinding
		return place(other) != place(v) && !o.Released && o.Namespace == b.Namespace && o.Name == b.Name
	})
	if rival && !chosen {
		return "It is one of several. To choose it, run `kubectl localpath recover " + quote(place(v)) + "`.", nil
	}
	return "", nil
}

func (w *world) makeSnapshot(ctx context.Context, item *SnapshotItem) error {
	if item.Action == Skip {
		return nil
	}
	err := w.ensureNamespace(ctx, item.Namespace)
	if err == nil {
		err = w.cluster.MakeSnapshot(ctx, item.record)
	}
	if item.Done = err == nil; err != nil {
		item.Error = err.Error()
	}
	return nil
}
