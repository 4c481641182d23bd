package history

import (
	"context"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Latest gives the last backup of a claim that has lost its volume, and that its whole group has.
func (s *Service) Latest(ctx context.Context, name volume.Claim) (*engine.Backup, error) {
	claim, err := s.client.Claims(name.Namespace).Get(ctx, name.Name)
	if err != nil {
		return nil, volume.ErrOffline.Errorf("cannot read claim %s: %w", name, err)
	}
	from, err := s.sourceOf(ctx, nodeapi.PointsQuery{Keeping: volume.Backups, Claim: name})
	if err != nil {
		return nil, err
	}
	points, err := from.allPoints(ctx)
	if err != nil {
		return nil, err
	}
	if len(points) == 0 {
		return nil, volume.ErrNotFound.Errorf("claim %s has no backup", name)
	}
	point, err := from.choose(ctx, claim, points)
	if err != nil {
		return nil, err
	}
	return from.content(point, points, ignoreProgress), nil
}
