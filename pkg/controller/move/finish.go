package move

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// bind makes the new PVs. The old copies are kept until the new ones are in service, however long that takes.
func (s *step) bind(ctx context.Context) error {
	status := s.status
	if done, err := s.unlock(ctx); err != nil || !done {
		return err
	}
	running, err := s.freePods(ctx)
	if err != nil {
		return err
	}
	if running && !status.Evicted.IsZero() && status.Resumed.IsZero() {
		status.Resumed = metav1.NowMicro()
	}
	failure := ""
	for _, v := range status.Volumes {
		pv, err := s.Swaps.Volumes.Get(ctx, v.PV)
		if err != nil && !apierrors.IsNotFound(err) {
			return err
		}
		if err != nil || pvinfo.ID(pv) != v.Copy.ID {
			return s.end(ctx, fmt.Sprintf("someone else deleted or replaced PV %s, so both of its copies are kept: "+
				"see `kubectl localpath volumes --orphans`", v.PV))
		}
		failure = cmp.Or(failure, s.destination(v).Error)
	}
	switch {
	case s.away(s.to) || failure != "":
		return s.awaitLost(ctx, failure, running)
	case !s.to.fresh() || !s.every(func(v v1alpha1.MoveVolume) bool {
		return s.destination(v).Done == v1alpha1.MoveCommitted
	}):
		s.await(waitingFor(s.move.Spec.To, ""))
	case !status.Evicted.IsZero() && status.Resumed.IsZero() && time.Since(status.Since.Time) < podTimeout:
		s.await("for a pod to start on node " + s.move.Spec.To)
		s.delay = podPoll
	default:
		status.Enter(v1alpha1.MoveCleaning)
	}
	return nil
}

// unlock leaves each claim with a PV: the new one if the move is committed, and else the old one.
func (s *step) unlock(ctx context.Context) (done bool, err error) {
	done = true
	for _, v := range s.status.Volumes {
		lock, err := s.Swaps.Locked(ctx, s.move.ID(), v.PV)
		if lock != nil && s.status.Phase == v1alpha1.MoveCommitted {
			err = s.redirect(ctx, lock, s.move.Spec.To, v.Copy)
		}
		if lock != nil && (err == nil || pvswap.IsRefusal(err)) {
			err = s.Swaps.Unlock(ctx, lock)
		}
		if s.awaitKubernetes(err, s.await) {
			done = false
		} else if err != nil {
			return false, err
		}
	}
	return done, nil
}

// redirect removes the old PV, and has Unlock make one for a copy.
func (s *step) redirect(ctx context.Context, lock *pvswap.Replacement, node string, to v1alpha1.Location) error {
	if pvinfo.ID(lock.Spec.New) == to.ID {
		return nil
	}
	if err := s.Swaps.Remove(ctx, lock); err != nil {
		return err
	}
	// A drained node that has fenced its volume makes a spare of it. One that went down first must be told.
	fenced := s.every(func(v v1alpha1.MoveVolume) bool { return s.source(v).Fenced })
	diverged := s.failover() && (s.move.Spec.Failover != v1alpha1.CauseDrained || !fenced) && node == s.move.Spec.To
	return s.Swaps.Redirect(ctx, lock, successor(lock.Spec.Old, node, to, diverged))
}

// successor keeps all of a PV but what says where it is. A diverged old volume may have writes that the new one
// lacks.
func successor(
	old *corev1.PersistentVolume, node string, at v1alpha1.Location, diverged bool,
) *corev1.PersistentVolume {
	pv := old.DeepCopy()
	if diverged {
		pvinfo.MarkFailedOver(pv, pvinfo.ID(old))
	} else {
		pvinfo.MarkSuccessor(pv, pvinfo.ID(old))
	}
	if a, _ := pvinfo.Assignment(old); a.Node == node { // any other still says where a copy lies
		delete(pv.Annotations, v1alpha1.StandbyAnnotation)
	}
	delete(pv.Annotations, pvinfo.LocalPathNode)
	delete(pv.Annotations, v1alpha1.AdoptedFromAnnotation)
	source := pv.Spec.CSI
	if source.VolumeAttributes == nil {
		source.VolumeAttributes = map[string]string{}
	}
	source.VolumeHandle, source.VolumeAttributes["path"], source.VolumeAttributes["backend"] = string(at.ID), at.Path,
		string(at.Backend)
	pv.Spec.NodeAffinity = pvinfo.Affinity(node)
	return pv
}

