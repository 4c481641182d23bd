package standby

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A permit starts when a ping was sent that the standby has echoed. It also starts before a renewal of this node's
// Lease, if no failover of the volume existed after that. The standby counts from the later end of either, and reads
// the Lease once more when its failover exists. So one of the two always sees the other.

// stillPrimary gives those of the volumes of which no failover has begun.
func (s *Service) stillPrimary(ctx context.Context, ids []volume.ID) (still []volume.ID, _ error) {
	moves, err := s.Store.All(ctx) // first, since a move may be deleted once it has replaced the PV
	if err != nil {
		return nil, err
	}
	for _, id := range ids {
		if slices.ContainsFunc(moves, func(m v1alpha1.VolumeMove) bool { return failsOver(&m, id) }) {
			continue
		}
		s.mu.Lock()
		name, superseded := s.pvOf(id), s.superseded[id]
		s.mu.Unlock()
		pv, err := s.Volumes.Get(ctx, name)
		if kube.IgnoreNotFound(err) != nil {
			return nil, err
		}
		if err == nil && pvinfo.ID(pv) == id ||
			!superseded && (err != nil || !slices.Contains(pvinfo.FailedOverFrom(pv), id)) {
			still = append(still, id)
		}
	}
	return still, nil
}

func failsOver(m *v1alpha1.VolumeMove, id volume.ID) bool {
	return m.Spec.Failover != "" && m.Spec.Plan != nil && m.Status.Phase != v1alpha1.MoveEnded &&
		slices.ContainsFunc(m.Spec.Plan.Volumes, func(v v1alpha1.MoveVolume) bool { return v.Source == id })
}

// pvOf needs s.mu.
func (s *Service) pvOf(id volume.ID) string {
	if s.assigned[id.Key()] == nil {
		for pv, a := range s.assigned {
			if a.Volume == id {
				return pv
			}
		}
	}
	return id.Key()
}

// renewPermits is the part that may wait.
func (s *Service) renewPermits(ctx context.Context) time.Duration {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	s.mu.Lock()
	listed, guards := s.assigned != nil, map[volume.ID]guard{}
	for id, g := range s.guards.byID {
		guards[id] = *g
	}
	s.mu.Unlock()
	if !listed {
		s.findGuarded() // a disk may have come online
	}
	var unheard, unwanted []volume.ID
	for id, g := range guards {
		switch {
		case !g.wanted:
			unwanted = append(unwanted, id)
		case !g.recorded:
			s.record(id)
		}
		if g.recorded && time.Until(g.until) < v1alpha1.PermitLength-2*v1alpha1.PingInterval {
			unheard = append(unheard, id)
		}
		s.tellOfStop(ctx, id, g)
	}
	if err := errors.Join(s.renewByLease(ctx, unheard), s.withdraw(ctx, unwanted)); err != nil {
		klog.V(1).InfoS("Cannot ask the cluster whether this node is still a primary", "err", err)
	}
	return v1alpha1.PingInterval
}

// record begins a guard. Nothing can have failed over on silence before that, so it has a permit. The standby
// may have counted that silence already, so the guard is promised only once this permit is renewed or over.
func (s *Service) record(id volume.ID) {
	now := time.Now()
	v, err := s.Engine.Get(id)
	if err != nil || s.Engine.SetGuarded(id, true) != nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	g := s.guardOf(id)
	if g.recorded = true; !v.Guarded {
		g.granted = now.Add(v1alpha1.PermitLength)
		g.until = latest(g.until, g.granted)
	}
	s.guards.wake.send()
}

func (s *Service) renewByLease(ctx context.Context, ids []volume.ID) error {
	all, now := &s.guards, time.Now()
	if len(ids) == 0 {
		all.heartbeat = ""
		return nil
	}
	heartbeat, err := s.Cluster.Heartbeat(ctx, s.Node)
	if err != nil {
		return err
	}
	if all.heartbeat != "" && heartbeat != "" && heartbeat != all.heartbeat {
		if ids, err = s.stillPrimary(ctx, ids); err != nil {
			return err
		}
		s.permit(ids, all.heartbeatRead)
	}
	all.heartbeat, all.heartbeatRead = heartbeat, now
	return nil
}

// withdraw ends a guard once the cluster no longer counts on it, or once nothing can write.
func (s *Service) withdraw(ctx context.Context, ids []volume.ID) error {
	if len(ids) == 0 {
		return nil
	}
	targets, err := s.Engine.Targets(ids...)
	if err != nil {
		return err
	}
	ids = slices.DeleteFunc(ids, func(id volume.ID) bool {
		_, err := s.Engine.Get(id)
		return errors.Is(err, volume.ErrNotFound) && len(targets[id]) == 0 && s.dropGuard(id)
	})
	if len(ids) == 0 {
		return nil
	}
	status, err := s.Cluster.Status(ctx, s.Node)
	if err != nil {
		return err
	}
	ids = slices.DeleteFunc(ids, func(id volume.ID) bool { return slices.Contains(status.Guarded, id) })
	if ids, err = s.stillPrimary(ctx, ids); err != nil {
		return err
	}
	for _, id := range ids {
		if s.Engine.SetGuarded(id, false) == nil {
			s.dropGuard(id)
		}
	}
	return nil
}

func (s *Service) dropGuard(id volume.ID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if g := s.guards.byID[id]; g != nil {
		g.recorded = false // a mount may be waiting
		delete(s.guards.byID, id)
	}
	s.guards.wake.send()
	s.wakePrimaries.send() // it may be wanted again by now
	return true
}

func (s *Service) tellOfStop(ctx context.Context, id volume.ID, g guard) {
	if g.stoppedAt.IsZero() || time.Now().After(g.until) {
		return
	}
	message := fmt.Sprintf("Node %s reached neither the standby nor the API server, and froze the claim's pods at %s. "+
		"No failover has followed, so they run again", s.Node, g.stoppedAt.UTC().Format(time.RFC3339))
	if g.claim.Name == "" || s.warn(ctx, g.claim, volume.EventWritersStopped, message, g.stoppedAt.Unix()) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if now := s.guards.byID[id]; now != nil {
			now.stoppedAt = time.Time{}
		}
	}
}
