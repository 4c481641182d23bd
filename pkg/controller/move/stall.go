package move

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
)

// stall notes a wait that may never end. The first of a step is the one that is shown.
func (s *step) stall(waiting string) {
	if !s.stuck {
		s.j.Waiting, s.stuck = waiting, true
	}
}

func (s *step) await(waiting string) {
	if s.j.Waiting == "" {
		s.j.Waiting = waiting
	}
}

// countStall bounds the time that a move which is getting nowhere keeps a pod down.
func (s *step) countStall() {
	last := s.stalledAt
	s.stalledAt = time.Time{}
	if !s.stuck || s.j.Phase != movestore.Fencing && s.j.Phase != movestore.Stopping {
		return
	}
	if s.stalledAt = time.Now(); !last.IsZero() {
		s.stalled += s.stalledAt.Sub(last)
	}
	if s.stalled > stallTimeout {
		s.j.Undo(fmt.Sprintf("it waited %.0f minutes %s", stallTimeout.Minutes(), s.j.Waiting))
	}
}

// present reports whether a node has spoken lately.
func (h hearing) present() bool { return time.Since(h.at) < silence }

// away reports whether a node has had its time to speak, and has not.
func (s *step) away(h hearing) bool {
	return !h.present() && time.Since(s.began) > silence && time.Since(s.j.Since) > silence
}

// listen fails the move if a node has, and stalls it while a node that is needed is silent or in trouble.
func (s *step) listen() error {
	j := s.j
	var bytes, total int64
	for _, e := range j.Volumes {
		sent := s.source(e)
		bytes, total = bytes+sent.Bytes, total+max(sent.Bytes, sent.Total)
	}
	if total > 0 { // a source that has restarted may go straight to the last pass, which it does not count
		j.Bytes, j.Total = bytes, total
	}
	if !s.to.present() {
		s.stall("for the driver on node " + j.To)
	}
	for _, e := range j.Volumes {
		if s.arrived(e) {
			// The id goes into the PV, and a clone of the claim gets whatever volume that names.
			if id := s.destination(e).Arrived.ID; !e.Source.Valid() || id.Key() != e.Source.Key() {
				return undoError(fmt.Sprintf("node %s reports %s, which is no copy of volume %s", j.To, id, e.Source))
			}
			continue
		}
		if !s.from.present() {
			s.stall("for the driver on node " + j.From)
		}
		for _, said := range []struct {
			node string
			movestore.Report
		}{{j.From, s.source(e)}, {j.To, s.destination(e)}} {
			if said.Lasting {
				return undoError(fmt.Sprintf("node %s says: %s", said.node, said.Trouble))
			}
			if said.Trouble != "" {
				s.stall(troubleOn(said.node, said.Trouble))
			}
		}
	}
	return nil
}

func troubleOn(node, trouble string) string {
	if trouble == "" {
		return "for the driver on node " + node
	}
	return fmt.Sprintf("for node %s, which says: %s", node, trouble)
}

// check fails the move if the cluster is no longer as it was planned for. It gives the locks, in the order of the
// volumes.
func (s *step) check(ctx context.Context) (locks []*pvswap.Journal, err error) {
	for _, node := range []string{s.j.From, s.j.To} {
		if _, err := s.c.Node(ctx, node); apierrors.IsNotFound(err) {
			return nil, undoError(fmt.Sprintf("node %s is not in the cluster", node))
		} else if err != nil {
			return nil, err
		}
	}
	for _, e := range s.j.Volumes {
		if err := s.checkClaim(ctx, e); err != nil {
			return nil, err
		}
		lock, err := s.c.Rebind.Locked(ctx, s.name, e.PV)
		if err != nil {
			return nil, err
		}
		if lock == nil {
			return nil, undoError(fmt.Sprintf("ConfigMap %s, its lock, was deleted", pvswap.JournalName(e.PV)))
		}
		if err := s.c.Rebind.Obstacle(ctx, lock); err != nil {
			return nil, failIfRefused(e, err)
		}
		locks = append(locks, lock)
	}
	return locks, nil
}

func (s *step) checkClaim(ctx context.Context, e movestore.Entry) error {
	if e.ClaimUID == "" {
		return nil
	}
	claim, err := s.c.Rebind.Claims(e.Claim.Namespace).Get(ctx, e.Claim.Name)
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	if err != nil || claim.UID != e.ClaimUID || claim.DeletionTimestamp != nil {
		return undoError(fmt.Sprintf("claim %s was deleted", e.Claim))
	}
	if owner := metav1.GetControllerOf(claim); owner != nil && owner.Kind == "Pod" {
		return undoError(fmt.Sprintf("claim %s is ephemeral, and would be deleted with pod %s", e.Claim, owner.Name))
	}
	return nil
}

func failIfRefused(e movestore.Entry, err error) error {
	if errors.As(err, new(pvswap.RefusalError)) {
		return undoError(fmt.Sprintf("PV %s cannot be replaced: %s", e.PV, err))
	}
	return err
}
