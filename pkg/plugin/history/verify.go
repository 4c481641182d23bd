package history

import (
	"context"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/backup"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Check is the reading of all of one claim's points.
type Check struct {
	Claim    volume.Claim `json:"claim"`
	Node     string       `json:"node"`
	OK       bool         `json:"ok"`
	Checked  int          `json:"checked"`
	Damaged  []Damaged    `json:"damaged,omitempty"`
	Faults   []string     `json:"faults,omitempty"`
	Warnings []string     `json:"warnings,omitempty"`
	Error    string       `json:"error,omitempty"` // why it could not be finished

	query nodeapi.PointsQuery
}

// Damaged is a point that cannot be restored whole.
type Damaged struct {
	ID   string    `json:"id"`
	Time time.Time `json:"time,omitzero"` // zero if not even that can be read
}

// PlanChecks gives a Check for each claim that List would find.
func (c Client) PlanChecks(ctx context.Context, k volume.Keeping, claim volume.Claim) (inventory.List[*Check], error) {
	found, unreachable, err := c.holdings(ctx, k, claim)
	list := inventory.List[*Check]{Items: []*Check{}, Unreachable: append([]inventory.Unreachable{}, unreachable...)}
	if err == nil && len(found) == 0 && claim.Name != "" {
		err = noPoints(k, claim)
	}
	if err != nil {
		return list, err
	}
	for _, h := range found {
		if claim.Name == "" {
			h.Source = c.checker(ctx, k, h)
		}
		list.Items = append(list.Items, &Check{Claim: h.Claim, Node: h.Node, query: query(k, h.Claim, h.ID)})
	}
	return list, ctx.Err()
}

// checker is where to check a claim that was listed among others.
func (c Client) checker(ctx context.Context, k volume.Keeping, h holding) backup.Source {
	if k == volume.Snapshots {
		if source, err := backup.Find(ctx, c.Cluster, h.Claim); err == nil && source.Node == h.Node {
			return source
		}
	} else if readers, err := c.readers(ctx, h.Claim); err == nil {
		return backup.Source{Node: readers[0]}
	}
	return h.Source
}

// Verify carries out a Check, and notes the outcome in it.
func (c Client) Verify(ctx context.Context, check *Check, report func(nodeapi.Progress) error) {
	task := nodeapi.Task{Verify: new(nodeapi.Verify(check.query))}
	result, err := backup.RunTask(ctx, c.Streamer, check.Node, task, report)
	if err != nil {
		check.Error = err.Error()
		return
	}
	check.Checked = len(result.Points)
	times := map[string]time.Time{}
	for _, p := range result.Points {
		times[p.ID] = p.Time.UTC()
	}
	for _, id := range result.Damaged {
		check.Damaged = append(check.Damaged, Damaged{id, times[id]})
		if _, listed := times[id]; !listed {
			check.Checked++
		}
	}
	check.Faults, check.Warnings = result.Faults, result.Warnings
	check.OK = len(check.Damaged)+len(check.Faults) == 0
}
