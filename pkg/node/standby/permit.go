package standby

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A mount waits for a permit for as long as a kubelet takes to renew its Lease twice.
const admitTimeout = 25 * time.Second

// guards are the volumes whose pods need a permit. All but applying is under Service.mu.
type guards struct {
	applying sync.Mutex
	wake     signal
	byID     map[volume.ID]*guard
	// The last driver's permits hold until this one sets its own, so it waits with that until it has some.
	started   time.Time
	applied   bool
	leaving   bool
	published []volume.ID
	problem   error

	heartbeat     string
	heartbeatRead time.Time
}

type guard struct {
	until    time.Time
	granted  time.Time // the end of its first permit, of which the standby knows nothing
	wanted   bool      // else it is being withdrawn
	recorded bool      // volume.Volume.Guarded is set
	mounting []string
	claim    corev1.ObjectReference
	// stoppedAt is when the permit ran out with pods running. It stays until that has had its event.
	stoppedAt time.Time
}

// findGuarded goes by the disks, for as long as the PVs are not known.
func (s *Service) findGuarded() {
	volumes := s.Engine.List()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, v := range volumes {
		if v.Guarded {
			s.guardOf(v.ID).recorded = true
		}
	}
}

// guardOf needs s.mu, as does wantGuards.
func (s *Service) guardOf(id volume.ID) *guard {
	if s.guards.byID[id] == nil {
		s.guards.byID[id] = &guard{wanted: true}
		s.guards.wake.send()
	}
	return s.guards.byID[id]
}

func (s *Service) wantGuards() {
	if s.assigned == nil {
		return
	}
	for _, g := range s.guards.byID {
		g.wanted = false
	}
	for _, a := range s.assigned {
		if s.isPrimary(a) && a.Auto && a.Node != "" {
			g := s.guardOf(a.Volume)
			g.wanted, g.claim = true, a.claim
		}
	}
}

// permit takes proof that this node was still the primary at a time.
func (s *Service) permit(ids []volume.ID, at time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, id := range ids {
		if g, until := s.guards.byID[id], at.Add(v1alpha1.PermitLength); g != nil && until.After(g.until) {
			if time.Now().After(g.until) || g.until.Equal(g.granted) {
				s.guards.wake.send()
			}
			g.until = until
		}
	}
}

// enforcePermits never waits for the API server or a volume's disk.
func (s *Service) enforcePermits(context.Context) time.Duration {
	if s.apply() == 0 {
		return sweepEvery
	}
	return v1alpha1.PingInterval
}

