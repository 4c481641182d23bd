package history

import (
	"context"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/backup"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Captured is the points of one instant.
type Captured struct {
	Items    []Point  `json:"items"`
	Paused   float64  `json:"pausedSeconds"`
	Warnings []string `json:"warnings,omitempty"`
}

// Capture makes a point now, of a claim and of those that its node captures with it.
func (c Client) Capture(
	ctx context.Context, k volume.Keeping, claim volume.Claim, takeOver bool, report func(nodeapi.Progress) error,
) (Captured, error) {
	source, err := backup.Find(ctx, c.Cluster, claim)
	if err != nil {
		return Captured{}, err
	}
	task := nodeapi.Task{Capture: &nodeapi.Capture{Keeping: k, Volume: source.ID, TakeOver: takeOver}}
	result, err := backup.RunTask(ctx, c.Streamer, source.Node, task, report)
	captured := Captured{Items: []Point{}, Paused: result.Paused.Seconds(), Warnings: result.Warnings}
	for _, p := range result.Points {
		captured.Items = append(captured.Items, mark(p, ""))
	}
	return captured, err
}
