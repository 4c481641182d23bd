package history

import (
	"context"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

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
