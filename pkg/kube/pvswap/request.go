package pvswap

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
)

const pollInterval = 100 * time.Millisecond

// Begin asks the controller to put replacement in the place of old, which is the PV as it was read.
// It fails if another replacement of that PV is under way.
func (s Store) Begin(
	ctx context.Context, operation v1alpha1.Operation, old, replacement *corev1.PersistentVolume,
) (*Replacement, error) {
	r := newReplacement(operation, old, replacement)
	if err := s.begin(ctx, r); err != nil {
		return nil, err
	}
	return r, nil
}

func newReplacement(operation v1alpha1.Operation, old, replacement *corev1.PersistentVolume) *Replacement {
	r := &Replacement{ObjectMeta: metav1.ObjectMeta{Name: old.Name}}
	r.Spec = v1alpha1.VolumeReplacementSpec{Operation: operation, Old: old.DeepCopy(), New: replacement.DeepCopy()}
	r.Spec.Old.ManagedFields, r.Spec.New.ManagedFields = nil, nil
	return r
}

func (s Store) begin(ctx context.Context, r *Replacement) error {
	if err := checkPair(r.Spec.Old, r.Spec.New); err != nil {
		return err
	}
	earlier, err := s.load(ctx, r.Name)
	if err == nil && earlier.Active() {
		return LockedError{earlier.Spec.Operation, r.Name}
	}
	if err == nil {
		err = s.delete(ctx, earlier)
	}
	if kube.IgnoreNotFound(err) != nil {
		return err
	}
	return s.Replacements.Create(ctx, r)
}

// LockedError says that another replacement of a PV is under way.
type LockedError struct {
	operation v1alpha1.Operation
	pv        string
}

func (e LockedError) Error() string {
	return fmt.Sprintf("another %s of PV %s is under way: try again when it is done", e.operation, e.pv)
}

// Wait gives the new PV once the controller is done, or a RefusalError. Ending ctx does not stop the controller.
func (s Store) Wait(ctx context.Context, r *Replacement) (*corev1.PersistentVolume, error) {
	err := wait.PollUntilContextCancel(ctx, pollInterval, true, func(ctx context.Context) (bool, error) {
		current, err := s.load(ctx, r.Name)
		switch {
		case err != nil:
			return true, kube.IgnoreNotFound(err)
		case current.Spec.Old.UID != r.Spec.Old.UID:
			return true, nil // the next replacement of this PV has begun
		case current.Active():
			return false, nil
		}
		if apierrors.IsConflict(s.delete(ctx, current)) { // after any other failure, the next Begin clears it
			return false, nil
		}
		return true, refusalOf(current)
	})
	if err != nil {
		return nil, err
	}
	pv, err := s.Volumes.Get(ctx, r.Name)
	if err != nil {
		return nil, err
	}
	if !replacedBy(r, pv) {
		return nil, fmt.Errorf("VolumeReplacement %s was deleted before the work was done: try again", pv.Name)
	}
	return pv, nil
}
