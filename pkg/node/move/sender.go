package move

import (
	"context"
	"errors"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// sender is all that fences, unfences or gives up one source, so a late step of one move cannot cross a step of
// the next.
type sender struct {
	*Agent
	id volume.ID

	key      string             // of its report
	done     v1alpha1.MovePhase // the last whose step it has taken
	retries  retries
	leftover leftover

	stopTask func() // nil unless it hands over to a standby, or keeps pods stopped for a failover
}

func (s *sender) report(change func(*v1alpha1.MoveReport)) {
	if s.key != "" {
		s.reports.edit(s.key, change)
	}
}

func (s *sender) Stop() {
	s.stopSending()
	s.reports.remove(s.key)
	s.key, s.done = "", ""
}

func (s *sender) stopSending() {
	if s.withdraw(s.id); s.stopTask != nil {
		s.stopTask()
		s.stopTask = nil
	}
}

func (s *sender) Step(ctx context.Context) time.Duration {
	m, v, err := s.findActive(ctx, func(_ *v1alpha1.VolumeMove, v v1alpha1.MoveVolume) bool { return v.Source == s.id })
	switch {
	case err != nil:
		return s.retries.failed(err, string(s.id), nil)
	case m == nil:
		s.Stop()
		return s.leftover.settle(ctx, s.Agent, func(v *volume.Volume) bool {
			return v.ID == s.id && v.State == volume.Fenced
		})
	}
	if key := m.Key(v); key != s.key {
		s.Stop()
		s.key, s.retries, s.leftover = key, retries{}, leftover{}
	}
	if s.done != m.Status.Phase {
		if err := s.takePhase(ctx, m, v); err != nil {
			return s.retries.failed(err, s.key, s.report)
		}
		s.done, s.retries = m.Status.Phase, retries{}
	}
	return resyncInterval
}

func (s *sender) takePhase(ctx context.Context, m *v1alpha1.VolumeMove, moved v1alpha1.MoveVolume) error {
	if m.Spec.Failover != "" {
		return s.takeFailoverPhase(ctx, m)
	}
	if m.Status.Phase.Undoable() {
		// An earlier move may have left its fence. No stream may start under that, since it would be taken for the last
		// pass.
		setFence, fenced := s.Engine.Unfence, m.Status.Phase != v1alpha1.MoveCopying
		if fenced {
			setFence = s.Engine.Fence
		}
		if err := setFence(s.id); err != nil {
			return err
		}
		s.report(func(r *v1alpha1.MoveReport) { r.Fenced = fenced; clearError(r) })
		if moved.Content == v1alpha1.ContentStandby {
			s.handOver(ctx, m, moved)
		} else {
			s.offer(s.id, s.key, m)
		}
		return nil
	}
	s.stopSending()
	var err error
	done := v1alpha1.MoveReport{Done: m.Status.Phase}
	switch m.Status.Phase {
	case v1alpha1.MoveCommitted:
		var v engine.Volume
		if v, err = s.Engine.Describe(engine.Source{ID: s.id}); err == nil {
			done.Kept = locationOf(v)
		}
	case v1alpha1.MoveCleaning:
		err = s.Engine.TrashAsSpare(s.id)
	case v1alpha1.MoveUndoing:
		err = s.Engine.Unfence(s.id)
	default:
	}
	if err != nil && !errors.Is(err, volume.ErrNotFound) { // its claim may have been deleted
		return err
	}
	s.report(func(r *v1alpha1.MoveReport) { *r = done })
	return nil
}
