package move

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// bind makes the new PVs. The old copies are kept until the new ones are in service, however long that takes.
func (s *step) bind(ctx context.Context) error {
	j := s.j
	if done, err := s.unlock(ctx); err != nil || !done {
		return err
	}
	running, err := s.freePods(ctx)
	if err != nil {
		return err
	}
	if running && !j.Stopped.IsZero() && j.Resumed.IsZero() {
		j.Resumed = time.Now()
	}
	trouble := ""
	for _, e := range j.Volumes {
		pv, err := s.c.Rebind.Volumes.Get(ctx, e.PV)
		if err != nil && !apierrors.IsNotFound(err) {
			return err
		}
		if err != nil || pvinfo.ID(pv) != e.Copy.ID {
			return s.end(ctx, fmt.Sprintf("someone else deleted or replaced PV %s, so both of its copies are kept: "+
				"see `kubectl localpath volumes --orphans`", e.PV))
		}
		trouble = cmp.Or(trouble, s.destination(e).Trouble)
	}
	switch {
	case s.away(s.to) || trouble != "":
		return s.awaitLost(ctx, trouble, running)
	case !s.to.present() || !s.every(func(e movestore.Entry) bool {
		return s.destination(e).Done == movestore.Committed
	}):
		s.await(troubleOn(j.To, ""))
	case !j.Stopped.IsZero() && j.Resumed.IsZero() && time.Since(j.Since) < podTimeout:
		s.await("for a pod to start on node " + j.To)
		s.pause = podPoll
	default:
		j.Enter(movestore.Cleaning)
	}
	return nil
}

// unlock leaves each claim with a PV: the new one if the move is committed, and else the old one.
func (s *step) unlock(ctx context.Context) (done bool, err error) {
	done = true
	for _, e := range s.j.Volumes {
		lock, err := s.c.Rebind.Locked(ctx, s.name, e.PV)
		if lock != nil && s.j.Phase == movestore.Committed {
			err = s.redirect(ctx, lock, s.j.To, e.Copy)
		}
		if lock != nil && (err == nil || errors.As(err, new(pvswap.RefusalError))) {
			err = s.c.Rebind.Unlock(ctx, lock)
		}
		if errors.Is(err, pvswap.ErrWaiting) {
			s.await(s.waitForKubernetes(err))
			done = false
		} else if err != nil {
			return false, err
		}
	}
	return done, nil
}

// redirect removes the old PV, and has Unlock make one for a copy.
func (s *step) redirect(ctx context.Context, lock *pvswap.Journal, node string, to movestore.Copy) error {
	if pvinfo.ID(lock.New) == to.ID {
		return nil
	}
	if err := s.c.Rebind.Remove(ctx, lock); err != nil {
		return err
	}
	return s.c.Rebind.Redirect(ctx, lock, successor(lock.Old, node, to))
}

// successor keeps all of a PV but what says where it is.
func successor(old *corev1.PersistentVolume, node string, at movestore.Copy) *corev1.PersistentVolume {
	pv := old.DeepCopy()
	movestore.MarkSuccessor(pv, pvinfo.ID(old))
	delete(pv.Annotations, pvinfo.LocalPathNode)
	delete(pv.Annotations, pvinfo.AdoptedFrom)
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
	j := s.j
	if _, err := s.freePods(ctx); err != nil {
		return err
	}
	switch done, waiting := s.settled(j.From, s.from, s.source); {
	case waiting:
		return nil
	case !done:
		j.Note = fmt.Sprintf("node %s puts its old copy in the trash once it can", j.From)
	}
	return s.end(ctx, "")
}

// undo puts the old PVs back without waiting for either node. One that misses the end finds its way by the PV.
func (s *step) undo(ctx context.Context) error {
	j := s.j
	if done, err := s.unlock(ctx); err != nil || !done {
		return err
	}
	if !j.Live() {
		return s.end(ctx, j.Reason)
	}
	if j.Undone == movestore.Reverting { // the scheduler may have been slow to see the PVs go
		if err := s.removePods(ctx, j.To, 0); err != nil {
			return err
		}
	}
	unfenced, waiting := s.settled(j.From, s.from, s.source)
	if waiting {
		return nil
	}
	if unfenced && j.Undone != movestore.Copying {
		if err := s.restartPods(ctx); err != nil {
			return err
		}
	}
	switch discarded, waiting := s.settled(j.To, s.to, s.destination); {
	case waiting:
		return nil
	case !unfenced:
		j.Note = fmt.Sprintf("node %s serves the volume again once it can", j.From)
	case !discarded:
		j.Note = fmt.Sprintf("node %s gives up its copy once it can", j.To)
	}
	return s.end(ctx, j.Reason)
}

// settled reports whether a node has taken its step of this phase, and if not, whether that is worth more waiting.
func (s *step) settled(node string, heard hearing, report func(movestore.Entry) movestore.Report) (done, waiting bool) {
	for _, e := range s.j.Volumes {
		if said := report(e); said.Done != s.j.Phase {
			if waiting = !s.away(heard) && time.Since(s.j.Since) < stallTimeout; waiting {
				s.await(troubleOn(node, said.Trouble))
			}
			return false, waiting
		}
	}
	return true, false
}

// end takes why the volumes have not moved, or "".
func (s *step) end(ctx context.Context, reason string) error {
	j := s.j
	if j.PastCommit() {
		if err := s.c.Rebind.DropBackup(ctx, j.Name); err != nil {
			return err
		}
	}
	if j.Reason = reason; reason == "" {
		s.announce(ctx, corev1.EventTypeNormal, "Moved",
			fmt.Sprintf("Moved the volume from node %s to node %s", j.From, j.To))
	} else {
		s.announce(ctx, corev1.EventTypeWarning, "NotMoved",
			fmt.Sprintf("The volume did not move to node %s: %s", j.To, j.Reason))
	}
	j.Enter(movestore.Ended)
	return nil
}

// announce names each event for its move, so that a repeated step makes no second one.
func (s *step) announce(ctx context.Context, kind, reason, message string) {
	for i, e := range s.j.Volumes {
		if e.ClaimUID == "" {
			continue
		}
		now := metav1.Now()
		err := s.c.Raise(ctx, &corev1.Event{
			ObjectMeta: metav1.ObjectMeta{
				Namespace: e.Claim.Namespace, Name: fmt.Sprintf("%s.%d.%s", s.name, i, strings.ToLower(reason)),
			},
			InvolvedObject: corev1.ObjectReference{
				APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: e.Claim.Namespace, Name: e.Claim.Name,
				UID: e.ClaimUID,
			},
			Type: kind, Reason: reason, Message: message, Source: corev1.EventSource{Component: volume.DriverName},
			Count: 1, FirstTimestamp: now, LastTimestamp: now,
		})
		if err != nil && !apierrors.IsAlreadyExists(err) {
			klog.ErrorS(err, "Cannot raise an event", "claim", e.Claim, "reason", reason)
		}
	}
}
