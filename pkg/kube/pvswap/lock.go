package pvswap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
)

// Lock begins the replacement of a move's PV. Unless it is redirected, that puts the old PV back.
func (s Store) Lock(ctx context.Context, moveID string, old *corev1.PersistentVolume, nodeLost bool) error {
	if earlier, err := s.load(ctx, old.Name); err == nil && earlier.Spec.Move != "" && earlier.Active() {
		// Unlocking may change the PV, which the caller then reads again.
		if err := s.unlockIfMoveIsGone(ctx, earlier); !errors.Is(err, kube.ErrWaiting) {
			return cmp.Or(err, error(WaitError("for a deleted move to let go of PV "+old.Name)))
		}
	}
	r := newReplacement(v1alpha1.OperationMove, old, old)
	r.Spec.Move, r.Spec.NodeLost = moveID, nodeLost
	return s.begin(ctx, r)
}

// Locked gives a move's replacement of a PV, or nil.
func (s Store) Locked(ctx context.Context, moveID, pv string) (*Replacement, error) {
	r, err := s.load(ctx, pv)
	if errors.Is(err, ErrUnreadable) || err == nil && r.Spec.Move != moveID {
		return nil, nil
	}
	return r, kube.IgnoreNotFound(err)
}

// Obstacle gives a RefusalError if a replacement cannot go on as it was planned. It changes nothing.
func (s Store) Obstacle(ctx context.Context, r *Replacement) error {
	pv, err := s.Volumes.Get(ctx, r.Name)
	switch {
	case kube.IgnoreNotFound(err) != nil:
		return err
	case r.Status.Phase == v1alpha1.ReplacementRefused:
		return refusalOf(r)
	case r.Status.Phase == v1alpha1.ReplacementRequested && (err != nil || pv.UID != r.Spec.Old.UID):
		return errDeleted
	case err == nil && pv.UID != r.Spec.Old.UID:
		return errTaken
	case r.Status.Phase != v1alpha1.ReplacementRequested:
		return nil
	}
	claim, err := s.claimOf(ctx, pv)
	if err != nil {
		return err
	}
	if reason := obstacle(r, pv, claim); reason != nil {
		return RefusalError(reason.Error())
	}
	return nil
}

// Redirect sets the PV that Create will make. It comes after Remove and before the first Create.
func (s Store) Redirect(ctx context.Context, r *Replacement, replacement *corev1.PersistentVolume) error {
	if r.Status.Phase != v1alpha1.ReplacementCreating {
		return fmt.Errorf("PV %s has not been removed", r.Name)
	}
	if err := checkPair(r.Spec.Old, replacement); err != nil {
		return err
	}
	r.Spec.New = replacement
	return s.Replacements.Update(ctx, r)
}

// Unlock ends a move's replacement. A PV that has not been touched stays, and one that has is made again as the spec
// says.
func (s Store) Unlock(ctx context.Context, r *Replacement) error {
	var err error
	if r.Status.Phase == v1alpha1.ReplacementRequested {
		err = s.releaseOld(ctx, r)
	} else if err = s.Remove(ctx, r); err == nil {
		if err = s.Create(ctx, r); err == nil {
			return nil
		}
	}
	if err != nil && !IsRefusal(err) {
		return err
	}
	return s.delete(ctx, r)
}

func (s Store) releaseOld(ctx context.Context, r *Replacement) error {
	pv, err := s.Volumes.Get(ctx, r.Name)
	if err != nil {
		return kube.IgnoreNotFound(err)
	}
	claim, err := s.claimOf(ctx, pv)
	if err != nil {
		return err
	}
	return s.release(ctx, r, pv, claim)
}

// unlockIfMoveIsGone keeps a claim from staying Lost when its move has been deleted.
func (s Store) unlockIfMoveIsGone(ctx context.Context, r *Replacement) error {
	move, err := s.Moves.Get(ctx, v1alpha1.MoveName(r.Spec.Move))
	if kube.IgnoreNotFound(err) != nil {
		return err
	}
	if err == nil && move.ID() == r.Spec.Move {
		return kube.ErrWaiting
	}
	return s.Unlock(ctx, r)
}

// refresh takes over what has been put on the PV since a move locked it, which may be hours ago.
func refresh(r *Replacement, pv *corev1.PersistentVolume) {
	if r.Spec.Operation != v1alpha1.OperationMove {
		return
	}
	for _, saved := range []*corev1.PersistentVolume{r.Spec.Old, r.Spec.New} {
		saved.Labels, saved.Annotations, saved.OwnerReferences = pv.Labels, maps.Clone(pv.Annotations),
			pv.OwnerReferences
		delete(saved.Annotations, v1alpha1.RetainedForAnnotation)
	}
}
