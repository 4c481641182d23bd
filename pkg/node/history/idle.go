package history

import (
	"context"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/backup"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A run from before a moved volume's earlier snapshots have come would store all its content a second time.
// So a scheduled one waits for them this long.
const earlierWait = 15 * time.Minute

// awaitsEarlier reports whether a move has just brought a volume, and a repository that has only its keys so far.
func (s *Service) awaitsEarlier(id volume.ID) (awaits bool) {
	if v, err := s.Engine.Get(id); err != nil || v.Move == "" || time.Since(v.Since).Abs() > earlierWait {
		return false
	}
	_ = s.Engine.WithHistory(id, func(history *linux.Dir) error { // most have none
		seeded, _ := history.Has(backup.LocalRepository + "/config")
		filled, err := history.Has(backup.LocalRepository + "/snapshots")
		awaits = seeded && !filled
		return err
	})
	return awaits
}

// WhileIdle calls change while no run makes or prunes a volume's scheduled snapshots.
func (s *Service) WhileIdle(ctx context.Context, id volume.ID, change func() error) error {
	r := &run{Service: s, keeping: volume.Snapshots, manual: true}
	ids := []volume.ID{id}
	for !r.takeTracks(ids) {
		if err := r.awaitTracks(ctx, ids); err != nil {
			return err
		}
	}
	defer r.releaseTracks(ids)
	return change()
}
