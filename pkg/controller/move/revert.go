package move

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
)

// awaitLost waits for a destination that has failed after the commit. Only a person knows that it will not be back,
// and may give up what a pod has written there.
func (s *step) awaitLost(ctx context.Context, trouble string, running bool) error {
	j := s.j
	if running {
		if ready, err := s.nodeReady(ctx, j.To); err != nil || ready {
			// The node has outlived the request, which must not strike at some later restart of the pod.
			if err == nil && time.Since(j.Revert) > stallTimeout {
				j.Revert = time.Time{}
			}
			s.await(troubleOn(j.To, trouble) + ", where a pod runs with the volume, so the move cannot be turned back")
			return err
		}
	}
	if j.Revert.IsZero() {
		s.await(fmt.Sprintf("%s. If it is gone for good: kubectl localpath move --cancel %s --force",
			troubleOn(j.To, trouble), j.Name))
		return nil
	}
	if s.every(func(e movestore.Entry) bool { return s.from.present() && s.source(e).Kept.ID == e.Source }) {
		for i, e := range j.Volumes {
			j.Volumes[i].Origin = s.source(e).Kept
		}
		j.Reason, j.Force = movestore.Cancelled, true // no pod may stay with the lost copy
		j.Enter(movestore.Reverting)
		return nil
	}
	if s.revertAsked.IsZero() {
		s.revertAsked = time.Now()
	}
	if time.Since(s.revertAsked) < stallTimeout {
		s.await(fmt.Sprintf("for node %s to say that it still has the data", j.From))
		return nil
	}
	return s.end(ctx, fmt.Sprintf("neither node %s nor node %s serves the data, so both copies are kept: "+
		"see `kubectl localpath forget` and `recover`", j.From, j.To))
}

func (s *step) nodeReady(ctx context.Context, name string) (bool, error) {
	node, err := s.c.Node(ctx, name)
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	return err == nil && schedule.Ready(node), err
}

// revert points the PVs at the source again, which stays fenced until they all do.
func (s *step) revert(ctx context.Context) error {
	done, reason := true, s.j.Reason
	for _, e := range s.j.Volumes {
		switch err := s.revertPV(ctx, e); {
		case errors.Is(err, pvswap.ErrWaiting):
			s.await(s.waitForKubernetes(err))
			done = false
		case errors.As(err, new(pvswap.RefusalError)):
			reason += fmt.Sprintf(", but PV %s cannot be replaced (%s), so both of its copies are kept", e.PV, err)
		case err != nil:
			return err
		}
	}
	if err := s.removePods(ctx, s.j.To, 0); err != nil || !done {
		return err
	}
	s.j.Undo(reason)
	return nil
}

func (s *step) revertPV(ctx context.Context, e movestore.Entry) error {
	lock, err := s.c.Rebind.Locked(ctx, s.name, e.PV)
	if err != nil {
		return err
	}
	if lock == nil {
		pv, err := s.c.Rebind.Volumes.Get(ctx, e.PV)
		if apierrors.IsNotFound(err) {
			return pvswap.RefusalError("it was deleted")
		}
		if err != nil || pvinfo.ID(pv) != e.Copy.ID {
			return err
		}
		if err := s.c.Rebind.LockStranded(ctx, s.name, pv); err != nil {
			return err
		}
		return fmt.Errorf("%w for PV %s to be replaced", pvswap.ErrWaiting, e.PV)
	}
	err = s.redirect(ctx, lock, s.j.From, e.Origin)
	if err != nil && !errors.As(err, new(pvswap.RefusalError)) {
		return err
	}
	if err := s.c.Rebind.Unlock(ctx, lock); err != nil {
		return err
	}
	return err
}
