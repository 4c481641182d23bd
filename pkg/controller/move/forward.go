package move

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// start locks the PVs.
func (s *step) start(ctx context.Context) error {
	for _, v := range s.status.Volumes {
		if err := s.lock(ctx, v); err != nil {
			return err
		}
	}
	locks, err := s.check(ctx)
	if err != nil {
		return err
	}
	// An earlier move lets go of its locks before its nodes are done.
	others, err := s.Store.All(ctx)
	if err != nil {
		return err
	}
	for _, other := range others {
		if other.Status.Active() && slices.ContainsFunc(other.Status.Volumes, func(theirs v1alpha1.MoveVolume) bool {
			return !s.every(func(v v1alpha1.MoveVolume) bool { return v.PV != theirs.PV })
		}) {
			s.await(fmt.Sprintf("for %s to end", other.Name))
			s.hurry()
			return nil
		}
	}
	if s.failover() {
		s.raiseEach(ctx, corev1.EventTypeWarning, volume.EventFailingOver, s.failingOver)
		s.status.Enter(v1alpha1.MovePromoting)
		return nil
	}
	s.findStandbys(locks)
	s.raiseEvent(ctx, corev1.EventTypeNormal, "MoveStarted",
		fmt.Sprintf("Moving the volume from node %s to node %s (%s)", s.status.From, s.move.Spec.To, s.name))
	s.status.Enter(v1alpha1.MoveCopying)
	return nil
}

// findStandbys makes a switch-over of the volumes whose standby is on the destination. A round takes a whole group.
func (s *step) findStandbys(locks []*pvswap.Replacement) {
	tokens := map[string]string{}
	for _, lock := range locks {
		if a, current := pvinfo.Assignment(lock.Spec.Old); current && a.Node == s.move.Spec.To {
			tokens[lock.Name] = a.Token
		}
	}
	for i, lock := range locks {
		a, _ := pvinfo.Assignment(lock.Spec.Old)
		if token := tokens[lock.Name]; token != "" &&
			!slices.ContainsFunc(a.Group, func(pv string) bool { return tokens[pv] != token }) {
			s.status.Volumes[i].Content, s.status.Volumes[i].Token = v1alpha1.ContentStandby, token
		}
	}
}

func (s *step) lock(ctx context.Context, v v1alpha1.MoveVolume) error {
	if lock, err := s.Swaps.Locked(ctx, s.move.ID(), v.PV); err != nil || lock != nil {
		return err
	}
	pv, err := s.Swaps.Volumes.Get(ctx, v.PV)
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	if err != nil || pv.UID != v.UID || pvinfo.ID(pv) != v.Source || pvinfo.Claim(pv) != v.Claim {
		return undof("PV %s changed meanwhile: try again", v.PV)
	}
	err = s.Swaps.Lock(ctx, s.move.ID(), pv, s.failover())
	if errors.As(err, new(pvswap.LockedError)) || errors.Is(err, pvswap.ErrUnreadable) {
		return undoError(err.Error())
	}
	return err
}

// copy touches nothing until every copy has caught up and every pod may be evicted.
func (s *step) copy(ctx context.Context) error {
	if time.Since(s.checked) > checkInterval {
		if _, err := s.check(ctx); err != nil {
			return err
		}
		s.checked = time.Now()
	}
	if err := s.readReports(); err != nil || s.stalled {
		return err
	}
	if !s.every(func(v v1alpha1.MoveVolume) bool { return s.source(v).Stage == v1alpha1.StageCaughtUp }) {
		if s.every(func(v v1alpha1.MoveVolume) bool {
			return s.source(v).Stage != "" && s.source(v).Stage != v1alpha1.StageCopying
		}) {
			s.await("for the copy to be checked by content")
		}
		return nil
	}
	pods, err := s.podsToStop(ctx)
	if err != nil {
		return err
	}
	for _, pod := range pods {
		if pod.DeletionTimestamp == nil {
			s.evict(ctx, pod, true)
		}
	}
	if s.stalled {
		return nil
	}
	if err := s.checkShares(ctx); err != nil {
		return err
	}
	if _, err = s.check(ctx); err == nil {
		s.status.Enter(v1alpha1.MoveFencing)
	}
	return err
}

// fence waits until no pod can begin to use the source, and notes those that may have.
func (s *step) fence(ctx context.Context) error {
	if s.failover() {
		return s.fenceLiveSource(ctx)
	}
	if _, err := s.check(ctx); err != nil {
		return err
	}
	if err := s.readReports(); err != nil {
		return err
	}
	if !s.every(func(v v1alpha1.MoveVolume) bool { return s.source(v).Fenced }) {
		s.stall(waitingFor(s.status.From, ""))
	}
	if s.stalled {
		return nil
	}
	pods, err := s.podsToStop(ctx)
	if err != nil {
		return err
	}
	for _, pod := range pods {
		s.status.Pods = append(s.status.Pods, pod.UID)
	}
	s.status.Enter(v1alpha1.MoveStopping)
	return nil
}

// stop removes the PVs, so that the pods' successors stay unscheduled, evicts the pods, and commits once every copy is
// whole.
func (s *step) stop(ctx context.Context) error {
	locks, err := s.check(ctx)
	if err != nil {
		return err
	}
	if err := s.readReports(); err != nil {
		return err
	}
	removed := true
	for i, lock := range locks {
		if err := s.Swaps.Remove(ctx, lock); s.awaitKubernetes(err, s.stall) {
			removed = false
		} else if err != nil {
			return failIfRefused(s.status.Volumes[i], err)
		}
	}
	switch {
	case !removed || s.stalled:
		return nil
	case !s.every(s.ready):
		s.await("for the copy to catch up") // its stream has been broken
		return nil
	case !s.every(s.arrived):
		return s.stopPods(ctx)
	}
	s.commit()
	return nil
}

func (s *step) commit() {
	for i, v := range s.status.Volumes {
		s.status.Volumes[i].Copy = s.destination(v).Arrived
	}
	s.status.Enter(v1alpha1.MoveCommitted)
}

func (s *step) arrived(v v1alpha1.MoveVolume) bool { return s.destination(v).Arrived.ID.Valid() }

func (s *step) ready(v v1alpha1.MoveVolume) bool {
	stage := s.source(v).Stage
	return s.arrived(v) || stage == v1alpha1.StageCaughtUp || stage == v1alpha1.StageLastPass
}
