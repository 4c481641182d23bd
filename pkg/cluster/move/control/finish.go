package control

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/cluster/locate"
	"github.com/localpath-csi/localpath-csi/pkg/cluster/move/internal/journal"
	"github.com/localpath-csi/localpath-csi/pkg/cluster/rebind"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// bind makes the new PVs. The old copies are kept until the new ones are in service, however long that takes.
func (s *step) bind(ctx context.Context) error {
	if done, err := s.unlock(ctx); err != nil || !done {
		return err
	}
	if _, err := s.freePods(ctx); err != nil {
		return err
	}
	reason := ""
	for _, e := range s.j.Volumes {
		pv, err := s.c.Rebind.Volumes.Get(ctx, e.PV)
		switch said := s.destination(e); {
		case err != nil && !apierrors.IsNotFound(err):
			return err
		case err != nil || locate.ID(pv) != e.Copy.ID:
			reason = fmt.Sprintf("someone else deleted or replaced PV %s, so both of its copies are kept: see `kubectl localpath volumes --orphans`", e.PV)
		case said.Done != journal.Committed:
			s.await(troubleOn(s.j.To, said.Trouble))
			return nil
		}
	}
	if s.j.Reason = reason; reason != "" {
		s.end(ctx)
	} else {
		s.j.Enter(journal.Cleaning)
	}
	return nil
}

// unlock leaves each claim with a PV: the new one if the move is committed, and else the old one.
func (s *step) unlock(ctx context.Context) (done bool, err error) {
	done = true
	for _, e := range s.j.Volumes {
		lock, err := s.c.Rebind.Locked(ctx, s.name, e.PV)
		if lock != nil && s.j.Phase == journal.Committed && locate.ID(lock.New) != e.Copy.ID {
			err = s.c.Rebind.Redirect(ctx, lock, successor(lock.Old, s.j.To, e.Copy))
		}
		if lock != nil && err == nil {
			err = s.c.Rebind.Unlock(ctx, lock)
		}
		if errors.Is(err, rebind.ErrWaiting) {
			s.await(s.waitForKubernetes(err))
			done = false
		} else if err != nil {
			return false, err
		}
	}
	return done, nil
}

// successor keeps all of a PV but what says where it is.
func successor(old *corev1.PersistentVolume, node string, at journal.Copy) *corev1.PersistentVolume {
	pv := old.DeepCopy()
	journal.MarkSuccessor(pv, locate.ID(old))
	delete(pv.Annotations, locate.LocalPathNode)
	delete(pv.Annotations, locate.AdoptedFrom)
	source := pv.Spec.CSI
	if source.VolumeAttributes == nil {
		source.VolumeAttributes = map[string]string{}
	}
	source.VolumeHandle, source.VolumeAttributes["path"], source.VolumeAttributes["backend"] = string(at.ID), at.Path, string(at.Backend)
	pv.Spec.NodeAffinity = locate.Affinity(node)
	return pv
}

// clean waits for a pod to run and for the old copies to go, but not for long.
func (s *step) clean(ctx context.Context) error {
	j := s.j
	running, err := s.freePods(ctx)
	if err != nil {
		return err
	}
	if !j.Stopped.IsZero() && j.Resumed.IsZero() && time.Since(j.Since) < podPatience {
		if !running {
			s.await("for a pod to start on node " + j.To)
			s.pause = podPoll
			return nil
		}
		j.Resumed = time.Now()
	}
	switch done, waiting := s.settled(j.From, s.from, s.source); {
	case waiting:
		return nil
	case !done:
		j.Note = fmt.Sprintf("node %s erases its old copy once it can", j.From)
	}
	s.end(ctx)
	return nil
}

// undo puts the old PVs back without waiting for either node. One that misses the end finds its way by the PV.
func (s *step) undo(ctx context.Context) error {
	j := s.j
	if done, err := s.unlock(ctx); err != nil || !done {
		return err
	}
	if !j.Live() {
		s.end(ctx)
		return nil
	}
	unfenced, waiting := s.settled(j.From, s.from, s.source)
	if waiting {
		return nil
	}
	if unfenced && j.Undone != journal.Copying {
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
		j.Note = fmt.Sprintf("node %s erases what it was sent once it can", j.To)
	}
	s.end(ctx)
	return nil
}

// settled reports whether a node has taken its step of this phase, and if not, whether that is worth more waiting.
func (s *step) settled(node string, heard hearing, report func(journal.Entry) journal.Report) (done, waiting bool) {
	for _, e := range s.j.Volumes {
		if said := report(e); said.Done != s.j.Phase {
			if waiting = !s.away(heard) && time.Since(s.j.Since) < stallPatience; waiting {
				s.await(troubleOn(node, said.Trouble))
			}
			return false, waiting
		}
	}
	return true, false
}

func (s *step) end(ctx context.Context) {
	j := s.j
	if j.Reason == "" {
		s.announce(ctx, corev1.EventTypeNormal, "Moved", fmt.Sprintf("Moved the volume from node %s to node %s", j.From, j.To))
	} else {
		s.announce(ctx, corev1.EventTypeWarning, "NotMoved", fmt.Sprintf("The volume did not move to node %s: %s", j.To, j.Reason))
	}
	j.Enter(journal.Ended)
}

// announce names each event for its move, so that a repeated step makes no second one.
func (s *step) announce(ctx context.Context, kind, reason, message string) {
	for i, e := range s.j.Volumes {
		if e.ClaimUID == "" {
			continue
		}
		now := metav1.Now()
		err := s.c.Raise(ctx, &corev1.Event{
			ObjectMeta: metav1.ObjectMeta{Namespace: e.Claim.Namespace, Name: fmt.Sprintf("%s.%d.%s", s.name, i, strings.ToLower(reason))},
			InvolvedObject: corev1.ObjectReference{
				APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: e.Claim.Namespace, Name: e.Claim.Name, UID: e.ClaimUID,
			},
			Type: kind, Reason: reason, Message: message, Source: corev1.EventSource{Component: volume.DriverName},
			Count: 1, FirstTimestamp: now, LastTimestamp: now,
		})
		if err != nil && !apierrors.IsAlreadyExists(err) {
			klog.ErrorS(err, "Cannot raise an event", "claim", e.Claim, "reason", reason)
		}
	}
}
