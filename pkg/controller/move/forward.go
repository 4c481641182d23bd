package move

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
)

// start locks the PVs.
func (s *step) start(ctx context.Context) error {
	for _, e := range s.j.Volumes {
		if err := s.lock(ctx, e); err != nil {
			return err
		}
	}
	if _, err := s.check(ctx); err != nil {
		return err
	}
	// An earlier move lets go of its locks before its nodes are done.
	others, err := movestore.Store{ConfigMaps: s.c.Journals}.List(ctx)
	if err != nil && !errors.Is(err, pvswap.ErrUnreadable) {
		return err
	}
	for _, other := range others {
		if other.Live() && !s.every(func(e movestore.Entry) bool { return other.Entry(e.PV) == nil }) {
			s.await(fmt.Sprintf("for %s to end", other.Name))
			return nil
		}
	}
	s.announce(ctx, corev1.EventTypeNormal, "MoveStarted",
		fmt.Sprintf("Moving the volume from node %s to node %s (%s)", s.j.From, s.j.To, s.name))
	s.j.Enter(movestore.Copying)
	return nil
}

func (s *step) lock(ctx context.Context, e movestore.Entry) error {
	if lock, err := s.c.Rebind.Locked(ctx, s.name, e.PV); err != nil || lock != nil {
		return err
	}
	pv, err := s.c.Rebind.Volumes.Get(ctx, e.PV)
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	if err != nil || pv.UID != e.UID || pvinfo.ID(pv) != e.Source || pvinfo.Claim(pv) != e.Claim {
		return undoError(fmt.Sprintf("PV %s changed meanwhile: try again", e.PV))
	}
	err = s.c.Rebind.Lock(ctx, s.name, pv)
	if errors.As(err, new(pvswap.LockedError)) || errors.Is(err, pvswap.ErrUnreadable) {
		return undoError(err.Error())
	}
	return err
}

// copy touches nothing until every copy has caught up and every pod may be evicted.
func (s *step) copy(ctx context.Context) error {
	if time.Since(s.checked) > checkEvery {
		if _, err := s.check(ctx); err != nil {
			return err
		}
		s.checked = time.Now()
	}
	if err := s.listen(); err != nil || s.stuck {
		return err
	}
	if !s.every(func(e movestore.Entry) bool { return s.source(e).Stage == movestore.CaughtUp }) {
		if s.every(func(e movestore.Entry) bool {
			return s.source(e).Stage != "" && s.source(e).Stage != movestore.FirstPass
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
	if s.stuck {
		return nil
	}
	if _, err = s.check(ctx); err == nil {
		s.j.Enter(movestore.Fencing)
	}
	return err
}

// fence waits until no pod can begin to use the source, and notes those that may have.
func (s *step) fence(ctx context.Context) error {
	if _, err := s.check(ctx); err != nil {
		return err
	}
	if err := s.listen(); err != nil {
		return err
	}
	if !s.every(func(e movestore.Entry) bool { return s.source(e).Fenced }) {
		s.stall(troubleOn(s.j.From, ""))
	}
	if s.stuck {
		return nil
	}
	pods, err := s.podsToStop(ctx)
	if err != nil {
		return err
	}
	for _, pod := range pods {
		s.j.Pods = append(s.j.Pods, pod.UID)
	}
	s.j.Enter(movestore.Stopping)
	return nil
}

// stop removes the PVs, so that the pods' successors stay unscheduled, evicts the pods, and commits once every copy is
// whole.
func (s *step) stop(ctx context.Context) error {
	locks, err := s.check(ctx)
	if err != nil {
		return err
	}
	if err := s.listen(); err != nil {
		return err
	}
	removed := true
	for i, lock := range locks {
		if err := s.c.Rebind.Remove(ctx, lock); errors.Is(err, pvswap.ErrWaiting) {
			s.stall(s.waitForKubernetes(err))
			removed = false
		} else if err != nil {
			return failIfRefused(s.j.Volumes[i], err)
		}
	}
	switch {
	case !removed || s.stuck:
		return nil
	case !s.every(s.ready):
		s.await("for the copy to catch up") // its stream has been broken
		return nil
	case !s.every(s.arrived):
		return s.stopPods(ctx)
	}
	for i, e := range s.j.Volumes {
		s.j.Volumes[i].Copy = s.destination(e).Arrived
	}
	s.j.Enter(movestore.Committed)
	return nil
}

func (s *step) arrived(e movestore.Entry) bool { return s.destination(e).Arrived.ID.Valid() }

func (s *step) ready(e movestore.Entry) bool {
	stage := s.source(e).Stage
	return s.arrived(e) || stage == movestore.CaughtUp || stage == movestore.LastPass
}

// waitForKubernetes takes a rebind.ErrWaiting, and has the next step follow soon.
func (s *step) waitForKubernetes(err error) string {
	s.pause = eagerPoll
	return strings.TrimPrefix(err.Error(), pvswap.ErrWaiting.Error()+" ")
}
