package standby

import (
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const slowestSweep = 5 * time.Minute

// sweeper settles standbys whose session has ended, and gives up those that are no longer wanted.
type sweeper struct {
	*Service
	unwanted map[volume.ID]*unwanted
	settled  map[volume.ID]*session // the last one after which each was
}

type unwanted struct{ since, next time.Time }

func (s *sweeper) sweep(ctx context.Context) time.Duration {
	s.mu.Lock()
	wanted, sessions, listed := map[string]bool{}, map[string]*session{}, s.assigned != nil
	for pv, a := range s.assigned {
		if a.Node == s.Node && a.Volume.Valid() {
			wanted[a.Volume.Key()] = a.gone.IsZero() || s.moving[pv] != nil
			if k := s.copies[pv]; k != nil {
				sessions[a.Volume.Key()] = k.session
			}
		}
	}
	s.mu.Unlock()
	left, settled := map[volume.ID]*unwanted{}, map[volume.ID]*session{}
	for _, v := range s.Engine.Standbys() {
		if v.State != volume.Standby {
			continue
		}
		last, known := s.settled[v.ID]
		if now := sessions[v.ID.Key()]; !now.isOpen() && (known && last == now || s.settle(ctx, v.ID)) {
			settled[v.ID] = now
		}
		if listed && !wanted[v.ID.Key()] {
			left[v.ID] = s.giveUpLater(ctx, v)
		}
	}
	if s.unwanted, s.settled = left, settled; len(wanted)+len(left) == 0 && listed {
		return sweepEvery
	}
	return sweepEvery / 5
}

func (s *sweeper) settle(ctx context.Context, id volume.ID) bool {
	err := s.Engine.SettleStandby(ctx, id)
	if err != nil && !errors.Is(err, volume.ErrBusy) {
		klog.V(1).InfoS("Cannot settle a standby yet", "volume", id, "err", err)
	}
	s.wakeCopies.send()
	return err == nil
}

func (s *sweeper) giveUpLater(ctx context.Context, v engine.Volume) *unwanted {
	u, now := s.unwanted[v.ID], time.Now()
	if u == nil {
		u = &unwanted{since: now}
	}
	if now.Before(u.next) {
		return u
	}
	u.next = now.Add(min(now.Sub(u.since)/2, slowestSweep))
	ctx, cancel := context.WithTimeout(ctx, 2*apiTimeout)
	defer cancel()
	remedy, err := s.remedy(ctx, v)
	if remedy != nil {
		err = remedy(v.ID)
	}
	if err != nil {
		klog.V(1).InfoS("Cannot give up a standby yet", "volume", v.ID, "err", err)
	}
	return u
}

// remedy gives nil for a standby that may be wanted, or may be all that is left.
func (s *sweeper) remedy(ctx context.Context, v engine.Volume) (func(volume.ID) error, error) {
	if err := s.Store.CheckIdle(ctx, v.ID); err != nil {
		return nil, err
	}
	pv, err := s.Volumes.Get(ctx, v.ID.Key())
	if err != nil && kube.IgnoreNotFound(err) == nil {
		pv, err = pvinfo.Find(ctx, s.Volumes, v.Source)
	}
	if err != nil {
		return nil, err
	}
	erase := s.Engine.DeleteStandby
	if v.KeepSeconds != 0 {
		erase = s.Engine.TrashStandby
	}
	if pv == nil {
		return s.remedyWithoutPV(ctx, v, erase)
	}
	if pv.Status.Phase == corev1.VolumeReleased && pvinfo.ID(pv) == v.Source &&
		pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete {
		return erase, nil
	}
	node, err := s.Peers.NodeName(ctx, pvinfo.PinnedTo(pv))
	if a, _ := pvinfo.Assignment(pv); err != nil || a.Node == s.Node {
		return nil, err
	}
	if fate, err := s.fateOn(ctx, node, pvinfo.ID(pv)); fate != nodeapi.FateServed {
		return nil, err
	}
	if s.isPassedOver(v) {
		return func(volume.ID) error { return s.TrashPassedOver(ctx, v) }, nil
	}
	return s.Engine.TrashStandby, nil
}

// isPassedOver reports whether a standby is of a volume that has failed over to something else.
func (s *Service) isPassedOver(v engine.Volume) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	held := generationOf(v)
	return held != nil && v.State == volume.Standby && s.superseded[held.Source]
}

// Unclaimed lists the whole standbys that no PV has named since this driver started, as after the loss of a cluster.
func (s *Service) Unclaimed() []engine.Volume {
	standbys := s.Engine.Standbys()
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.DeleteFunc(standbys, func(v engine.Volume) bool {
		return generationOf(v) == nil || v.State != volume.Standby || s.everHere[v.ID.Key()]
	})
}

// remedyWithoutPV asks the primary, since a PV that is missing may have been lost.
func (s *sweeper) remedyWithoutPV(
	ctx context.Context, v engine.Volume, erase func(volume.ID) error,
) (func(volume.ID) error, error) {
	if generationOf(v) == nil {
		return s.Engine.DeleteStandby, nil
	}
	node, err := s.Cluster.NodeOf(ctx, v.Source.Disk())
	if err != nil || node == "" {
		return nil, err
	}
	if fate, err := s.fateOn(ctx, node, v.Source); fate != nodeapi.FateDeleted {
		return nil, err
	}
	return erase, nil
}

func (s *Service) fateOn(ctx context.Context, node string, id volume.ID) (nodeapi.Fate, error) {
	if node == s.Node {
		return s.Fate(id), nil
	}
	return s.Peers.Fate(ctx, node, id)
}