// clean waits for the old copies to go to the trash, but not for long.
func (s *step) clean(ctx context.Context) error {
	status := s.status
	if _, err := s.freePods(ctx); err != nil {
		return err
	}
	switch done, waiting := s.awaitSource(ctx); {
	case waiting:
		return nil
	case !done:
		status.Note = fmt.Sprintf("node %s puts its old copy in the trash once it can", status.From)
	}
	return s.end(ctx, "")
}

// undo puts the old PVs back without waiting for either node. One that misses the end finds its way by the PV.
func (s *step) undo(ctx context.Context) error {
	status := s.status
	if done, err := s.unlock(ctx); err != nil || !done {
		return err
	}
	if !status.Active() {
		return s.end(ctx, status.Reason)
	}
	if status.UndoneIn == v1alpha1.MoveReverting { // the scheduler may have been slow to see the PVs go
		if err := s.removePods(ctx, s.move.Spec.To, 0); err != nil {
			return err
		}
	}
	unfenced, waiting := s.awaitSource(ctx)
	if waiting {
		return nil
	}
	if unfenced && status.UndoneIn != v1alpha1.MoveCopying && status.UndoneIn != v1alpha1.MovePromoting {
		if err := s.restartPods(ctx); err != nil {
			return err
		}
	}
	switch discarded, waiting := s.awaitNode(s.move.Spec.To, s.to, s.destination); {
	case waiting:
		return nil
	case !unfenced:
		status.Note = fmt.Sprintf("node %s serves the volume again once it can", status.From)
	case !discarded:
		status.Note = fmt.Sprintf("node %s gives up its copy once it can", s.move.Spec.To)
	}
	return s.end(ctx, status.Reason)
}

// awaitSource is awaitNode, but does not wait for a node that is known to be down, since a failover may be next.
func (s *step) awaitSource(ctx context.Context) (done, waiting bool) {
	if s.status.UndoneIn == v1alpha1.MovePromoting { // it has had no part
		return true, false
	}
	node, err := s.sourceNode(ctx)
	if err == nil && (s.failover() && !schedule.InService(node) || schedule.OutOfService(node) && !s.from.fresh()) {
		return false, false
	}
	return s.awaitNode(s.status.From, s.from, s.source)
}

// awaitNode reports whether a node has taken its step of this phase, and if not, whether that is worth more waiting.
func (s *step) awaitNode(
	node string, reports nodeReports, report func(v1alpha1.MoveVolume) v1alpha1.MoveReport,
) (done, waiting bool) {
	for _, v := range s.status.Volumes {
		if said := report(v); said.Done != s.status.Phase {
			if waiting = !s.away(reports) && time.Since(s.status.Since.Time) < stallTimeout; waiting {
				s.await(waitingFor(node, said.Error))
			}
			return false, waiting
		}
	}
	return true, false
}

// end finishes the move and raises its event. The reason says why it failed, and is "" on success.
func (s *step) end(ctx context.Context, reason string) error {
	status := s.status
	status.Reason = reason
	switch {
	case s.failover() && reason == "":
		s.raiseEach(ctx, corev1.EventTypeWarning, volume.EventFailedOver, s.failedOver)
	case s.failover():
		s.raiseEvent(ctx, corev1.EventTypeWarning, volume.EventNotFailedOver,
			fmt.Sprintf("The volume did not fail over to node %s: %s", s.move.Spec.To, reason))
	case reason == "":
		s.raiseEvent(ctx, corev1.EventTypeNormal, "Moved",
			fmt.Sprintf("Moved the volume from node %s to node %s", status.From, s.move.Spec.To))
	default:
		s.raiseEvent(ctx, corev1.EventTypeWarning, "NotMoved",
			fmt.Sprintf("The volume did not move to node %s: %s", s.move.Spec.To, status.Reason))
	}
	status.Enter(v1alpha1.MoveEnded)
	return nil
}

func (s *step) raiseEvent(ctx context.Context, kind, reason, message string) {
	s.raiseEach(ctx, kind, reason, func(v1alpha1.MoveVolume) string { return message })
}

// raiseEach names each event for its move, so that a repeated step makes no second one.
func (s *step) raiseEach(ctx context.Context, kind, reason string, message func(v1alpha1.MoveVolume) string) {
	for i, v := range s.status.Volumes {
		if v.ClaimUID == "" {
			continue
		}
		event := kube.NewEvent(kube.ClaimRef(v.Claim.Namespace, v.Claim.Name, v.ClaimUID), kind, reason, message(v))
		event.Namespace = v.Claim.Namespace
		event.Name = fmt.Sprintf("move.%s.%d.%s", s.uid, i, strings.ToLower(reason))
		if err := kube.IgnoreExists(s.Raise(ctx, event)); err != nil {
			klog.ErrorS(err, "Cannot raise an event", "claim", v.Claim, "reason", reason)
		}
	}
}