// apply hands the permits to the engine, and then promises them to the cluster. It counts the guarded volumes.
func (s *Service) apply() int {
	all := &s.guards
	all.applying.Lock()
	defer all.applying.Unlock()
	s.mu.Lock()
	ids, permits := slices.Sorted(maps.Keys(all.byID)), map[string]engine.Permit{}
	var promised, awaited []volume.ID
	starting := !all.applied && time.Since(all.started) < v1alpha1.PermitLength
	for _, id := range ids {
		g := all.byID[id]
		if !g.recorded {
			continue
		}
		permits[string(id)] = engine.Permit{MountPoints: slices.Clone(g.mounting), Until: g.until}
		if starting && g.until.IsZero() && !s.superseded[id] {
			awaited = append(awaited, id)
		}
		if g.wanted && latest(g.until, time.Now()).After(g.granted) {
			promised = append(promised, id)
		}
	}
	// The last driver may have guarded a volume whose disk is offline now, of which only its PV tells.
	skip := all.leaving || all.started.IsZero() || !all.applied && s.assigned == nil && len(permits) == 0
	s.mu.Unlock()
	if skip {
		return len(ids)
	}
	err := s.addMounts(ids, permits)
	if slices.ContainsFunc(awaited, func(id volume.ID) bool {
		return err != nil || permits[string(id)].MountPoints != nil
	}) {
		return len(ids)
	}
	err = errors.Join(err, s.Engine.Guard(permits))
	if err != nil {
		promised = nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.noteStopped(permits)
	if err != nil && all.problem == nil {
		klog.ErrorS(err, "This node cannot promise to stop its pods, so nothing fails over on its silence")
	}
	if all.applied, all.problem = true, err; !slices.Equal(promised, all.published) {
		all.published = promised
		s.Publish(func(status *v1alpha1.LocalPathNodeStatus) { status.Guarded = promised })
	}
	return len(ids)
}

// addMounts drops the permits of volumes that have none.
func (s *Service) addMounts(ids []volume.ID, permits map[string]engine.Permit) (err error) {
	var targets map[volume.ID][]string
	if len(permits) > 0 {
		targets, err = s.Engine.Targets(ids...)
	}
	for id, permit := range permits {
		if permit.MountPoints = append(permit.MountPoints, targets[volume.ID(id)]...); permit.MountPoints == nil {
			delete(permits, id)
		} else {
			permits[id] = permit
		}
	}
	return err
}

func (s *Service) noteStopped(permits map[string]engine.Permit) {
	for id, permit := range permits {
		if g := s.guards.byID[volume.ID(id)]; g != nil && g.stoppedAt.IsZero() && time.Now().After(permit.Until) {
			g.stoppedAt = time.Now()
			klog.InfoS("Freezing the pods of a volume, since this node reaches neither its standby nor the API server",
				"volume", id)
		}
	}
}

// Admit comes before a mount, and done after it.
func (s *Service) Admit(ctx context.Context, id volume.ID, target string) (done func(), _ error) {
	v, err := s.Engine.Get(id)
	if err != nil || v.State != volume.Ready {
		return func() {}, nil // the mount says what is wrong
	}
	s.mu.Lock()
	g := s.guards.byID[id]
	if v.Guarded {
		g = s.guardOf(id)
		g.recorded = true
	}
	s.mu.Unlock()
	if err := s.checkNotFailingOver(ctx, id); err != nil || g == nil {
		return func() {}, err
	}
	ctx, cancel := context.WithTimeout(ctx, admitTimeout)
	defer cancel()
	for !s.tryAdmit(g, target) {
		if !signal(nil).wait(ctx, handoverPoll) {
			return nil, volume.ErrOffline.Errorf("node %s has no proof that volume %s has not failed over: it reaches "+
				"neither the standby nor the API server, or a failover is under way", s.Node, id)
		}
	}
	s.apply()
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		g.mounting = slices.DeleteFunc(g.mounting, func(t string) bool { return t == target })
	}, nil
}

// checkNotFailingOver keeps a node that has just come back from mounting what is about to be replaced. No
// failover counts on that, so an API server that is away stops no mount.
func (s *Service) checkNotFailingOver(ctx context.Context, id volume.ID) error {
	s.mu.Lock()
	a := s.assigned[s.pvOf(id)]
	ask := a != nil && a.Node != "" ||
		s.assigned == nil && (s.guards.started.IsZero() || time.Since(s.guards.started) < sweepEvery)
	s.mu.Unlock()
	if !ask {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	if still, err := s.stillPrimary(ctx, []volume.ID{id}); err == nil && len(still) == 0 {
		return volume.ErrOffline.Errorf("volume %s is failing over from node %s: see `kubectl get volumemoves`",
			id, s.Node)
	}
	return nil
}

func (s *Service) tryAdmit(g *guard, target string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if g.recorded && (!s.guards.applied || time.Now().After(g.until)) {
		return false
	}
	g.mounting = append(g.mounting, target)
	return true
}

// Leave lets the pods run without a permit, for a driver that is being replaced. flush writes the node's status.
func (s *Service) Leave(ctx context.Context, flush func(context.Context) error) error {
	s.guards.applying.Lock()
	defer s.guards.applying.Unlock()
	s.mu.Lock()
	s.guards.leaving = true
	ids := slices.Collect(maps.Keys(s.guards.byID))
	s.mu.Unlock()
	s.Publish(func(status *v1alpha1.LocalPathNodeStatus) { status.Guarded = nil })
	if err := flush(ctx); err != nil {
		return err
	}
	if still, err := s.stillPrimary(ctx, ids); err != nil || len(still) < len(ids) {
		return errors.Join(errors.New("a failover may be under way"), err)
	}
	return s.Engine.Guard(nil)
}

// Guards reports whether any volume needs a permit.
func (s *Service) Guards() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.guards.byID) > 0
}
