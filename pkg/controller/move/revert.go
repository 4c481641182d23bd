package move

import (
	"context"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
)

// awaitLost waits for a destination that has failed after the commit. Only a person knows that it will not be back,
// and may give up what a pod has written there.
func (s *step) awaitLost(ctx context.Context, failure string, running bool) error {
	status, requested := s.status, s.move.Spec.RevertRequested
	if running {
		if ready, err := s.nodeReady(ctx, s.move.Spec.To); err != nil || ready {
			// The node has outlived the request, which must not strike at some later restart of the pod.
			if err == nil && time.Since(requested.Time) > stallTimeout {
				status.RevertDeclined = requested
			}
			s.await(waitingFor(s.move.Spec.To, failure) + ", where a pod runs with the volume, " +
				"so the move cannot be turned back")
			return err
		}
	}
	if requested.IsZero() || requested.Equal(&status.RevertDeclined) {
		s.await(fmt.Sprintf("%s. If it is gone for good: kubectl localpath move --cancel %s --force",
			waitingFor(s.move.Spec.To, failure), s.name))
		return nil
	}
	if s.every(func(v v1alpha1.MoveVolume) bool { return s.from.fresh() && s.source(v).Kept.ID == v.Source }) {
		for i, v := range status.Volumes {
			status.Volumes[i].Origin = s.source(v).Kept
		}
		status.Reason = movestore.Cancelled
		status.Enter(v1alpha1.MoveReverting)
		return nil
	}
	if s.revertSeen.IsZero() {
		s.revertSeen = time.Now()
	}
	// A source that still runs v0.1.0 would erase its copy once the move has ended.
	_, upgraded := s.reportsOf(status.From)
	if _, err := s.Node(ctx, status.From); kube.IgnoreNotFound(err) != nil {
		return err
	} else if time.Since(s.revertSeen) < stallTimeout || err == nil && !upgraded {
		s.await(fmt.Sprintf("for node %s to say that it still has the data, or for its Node to be deleted",
			status.From))
		return nil
	}
	return s.end(ctx, fmt.Sprintf("neither node %s nor node %s serves the data, so both copies are kept: "+
		"see `kubectl localpath forget` and `recover`", status.From, s.move.Spec.To))
}

func (s *step) nodeReady(ctx context.Context, name string) (bool, error) {
	node, err := s.Node(ctx, name)
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	return err == nil && schedule.Ready(node), err
}

// revert points the PVs at the source again, which stays fenced until they all do.
func (s *step) revert(ctx context.Context) error {
	done, reason := true, s.status.Reason
	for _, v := range s.status.Volumes {
		switch err := s.revertPV(ctx, v); {
		case s.awaitKubernetes(err, s.await):
			done = false
		case pvswap.IsRefusal(err):
			reason += fmt.Sprintf(", but PV %s cannot be replaced (%s), so both of its copies are kept", v.PV, err)
		case err != nil:
			return err
		}
	}
	if err := s.removePods(ctx, s.move.Spec.To, 0); err != nil || !done {
		return err
	}
	s.status.Undo(reason)
	return nil
}

func (s *step) revertPV(ctx context.Context, v v1alpha1.MoveVolume) error {
	lock, err := s.Swaps.Locked(ctx, s.move.ID(), v.PV)
	if err != nil {
		return err
	}
	if lock == nil {
		pv, err := s.Swaps.Volumes.Get(ctx, v.PV)
		if apierrors.IsNotFound(err) {
			return pvswap.RefusalError("it was deleted")
		}
		if err != nil || pvinfo.ID(pv) != v.Copy.ID {
			return err
		}
		if err := s.Swaps.Lock(ctx, s.move.ID(), pv, true); err != nil {
			return err
		}
		return pvswap.WaitError("for PV " + v.PV + " to be replaced")
	}
	err = s.redirect(ctx, lock, s.status.From, v.Origin)
	if err != nil && !pvswap.IsRefusal(err) {
		return err
	}
	if err := s.Swaps.Unlock(ctx, lock); err != nil {
		return err
	}
	return err
}
