package pvswap

import (
	"context"
	"errors"
	"fmt"
	"maps"

	corev1 "k8s.io/api/core/v1"
)

// Move is the operation whose halves its owner drives, with a copy of the data between them.
const Move Operation = "move"

// Lock begins a Move that, unless it is redirected, puts the old PV back. The owner is the name of a ConfigMap beside
// the journal.
func (c Cluster) Lock(ctx context.Context, owner string, old *corev1.PersistentVolume) error {
	return c.begin(ctx, &Journal{Operation: Move, Owner: owner, Old: old.DeepCopy(), New: old.DeepCopy()})
}

// LockStranded is Lock for a PV whose node is lost.
func (c Cluster) LockStranded(ctx context.Context, owner string, old *corev1.PersistentVolume) error {
	j := &Journal{Operation: Move, Owner: owner, Stranded: true, Old: old.DeepCopy(), New: old.DeepCopy()}
	return c.begin(ctx, j)
}

// Locked gives the owner's journal of a PV, or nil.
func (c Cluster) Locked(ctx context.Context, owner, pv string) (*Journal, error) {
	j, err := c.load(ctx, JournalName(pv))
	if errors.Is(err, ErrUnreadable) || err == nil && j.Owner != owner {
		return nil, nil
	}
	return j, ignoreNotFound(err)
}

// Obstacle gives a RefusalError if a replacement cannot go on as it was planned. It changes nothing.
func (c Cluster) Obstacle(ctx context.Context, j *Journal) error {
	pv, err := c.Volumes.Get(ctx, j.Old.Name)
	switch {
	case ignoreNotFound(err) != nil:
		return err
	case j.Phase == refused:
		return RefusalError(j.Refusal)
	case j.Phase == requested && (err != nil || pv.UID != j.Old.UID):
		return errDeleted
	case err == nil && pv.UID != j.Old.UID:
		return errTaken
	case j.Phase != requested:
		return nil
	}
	claim, err := c.claimOf(ctx, pv)
	if err != nil {
		return err
	}
	if reason := j.obstacle(pv, claim); reason != nil {
		return RefusalError(reason.Error())
	}
	return nil
}

// Redirect sets the PV that Create will make. It comes after Remove and before the first Create.
func (c Cluster) Redirect(ctx context.Context, j *Journal, replacement *corev1.PersistentVolume) error {
	if j.Phase != creating {
		return fmt.Errorf("PV %s has not been removed", j.Old.Name)
	}
	if err := checkPair(j.Old, replacement); err != nil {
		return err
	}
	j.New = replacement
	return c.enter(ctx, j, creating)
}

// Unlock ends a Move. A PV that has not been touched stays, and one that has is made again as the journal says.
func (c Cluster) Unlock(ctx context.Context, j *Journal) error {
	var err error
	if j.Phase == requested {
		err = c.releaseOld(ctx, j)
	} else if err = c.Remove(ctx, j); err == nil {
		if err = c.Create(ctx, j); err == nil {
			return nil
		}
	}
	if err != nil && !errors.As(err, new(RefusalError)) {
		return err
	}
	return c.end(ctx, j)
}

func (c Cluster) releaseOld(ctx context.Context, j *Journal) error {
	pv, err := c.Volumes.Get(ctx, j.Old.Name)
	if err != nil {
		return ignoreNotFound(err)
	}
	claim, err := c.claimOf(ctx, pv)
	if err != nil {
		return err
	}
	return c.release(ctx, j, pv, claim)
}

// unlockIfDisowned keeps a claim from staying Lost when the owner of its Move has been deleted.
func (c Cluster) unlockIfDisowned(ctx context.Context, j *Journal) error {
	_, err := c.GetJournal(ctx, j.Owner)
	if err == nil {
		return errOwned
	}
	if err := ignoreNotFound(err); err != nil {
		return err
	}
	return c.Unlock(ctx, j)
}

// refresh takes over what has been put on the PV since a Move locked it, which may be hours ago.
func (j *Journal) refresh(pv *corev1.PersistentVolume) {
	if j.Operation != Move {
		return
	}
	for _, saved := range []*corev1.PersistentVolume{j.Old, j.New} {
		saved.Labels, saved.Annotations, saved.OwnerReferences = pv.Labels, maps.Clone(pv.Annotations),
			pv.OwnerReferences
		delete(saved.Annotations, heldAnnotation)
	}
}
