package move

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
)

// stall notes a wait that may never end. The first of a step is the one that is shown.
func (s *step) stall(waiting string) {
	if !s.stalled {
		s.status.Waiting, s.stalled = waiting, true
	}
}

func (s *step) await(waiting string) {
	if s.status.Waiting == "" {
		s.status.Waiting = waiting
	}
}

// countStall bounds the time that a move which is getting nowhere keeps a pod down.
func (s *step) countStall() {
	last := s.stalledAt
	s.stalledAt = time.Time{}
	bounded := []v1alpha1.MovePhase{v1alpha1.MovePromoting, v1alpha1.MoveFencing, v1alpha1.MoveStopping}
	if !s.stalled || !slices.Contains(bounded, s.status.Phase) {
		return
	}
	s.stalledAt = time.Now()
	if !last.IsZero() {
		s.stalledFor += s.stalledAt.Sub(last)
	}
	if s.stalledFor > stallTimeout {
		s.status.Undo(fmt.Sprintf("it waited %.0f minutes %s", stallTimeout.Minutes(), s.status.Waiting))
	}
}

// away reports whether a node has been silent for silenceTimeout, in this phase and under this controller.
func (s *step) away(h nodeReports) bool {
	return !h.fresh() && time.Since(s.began) > silenceTimeout && time.Since(s.status.Since.Time) > silenceTimeout
}

// readReports fails the move if a node has, and stalls it while a node that is needed is silent or in failure.
func (s *step) readReports() error {
	status := s.status
	var bytes, total int64
	for _, v := range status.Volumes {
		sent := s.source(v)
		bytes, total = bytes+sent.Bytes, total+max(sent.Bytes, sent.Total)
	}
	if total > 0 { // a source that has restarted may go straight to the last pass, which it does not count
		status.CopiedBytes, status.TotalBytes = bytes, total
	}
	if !s.to.fresh() {
		s.stall("for the driver on node " + s.move.Spec.To)
	}
	for _, v := range status.Volumes {
		if s.arrived(v) {
			if err := s.checkArrived(v); err != nil {
				return err
			}
			continue
		}
		if !s.from.fresh() {
			s.stall("for the driver on node " + status.From)
		}
		for _, said := range []struct {
			node string
			v1alpha1.MoveReport
		}{{status.From, s.source(v)}, {s.move.Spec.To, s.destination(v)}} {
			if said.Permanent {
				return undof("node %s says: %s", said.node, said.Error)
			}
			if said.Error != "" {
				s.stall(waitingFor(said.node, said.Error))
			}
		}
	}
	return nil
}

// checkArrived matters because the id goes into the PV, and a clone of the claim gets whatever volume that names.
func (s *step) checkArrived(v v1alpha1.MoveVolume) error {
	if id := s.destination(v).Arrived.ID; !v.Source.Valid() || id.Key() != v.Source.Key() {
		return undof("node %s reports %s, which is no copy of volume %s", s.move.Spec.To, id, v.Source)
	}
	return nil
}

func waitingFor(node, failure string) string {
	if failure == "" {
		return "for the driver on node " + node
	}
	return fmt.Sprintf("for node %s, which says: %s", node, failure)
}

// check fails the move if the cluster is no longer as it was planned for. It gives the locks, in the order of the
// volumes.
func (s *step) check(ctx context.Context) (locks []*pvswap.Replacement, err error) {
	needed := []string{s.status.From, s.move.Spec.To}
	if s.failover() {
		needed = needed[1:]
	}
	for _, node := range needed {
		if _, err := s.Node(ctx, node); apierrors.IsNotFound(err) {
			return nil, undof("node %s is not in the cluster", node)
		} else if err != nil {
			return nil, err
		}
	}
	for _, v := range s.status.Volumes {
		if err := s.checkClaim(ctx, v); err != nil {
			return nil, err
		}
		lock, err := s.Swaps.Locked(ctx, s.move.ID(), v.PV)
		if err != nil {
			return nil, err
		}
		if lock == nil {
			return nil, undof("VolumeReplacement %s, its lock, was deleted", v.PV)
		}
		if err := s.Swaps.Obstacle(ctx, lock); err != nil {
			return nil, failIfRefused(v, err)
		}
		locks = append(locks, lock)
	}
	return locks, nil
}

// checkShares fails the move if the destination has lost a share of the pods since the plan was made.
func (s *step) checkShares(ctx context.Context) error {
	if !s.to.lacksShare {
		return nil
	}
	s.planning.Lock()
	defer s.planning.Unlock()
	objects, err := s.Objects(ctx)
	if err != nil {
		return err
	}
	survey := placement.NewSurvey(objects)
	var pvs []*corev1.PersistentVolume
	for _, v := range s.status.Volumes {
		if pv := survey.PV(v.PV); pv != nil {
			pvs = append(pvs, pv)
		}
	}
	if why := survey.ShareObstacle(pvs, s.move.Spec.To); why != "" {
		return undof("node %s: %s", s.move.Spec.To, why)
	}
	return nil
}

func (s *step) checkClaim(ctx context.Context, v v1alpha1.MoveVolume) error {
	if v.ClaimUID == "" {
		return nil
	}
	claim, err := s.Swaps.Claims(v.Claim.Namespace).Get(ctx, v.Claim.Name)
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	if err != nil || claim.UID != v.ClaimUID || claim.DeletionTimestamp != nil {
		return undof("claim %s was deleted", v.Claim)
	}
	if owner := metav1.GetControllerOf(claim); owner != nil && owner.Kind == "Pod" {
		return undof("claim %s is ephemeral, and would be deleted with pod %s", v.Claim, owner.Name)
	}
	return nil
}

func failIfRefused(v v1alpha1.MoveVolume, err error) error {
	if pvswap.IsRefusal(err) {
		return undof("PV %s cannot be replaced: %s", v.PV, err)
	}
	return err
}
