package pvswap

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
)

const pollInterval = 100 * time.Millisecond

// Begin asks the controller to put replacement in the place of old, which is the PV as it was read.
// It fails if another replacement of that PV is under way.
func (c Cluster) Begin(
	ctx context.Context, operation Operation, old, replacement *corev1.PersistentVolume,
) (*Journal, error) {
	j := &Journal{Operation: operation, Old: old.DeepCopy(), New: replacement.DeepCopy()}
	if err := c.begin(ctx, j); err != nil {
		return nil, err
	}
	return j, nil
}

func (c Cluster) begin(ctx context.Context, j *Journal) error {
	if err := checkPair(j.Old, j.New); err != nil {
		return err
	}
	j.Version, j.Phase = formatVersion, requested
	j.Old.ManagedFields, j.New.ManagedFields = nil, nil
	stored, err := j.encode()
	if err != nil {
		return err
	}
	switch earlier, err := c.load(ctx, stored.Name); {
	case apierrors.IsNotFound(err):
	case err != nil:
		return err
	case earlier.Active():
		return LockedError{earlier.Operation, j.Old.Name}
	default:
		if err := ignoreNotFound(c.Journals.Delete(ctx, earlier.stored)); err != nil {
			return err
		}
	}
	return c.Journals.Create(ctx, stored)
}

// LockedError says that another replacement of a PV is under way.
type LockedError struct {
	operation Operation
	pv        string
}

func (e LockedError) Error() string {
	return fmt.Sprintf("another %s of PV %s is under way: try again when it is done", e.operation, e.pv)
}

// Wait gives the new PV once the controller is done, or a RefusalError. Ending ctx does not stop the controller.
func (c Cluster) Wait(ctx context.Context, j *Journal) (*corev1.PersistentVolume, error) {
	err := wait.PollUntilContextCancel(ctx, pollInterval, true, func(ctx context.Context) (bool, error) {
		current, err := c.load(ctx, JournalName(j.Old.Name))
		switch {
		case err != nil:
			return true, ignoreNotFound(err)
		case current.Old.UID != j.Old.UID:
			return true, nil // the next replacement of this PV has begun
		case current.Active():
			return false, nil
		}
		_ = c.Journals.Delete(ctx, current.stored) // if it stays, the next Begin clears it
		return true, RefusalError(current.Refusal)
	})
	if err != nil {
		return nil, err
	}
	pv, err := c.Volumes.Get(ctx, j.Old.Name)
	if err != nil {
		return nil, err
	}
	if !j.replacedBy(pv) {
		return nil, fmt.Errorf("the journal of PV %s was deleted before the work was done: try again", pv.Name)
	}
	return pv, nil
}
