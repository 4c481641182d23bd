package move

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
)

// plan is the first step of a move, which settles its source and its volumes.
func (s *step) plan(ctx context.Context) error {
	spec := s.move.Spec
	plan := spec.Plan.DeepCopy()
	// A request that was copied with the manifest is not about this move.
	s.status.RevertDeclined = spec.RevertRequested
	if plan == nil && cancelled(s.move) {
		return s.end(ctx, movestore.Cancelled)
	}
	if plan == nil && s.failover() {
		return s.end(ctx, "a failover needs a plan: use `kubectl localpath failover`")
	}
	if plan == nil {
		s.planning.Lock()
		defer s.planning.Unlock()
		objects, err := s.Objects(ctx)
		if err != nil {
			return err
		}
		if plan, err = planClaims(ctx, objects, spec); err != nil {
			return s.end(ctx, err.Error())
		}
	}
	s.status.From = plan.From
	if plan.From == spec.To && len(plan.Volumes) == 0 {
		return s.end(ctx, "")
	}
	for _, v := range plan.Volumes {
		if !v.Source.Valid() || plan.From == spec.To {
			return s.end(ctx, "its plan does not describe a move: give spec.claims instead")
		}
		if v.Source.Shared() {
			s.status.Volumes = nil
			return s.end(ctx, placement.SharedError("PV "+v.PV).Error())
		}
		if err := movestore.CheckContent(v, spec.Failover); err != nil {
			s.status.Volumes = nil
			return s.end(ctx, err.Error())
		}
		v.Copy, v.Origin = v1alpha1.Location{}, v1alpha1.Location{}
		s.status.Volumes = append(s.status.Volumes, v)
	}
	s.status.Enter(v1alpha1.MoveStarting)
	return nil
}

// planClaims makes the checks that the plugin would, but for room: the destination says later if it has none.
// Claims that are there already give a plan with no volumes.
func planClaims(
	ctx context.Context, objects placement.Objects, spec v1alpha1.VolumeMoveSpec,
) (*v1alpha1.MovePlan, error) {
	plan, err := placement.Make(ctx, objects,
		nil, placement.Request{Claims: spec.Claims, To: spec.To, Force: spec.Force})
	if err != nil {
		return nil, err
	}
	move := movestore.Spec{From: spec.To, To: spec.To}
	for _, step := range plan.Steps {
		switch {
		case step.State == placement.Refused:
			return nil, errors.New(strings.Join(step.Reasons, "; "))
		case step.State == placement.Moving:
			return nil, fmt.Errorf("%s is in %s: let that end, or cancel it", step.Volumes[0], step.Move)
		case step.State != placement.Planned:
		case move.Volumes != nil && move.From != step.From:
			return nil, fmt.Errorf("its claims are on both %s and %s: make a move for each, "+
				"or use `kubectl localpath move`", move.From, step.From)
		default:
			move.From, move.Volumes = step.From, append(move.Volumes, step.Spec(0).Volumes...)
		}
	}
	if move.Volumes == nil {
		return &v1alpha1.MovePlan{From: spec.To}, nil
	}
	return move.Plan()
}
