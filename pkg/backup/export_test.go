package backup

import (
	"context"
	"runtime/debug"

	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// PrunedFile is the stamp of the last prune.
const PrunedFile = prunedFile

// Pid is the worker's.
func (c *Capture) Pid() int { return c.worker.command.Process.Pid }

// CaptureHere does a worker's job in this process, so that a test can give it its storage.
func (c Client) CaptureHere(ctx context.Context, remote storage.Storage, of Member) (points []volume.Point, _ error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	defer debug.SetGCPercent(100)
	m := &member{Member: of}
	w := &worker{Client: c, ctx: ctx, remote: remote, members: []*member{m}}
	defer func() {
		if m.unlock(); m.scan != nil {
			m.scan.Close()
		}
	}()
	for _, o := range []order{{Verb: begin}, {Verb: pass, Mode: mirror.Idle}, {Verb: commit}, {Verb: prune}} {
		done, err := w.carryOut(ctx, o)
		if points = append(points, done.Points...); err != nil {
			return points, err
		}
	}
	return points, nil
}
