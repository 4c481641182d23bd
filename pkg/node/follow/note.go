package follow

import (
	"cmp"
	"context"
	"encoding/json"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/backup"
	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	maxNoteBytes = 4 << 10
	// A snapshot that has had no content for this long is an orphan, and stays.
	bindingTime = time.Minute
)

// note is the JSON of a disk.LeavingFile. It is a stored format.
type note struct {
	PV string `json:"pv"`
}

type follower struct{ nodeapi.Follower }

func (f follower) name() string {
	if f.Snapshot == nil {
		return ""
	}
	return string(f.Snapshot.ID)
}

func (f follower) isUnbound() bool { return f.Snapshot != nil && f.Snapshot.SnapshotBinding == nil }

// look gives the volume's note, or nil, and what this node has of its followers.
func (w *sender) look(ctx context.Context) (n *note, followers []follower, _ error) {
	err := w.Engine.InHistory(ctx, w.source, false, func(ctx context.Context, history *linux.Dir) error {
		text, err := history.ReadFile(disk.LeavingFile, maxNoteBytes)
		if err == nil {
			n = &note{PV: w.source.Key()}
			_ = json.Unmarshal(text, n) // a PV is nearly always named for its volume
		} else if linux.IgnoreMissing(err) != nil {
			return err
		}
		repository, err := readRepository(history)
		if err != nil || repository == nil {
			return err
		}
		size, err := tree.Measure(history, backup.LocalRepository, func(int) error { return ctx.Err() })
		followers = []follower{{nodeapi.Follower{Source: w.source, Repository: repository, Bytes: size.Bytes}}}
		return err
	})
	if w.Sidecar == "" {
		return n, followers, err
	}
	for _, v := range w.Engine.Snapshots() {
		b := v.SnapshotBinding
		if isOf(v.Volume, w.source) && (b != nil && !b.Released || b == nil && time.Since(v.Since) < bindingTime) {
			record := *v.Volume
			if b != nil { // the new node reads the rest from the cluster
				record.SnapshotBinding = &volume.SnapshotBinding{Name: b.Name, Content: b.Content}
			}
			followers = append(followers,
				follower{nodeapi.Follower{Source: w.source, Snapshot: &record, Bytes: v.Used}})
		}
	}
	return n, followers, err
}

func (w *sender) writeNote(ctx context.Context, m *v1alpha1.VolumeMove) (*note, error) {
	n := &note{}
	for _, v := range m.Status.Volumes {
		if v.Source == w.source {
			n.PV = v.PV
		}
	}
	text, _ := json.Marshal(n) // its fields all have a form
	return n, w.Engine.InHistory(ctx, w.source, true, func(_ context.Context, history *linux.Dir) error {
		return history.ReplaceFile(disk.LeavingFile, text)
	})
}

// removeNote lets the history folder go with its volume, which may be gone already.
func (w *sender) removeNote(ctx context.Context, n *note) error {
	if n == nil {
		return nil
	}
	if err := w.Engine.InHistory(ctx, w.source, false, func(_ context.Context, history *linux.Dir) error {
		return cmp.Or(linux.IgnoreMissing(history.Unlink(disk.LeavingFile)), history.Sync())
	}); err != nil {
		return err
	}
	_ = w.Engine.EraseLeftHistory(w.source) // as the next start does
	return nil
}
