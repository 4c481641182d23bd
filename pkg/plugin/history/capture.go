package history

import (
	"context"
	"fmt"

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

// source is where a claim's points of a kind are made.
func (c Client) source(ctx context.Context, k volume.Keeping, claim volume.Claim) (backup.Source, error) {
	source, err := backup.Find(ctx, c.Cluster, claim)
	if err == nil && k == volume.Snapshots && source.ID.Shared() {
		err = fmt.Errorf("claim %s is shared, and only a volume on a node's disk has such snapshots: "+
			"use a VolumeSnapshot, or `kubectl localpath backup`", claim)
	}
	return source, err
}

// Capture makes a point now, of a claim and of those that its node captures with it.
func (c Client) Capture(
	ctx context.Context, k volume.Keeping, claim volume.Claim, takeOver bool, report func(nodeapi.Progress) error,
) (Captured, error) {
	source, err := c.source(ctx, k, claim)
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
