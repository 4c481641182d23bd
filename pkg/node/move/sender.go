package move

import (
	"context"
	"errors"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/workers"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// sender is all that fences, unfences or gives up one source, so a late step of one move cannot cross a step of
// the next.
type sender struct {
	*Agent
	id volume.ID

	key   string          // of its report
	done  movestore.Phase // the last whose step it has taken
	tries tries
	stray stray
}

func (a *Agent) hireSender(id volume.ID) func() workers.Worker {
	return func() workers.Worker { return &sender{Agent: a, id: id} }
}

func (s *sender) report(change func(*movestore.Report)) {
	if s.key != "" {
		s.board.edit(s.key, change)
	}
}

func (s *sender) Stop() {
	s.withdraw(s.id)
	s.board.erase(s.key)
	s.key, s.done = "", ""
}

func (s *sender) Step(ctx context.Context) time.Duration {
	j, e, err := s.live(ctx, func(_ *movestore.Journal, e movestore.Entry) bool { return e.Source == s.id })
	switch {
	case err != nil:
		return s.tries.failed(err, string(s.id), func(func(*movestore.Report)) {})
	case j == nil:
		s.Stop()
		return s.stray.settle(ctx, s.Agent, func(v *volume.Volume) bool {
			return v.ID == s.id && v.State == volume.Fenced
		})
	}
	if key := movestore.Key(j.Name, e.PV); key != s.key {
		s.Stop()
		s.key, s.tries, s.stray = key, tries{}, stray{}
	}
	if s.done != j.Phase {
		if err := s.obey(j); err != nil {
			return s.tries.failed(err, s.key, s.report)
		}
		s.done, s.tries = j.Phase, tries{}
	}
	return recheck
}

func (s *sender) obey(j *movestore.Journal) error {
	if j.Phase.Undoable() {
		// An earlier move may have left its fence. No stream may start under that, since it would be taken for the last
		// pass.
		turn, fenced := s.Engine.Unfence, j.Phase != movestore.Copying
		if fenced {
			turn = s.Engine.Fence
		}
		if err := turn(s.id); err != nil {
			return err
		}
		s.report(func(r *movestore.Report) { r.Fenced = fenced; untroubled(r) })
		s.offer(s.id, s.key, j)
		return nil
	}
	s.withdraw(s.id)
	var err error
	done := movestore.Report{Done: j.Phase}
	switch j.Phase {
	case movestore.Committed:
		var v engine.Volume
		if v, err = s.Engine.Describe(engine.Source{ID: s.id}); err == nil {
			done.Kept = copyOf(v)
		}
	case movestore.Cleaning:
		err = s.Engine.Supersede(s.id)
	case movestore.Undoing:
		err = s.Engine.Unfence(s.id)
	default:
	}
	if err != nil && !errors.Is(err, volume.ErrNotFound) { // its claim may have been deleted
		return err
	}
	s.report(func(r *movestore.Report) { *r = done })
	return nil
}
