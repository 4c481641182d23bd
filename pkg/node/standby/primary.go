package standby

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	firstRedial, lastRedial = 250 * time.Millisecond, 5 * time.Second
	pingTimeout             = 20 * time.Second
)

// primary sends one group to its standby.
type primary struct {
	*Service
	node, token string
	pvs         []string
	ids         []volume.ID
	began       time.Time
	stop        context.CancelFunc
	wake        signal

	// These are under Service.mu.
	group   []*assigned
	instant time.Time // that the standby holds
	last    engine.Round
	took    time.Duration
	problem error
	warned  time.Time

	pace pace
}

// startPrimaries has one primary run for each group.
func (s *Service) startPrimaries(ctx context.Context, running *sync.WaitGroup) time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.forgetGone()
	wanted := s.wantedGroups()
	busy := map[volume.ID]bool{}
	for key, p := range s.primaries {
		if group := wanted[key]; group != nil {
			p.group = group
			p.wake.send()
		} else {
			p.stop()
		}
		for _, id := range p.ids {
			busy[id] = true
		}
		running.Go(p.warnIfLate(ctx))
	}
	for key, group := range wanted {
		if !slices.ContainsFunc(group, func(a *assigned) bool { return busy[a.Volume] }) {
			s.startPrimary(ctx, key, group, running)
		}
	}
	s.wantGuards()
	return sweepEvery
}

func (s *Service) wantedGroups() map[string][]*assigned {
	wanted := map[string][]*assigned{}
	for pv, a := range s.assigned {
		if !s.isPrimary(a) || a.Node == "" || a.Node == s.Node || len(a.Group) == 0 || a.Group[0] != pv {
			continue
		}
		if group := s.groupOf(a); group != nil {
			key := []string{a.Node, a.Token}
			for _, member := range group {
				key = append(key, string(member.Volume))
			}
			wanted[strings.Join(key, " ")] = group
		}
	}
	return wanted
}

func (s *Service) startPrimary(ctx context.Context, key string, group []*assigned, running *sync.WaitGroup) {
	first := group[0]
	p := &primary{
		Service: s, node: first.Node, token: first.Token, pvs: first.Group, group: group,
		began: time.Now(), wake: newSignal(),
	}
	for _, a := range group {
		p.ids = append(p.ids, a.Volume)
	}
	own, stop := context.WithCancel(ctx)
	s.primaries[key], p.stop = p, stop
	running.Go(func() {
		defer s.wakePrimaries.send()
		p.run(own)
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.primaries, key)
		for i, id := range p.ids {
			if a := s.assigned[p.pvs[i]]; ctx.Err() == nil && (a == nil || a.Volume != id || a.Node != p.node) {
				s.Engine.ForgetRounds(id)
			}
		}
	})
}

func (p *primary) run(ctx context.Context) {
	for delay := firstRedial; ; delay = min(2*delay, lastRedial) {
		start := time.Now()
		err := p.session(ctx)
		if ctx.Err() != nil {
			return
		}
		p.noteProblem(err)
		p.tellHandovers("")
		if time.Since(start) > lastRedial {
			delay = firstRedial
		}
		if !signal(nil).wait(ctx, delay) {
			return
		}
	}
}

func (p *primary) noteProblem(err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil && (p.problem == nil || p.problem.Error() != err.Error()) {
		klog.InfoS("A standby is not kept up to date", "volumes", p.ids, "node", p.node, "err", err)
	}
	p.problem = err
}

func (p *primary) describe() (r nodeapi.StandbyRequest, records []*volume.Volume, _ error) {
	r.Token = p.token
	for _, id := range p.ids {
		v, err := p.Engine.Get(id)
		if err != nil {
			return r, nil, err
		}
		if v.Diverged {
			return r, nil, volume.ErrRefused.Errorf("a failover has taken the place of volume %s", id)
		}
		told := *v.Volume
		told.Binding = nil // a tenant's annotations could make the request too large
		r.Volumes = append(r.Volumes, nodeapi.MoveSource{Volume: &told, UsedBytes: v.UsedBytes})
		records = append(records, &told)
	}
	return r, records, nil
}

// session ends with an error.
func (p *primary) session(ctx context.Context) error {
	request, records, err := p.describe()
	if err != nil {
		return err
	}
	var pinging sync.WaitGroup
	defer pinging.Wait()
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	dialled := time.Now()
	conn, err := p.Peers.ReceiveRounds(ctx, p.node, request)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	pings, err := p.Peers.EchoPings(ctx, p.node, request)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { _ = pings.Close() })
	pinging.Go(func() { end(p.ping(ctx, pings)) })
	p.noteProblem(nil)
	p.tellHandovers(engine.MoveCopying)
	sender, err := p.Engine.SendRounds(records, conn)
	if err == nil {
		p.pace.connected(sender.Found(), time.Since(dialled))
		err = p.sendRounds(ctx, sender)
	}
	if cause := context.Cause(ctx); cause != nil && errors.Is(err, context.Canceled) {
		return cause
	}
	return err
}

func (p *primary) ping(ctx context.Context, conn io.ReadWriteCloser) error {
	for buffer := []byte{0}; ; {
		if _, _, err := p.describe(); err != nil { // a primary without its disk must not be heard
			return err
		}
		sent, timeout := time.Now(), time.AfterFunc(pingTimeout, func() { _ = conn.Close() })
		_, err := conn.Write(buffer)
		if err == nil {
			_, err = io.ReadFull(conn, buffer)
		}
		if timeout.Stop(); err != nil {
			return fmt.Errorf("node %s does not answer", p.node)
		}
		p.permit(p.ids, sent)
		if !signal(nil).wait(ctx, time.Until(sent.Add(v1alpha1.PingInterval))) {
			return ctx.Err()
		}
	}
}

func (p *primary) sendRounds(ctx context.Context, sender engine.RoundSender) error {
	p.mu.Lock()
	p.instant = p.pace.instant
	p.mu.Unlock()
	for tried := !sender.Found().IsZero(); sender.Broken() == nil; {
		wait := time.Until(p.pace.due(p.age()))
		if tried {
			fenced, handing, err := p.handOver(ctx, sender)
			if err != nil {
				return err
			}
			if fenced || handing && wait > handoverPoll {
				wait = handoverPoll
			}
		}
		if wait <= 0 {
			tried = !errors.Is(p.round(ctx, sender), volume.ErrBusy) || p.isFenced()
		} else if !p.wake.wait(ctx, wait) {
			break
		}
	}
	return cmp.Or(ctx.Err(), sender.Broken())
}

func (p *primary) age() time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	return max(p.group[0].Age(), volume.MinStandby)
}

func (p *primary) round(ctx context.Context, sender engine.RoundSender) error {
	start := time.Now()
	defer p.takeSlot(ctx, p.node, p.age()/4)()
	round, err := sender.Round(ctx)
	p.pace.ended(start, round, err)
	if err == nil {
		klog.V(1).InfoS("Sent a round", "volumes", p.ids, "node", p.node, "took", time.Since(start),
			"paused", round.Paused, "bytes", round.SentBytes)
	}
	if ctx.Err() == nil {
		p.noteProblem(err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.last, p.took = round, time.Since(start); err == nil {
		p.instant = round.Instant
	}
	return err
}
