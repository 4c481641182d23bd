package standby

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const handoverPoll = 50 * time.Millisecond

// Handover is the source's part in a move to the standby. Rounds go on until the last, so the standby stays whole.
type Handover struct {
	engine.MoveWatcher
	stage engine.MoveStage
	done  bool
}

// HandOver has a last round follow once the volume's group is fenced and has no writer. It returns when ctx ends.
func (s *Service) HandOver(ctx context.Context, m *v1alpha1.VolumeMove, v v1alpha1.MoveVolume, w engine.MoveWatcher) {
	defer s.Release(m.ID(), v.PV)
	for h := (&Handover{MoveWatcher: w}); ; {
		s.mu.Lock()
		s.enterMove(m, v).handover = h
		listed := s.assigned != nil
		s.mu.Unlock()
		s.wakePrimaries.send()
		if listed {
			<-ctx.Done()
		}
		if !signal(nil).wait(ctx, handoverPoll) {
			return
		}
	}
}

// handovers gives none unless one move has the whole group.
func (p *primary) handovers() (move string, all []*Handover) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, pv := range p.pvs {
		m := p.moving[pv]
		if m == nil || m.handover == nil || move != "" && m.id != move {
			return "", nil
		}
		move, all = m.id, append(all, m.handover)
	}
	return move, all
}

func (p *primary) tellHandovers(stage engine.MoveStage) {
	_, all := p.handovers()
	for _, h := range all {
		if !h.done && h.stage != stage {
			h.stage = stage
			h.Stage(stage)
		}
	}
}

func (p *primary) isFenced() bool {
	return slices.ContainsFunc(p.ids, func(id volume.ID) bool {
		v, err := p.Engine.Get(id)
		return err == nil && v.State == volume.Fenced
	})
}

// handOver sends the last round if its time has come. fenced says that there can be no other.
func (p *primary) handOver(ctx context.Context, sender engine.RoundSender) (fenced, handing bool, _ error) {
	move, all := p.handovers()
	if all == nil {
		return false, false, nil
	}
	p.tellHandovers(engine.MoveCaughtUp)
	if fenced = p.isFenced(); !fenced || all[0].done {
		return fenced, true, nil
	}
	for i, id := range p.ids {
		// A pod from before an adoption gets past the fence.
		if v, err := p.Engine.Get(id); err != nil || v.Adopted && !all[i].PodsStopped() {
			return true, true, err
		}
	}
	free := 0
	err := sender.LastRound(ctx, move, func(holder string) {
		all[free].Holder(holder)
		if holder == "" {
			free++
		}
		if free == len(all) {
			p.tellHandovers(engine.MoveLastPass)
		}
	})
	if errors.Is(err, volume.ErrBusy) {
		return true, true, nil
	}
	for _, h := range all {
		h.done = err == nil
	}
	return true, true, err
}
