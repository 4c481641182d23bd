package standby

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// waitError is a reason to look again in a moment.
type waitError string

func (w waitError) Error() string { return string(w) }

// errExpected is a wait that is no news.
const errExpected waitError = ""

// Promote makes a standby the Arrived copy of a move, and gives the move's report. Until it can, it tells waiting why
// not, or "". Release follows.
func (s *Service) Promote(
	ctx context.Context, m *v1alpha1.VolumeMove, v v1alpha1.MoveVolume, size int64, waiting func(string),
) (engine.Volume, v1alpha1.StandbyReport, error) {
	for {
		promoted, report, err := s.tryPromote(ctx, m, v, size)
		why, wait := errors.AsType[waitError](err)
		if !wait {
			return promoted, report, err
		}
		delay := handoverPoll
		if waiting(string(why)); m.Spec.Failover != "" {
			delay = time.Second / 4
		}
		if !signal(nil).wait(ctx, delay) {
			return promoted, report, ctx.Err()
		}
	}
}

func (s *Service) tryPromote(
	ctx context.Context, m *v1alpha1.VolumeMove, v v1alpha1.MoveVolume, size int64,
) (promoted engine.Volume, report v1alpha1.StandbyReport, _ error) {
	if m.Spec.Failover != "" { // the loss also counts on this reading
		guarded, err := s.readSigns(ctx, volume.TopologyValue(m.Status.From))
		if err != nil {
			return promoted, report, waitError("it cannot read the Lease of node " + m.Status.From)
		}
		if m.Spec.Failover == v1alpha1.CauseSilent && !slices.Contains(guarded, v.Source) {
			return promoted, report, mayRun(m)
		}
	}
	standbys := s.standbysByKey()
	standby := standbys[v.Source.Key()]
	session, err := s.closeIfReady(m, v, standby, isSettled(standby, standbys))
	if err != nil {
		return promoted, report, err
	}
	session.endAndWait()
	check := func(held volume.Generation) error {
		s.mu.Lock()
		defer s.mu.Unlock()
		if a := s.assigned[v.PV]; a != nil {
			report = s.reportOf(v.PV, a, &held)
		}
		return checkGeneration(m, v, held, report)
	}
	promoted, err = s.Engine.Promote(ctx, engine.Promotion{ID: standby.ID, Move: m.Key(v), Size: size, Check: check})
	return promoted, report, err
}

func mayRun(m *v1alpha1.VolumeMove) error {
	return waitError(fmt.Sprintf("node %s may not have stopped its pods", m.Status.From))
}

// isSettled reports whether no standby of a group is in the middle of a round.
func isSettled(v engine.Volume, byKey map[string]engine.Volume) bool {
	held := generationOf(v)
	return held != nil && !slices.ContainsFunc(held.Group, func(id volume.ID) bool {
		other, found := byKey[id.Key()]
		return found && other.Standby.Next != nil
	})
}

func checkGeneration(
	m *v1alpha1.VolumeMove, v v1alpha1.MoveVolume, held volume.Generation, report v1alpha1.StandbyReport,
) error {
	switch most := m.Spec.MaxLossSeconds; {
	case !report.Whole || held.Source != v.Source || held.Token != v.Token:
		return volume.ErrNotFound.Errorf("its standby has no whole copy of volume %s", v.Source)
	case m.Spec.Failover == "" && held.Final != m.ID():
		return errExpected
	case m.Spec.Failover != "" && most != nil && report.LossSeconds > *most:
		return volume.ErrOutOfRange.Errorf("its standby would lose up to %s, which is more than maxDataLoss",
			time.Duration(report.LossSeconds)*time.Second)
	}
	return nil
}

// closeIfReady has the standby answer no more pings, in the same step in which it finds that it may be promoted.
func (s *Service) closeIfReady(
	m *v1alpha1.VolumeMove, v v1alpha1.MoveVolume, standby engine.Volume, settled bool,
) (*session, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	move, a := s.enterMove(m, v), s.assigned[v.PV]
	switch {
	case s.assigned == nil:
		return nil, errExpected
	case !s.isStandby(a) || a.Volume != v.Source || a.Token != v.Token:
		return nil, volume.ErrNotFound.Errorf("node %s is no longer the standby of volume %s", s.Node, v.Source)
	}
	k, held := s.keptOf(v.PV, a), generationOf(standby)
	report := s.reportOf(v.PV, a, held)
	switch planned := m.Spec.Failover == ""; {
	case planned && held != nil && held.Final == m.ID():
		if !settled && k.session.isOpen() { // its end would leave the others to the next sweep
			return nil, errExpected
		}
	case planned && k.refusal != nil:
		return nil, k.refusal
	case planned && report.Quiet:
		return nil, waitError("its standby does not hear node " + m.Status.From)
	case planned:
		return nil, errExpected
	case standby.Volume == nil:
		return nil, volume.ErrNotFound.Errorf("node %s has no standby of volume %s on a disk that is online",
			s.Node, v.Source)
	case !report.Quiet:
		return nil, waitError(
			fmt.Sprintf("its standby has heard node %s within %s", m.Status.From, v1alpha1.QuietAfter))
	case m.Spec.Failover == v1alpha1.CauseSilent && !report.Expired:
		return nil, mayRun(m)
	}
	if move.closed = true; k.session != nil {
		k.session.end()
	}
	return k.session, nil
}

// Yield ends the rounds of a standby that holds the name which a move's own copy needs. Release follows.
func (s *Service) Yield(m *v1alpha1.VolumeMove, v v1alpha1.MoveVolume) {
	var open *session
	s.mu.Lock()
	s.enterMove(m, v).closed = true
	if k := s.copies[v.PV]; k != nil {
		open = k.session
	}
	s.mu.Unlock()
	open.endAndWait()
}
