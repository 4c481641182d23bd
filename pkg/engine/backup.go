package engine

import (
	"context"

	"github.com/localpath-csi/localpath-csi/pkg/engine/space"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A Restorer knows which new claims begin with a backup.
type Restorer interface {
	// Plan gives nil for a claim whose backups need not be looked at, and that at no cost.
	Plan(context.Context, Request) (FindBackup, error)
}

// FindBackup gives nil if the claim is to start as it would without backups. It may take long, and tells progress
// how much the Backup's Write has written.
type FindBackup func(ctx context.Context, progress func(bytes, total int64)) (*Backup, error)

// WriteFunc writes a volume's content: into an empty directory, or into the zeroed file of a raw device.
// It calls reserve before it writes, and need not sync.
type WriteFunc = func(ctx context.Context, to tree.Place, reserve func(bytes int64, shared bool) error) error

// Backup is content for a volume.
type Backup struct {
	Point volume.Point
	Write WriteFunc
	Line  string // as volume.History.Line
	Done  func() // if set, is called once a new volume has the content
}

func fillWith(write WriteFunc) filler {
	return func(ctx context.Context, to tree.Place, g *space.Grant) error { return write(ctx, to, g.Reserve) }
}

// restore makes the plan one of a volume that begins with a backup.
func (p *plan) restore(b *Backup) (filler, error) {
	p.filled, p.contentBytes, p.history.Line = true, b.Point.Bytes, b.Line
	p.history.Restored = volume.Run{Time: b.Point.Time, Group: b.Point.Group}
	return fillWith(b.Write), b.Point.CheckFits(p.Size.Required, p.Class.Hard, p.Class.Block)
}

// FillFromBackup is Fill for a Backup, whose size is checked first.
func (e *Engine) FillFromBackup(ctx context.Context, request Request, b *Backup) (Volume, error) {
	request.findBackup = func(context.Context) (*Backup, error) { return b, nil }
	return e.Fill(ctx, request, b.Write)
}
