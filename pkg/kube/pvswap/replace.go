package pvswap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// heldAnnotation is set and removed in the same write as Retain, so it tells our Retain from a user's.
	// Its value is the journal's token.
	heldAnnotation = volume.DriverName + "/retained-for"
	// replacesAnnotation is the UID of the PV that this one took the place of.
	replacesAnnotation = volume.DriverName + "/replaces"
	// reboundAnnotation makes Kubernetes look at a Lost claim now, and not at its next sync.
	reboundAnnotation = volume.DriverName + "/rebound-to"
)

// ErrWaiting says that Kubernetes has yet to take a step: call again.
var ErrWaiting = errors.New("waiting")

// RefusalError is a replacement that will not happen. The old PV, if there is one, stands.
type RefusalError string

func (r RefusalError) Error() string { return string(r) }

const (
	errDeleted RefusalError = "the PV was deleted meanwhile"
	errTaken   RefusalError = "someone else made a PV of this name meanwhile"
)

// errOwned is for a journal that its owner drives.
var errOwned = errors.New("owned")

// Advance takes a journal as far as it can go now. It gives nil once nothing is left to do.
func (c Cluster) Advance(ctx context.Context, name string) error {
	j, err := c.load(ctx, name)
	if err != nil {
		return ignoreNotFound(err)
	}
	if j.Operation == Move && j.Owner != "" {
		return c.unlockIfDisowned(ctx, j)
	}
	if j.Operation != Adopt && j.Operation != Undo && j.Operation != Recover {
		return fmt.Errorf("%w in ConfigMap %s: operation %q needs a newer driver", ErrUnreadable, name, j.Operation)
	}
	if err = c.Remove(ctx, j); err == nil {
		err = c.Create(ctx, j)
	}
	if errors.As(err, new(RefusalError)) {
		return nil // the journal says so
	}
	return err
}

// Remove is the first half. When it gives nil the old PV is gone, so its claim is Lost and no new pod can use it.
func (c Cluster) Remove(ctx context.Context, j *Journal) error {
	if j.Phase == removing || j.Phase == creating {
		if err := c.backup(ctx, j); err != nil {
			return err
		}
	}
	for {
		var err error
		switch j.Phase {
		case requested, removing:
			err = c.removeStep(ctx, j)
		case creating:
			return nil
		case refused:
			return RefusalError(j.Refusal)
		default:
			return fmt.Errorf("%w in ConfigMap %s: phase %q needs a newer driver", ErrUnreadable,
				j.stored.Name, j.Phase)
		}
		if err != nil {
			return err
		}
	}
}

// removeStep decides from the PV as it is now, and its write fails if the PV has changed since.
func (c Cluster) removeStep(ctx context.Context, j *Journal) error {
	pv, err := c.Volumes.Get(ctx, j.Old.Name)
	if ignoreNotFound(err) != nil {
		return err
	}
	gone := err != nil || pv.UID != j.Old.UID
	switch {
	case gone && j.Phase == requested:
		return c.refuse(ctx, j, errDeleted.Error())
	case gone:
		return c.enter(ctx, j, creating)
	case pv.DeletionTimestamp != nil && j.Phase == removing && j.holds(pv):
		return c.unprotect(ctx, pv)
	}
	claim, err := c.claimOf(ctx, pv)
	if err != nil {
		return err
	}
	if reason := j.obstacle(pv, claim); reason != nil {
		if err := c.release(ctx, j, pv, claim); err != nil {
			return err
		}
		if j.Old.Spec.PersistentVolumeReclaimPolicy != pv.Spec.PersistentVolumeReclaimPolicy && retained(pv) {
			reason = fmt.Errorf("%w (the PV is now Retain, and keeps its data)", reason)
		}
		return c.refuse(ctx, j, reason.Error())
	}
	switch {
	case !j.holds(pv):
		j.refresh(pv)
		if err := c.backup(ctx, j); err != nil {
			return err
		}
		j.hold(pv)
		return c.Volumes.Update(ctx, pv)
	case slices.ContainsFunc(pv.Finalizers, func(f string) bool { return f != protectionFinalizer }):
		return fmt.Errorf("%w for the provisioner of %s to see Retain", ErrWaiting, pv.Name)
	case j.Phase == requested:
		j.refresh(pv)
		return c.enter(ctx, j, removing)
	}
	return c.Volumes.Delete(ctx, pv)
}

func (j *Journal) obstacle(pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) error {
	asPlanned := pv.DeepCopy()
	if j.holds(pv) && retained(pv) {
		asPlanned.Spec.PersistentVolumeReclaimPolicy = j.Old.Spec.PersistentVolumeReclaimPolicy
	}
	if !equality.Semantic.DeepEqual(asPlanned.Spec, j.Old.Spec) || j.holds(pv) && !retained(pv) {
		return errors.New("the PV changed meanwhile: try again")
	}
	// No pod can finish a growth on a node that has lost the disk. The new PV has the true size, so the growth starts
	// over.
	if err := Check(asPlanned, claim); j.Operation != Recover && !j.Stranded || !errors.Is(err, ErrGrowing) {
		return err
	}
	return nil
}

// unprotect must follow the delete: before it, Kubernetes puts the finalizer back.
func (c Cluster) unprotect(ctx context.Context, pv *corev1.PersistentVolume) error {
	if !slices.Contains(pv.Finalizers, protectionFinalizer) && retained(pv) {
		return fmt.Errorf("%w for finalizers %v to leave %s", ErrWaiting, pv.Finalizers, pv.Name)
	}
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	pv.Finalizers = slices.DeleteFunc(pv.Finalizers, func(f string) bool { return f == protectionFinalizer })
	return c.Volumes.Update(ctx, pv)
}

// Create is the second half, and ends the journal. The new PV is Retain until it is bound, because
// a PV whose claim has gone is Released at once, and Delete would then erase it.
func (c Cluster) Create(ctx context.Context, j *Journal) error {
	if j.Phase != creating {
		return fmt.Errorf("PV %s has not been removed", j.Old.Name)
	}
	pv, err := c.Volumes.Get(ctx, j.New.Name)
	if apierrors.IsNotFound(err) {
		if err := c.Volumes.Create(ctx, j.replacement()); err != nil {
			return err
		}
		pv, err = c.Volumes.Get(ctx, j.New.Name)
	}
	if err != nil {
		return err
	}
	if !j.replacedBy(pv) {
		if err := c.refuse(ctx, j, errTaken.Error()); err != nil {
			return err
		}
		return RefusalError(j.Refusal)
	}
	claim, err := c.claimOf(ctx, pv)
	if err != nil {
		return err
	}
	if claim != nil {
		if err := c.bind(ctx, pv, claim); err != nil {
			return err
		}
	}
	if err := c.release(ctx, j, pv, claim); err != nil {
		return err
	}
	return c.end(ctx, j)
}

func (j *Journal) replacement() *corev1.PersistentVolume {
	pv := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name:            j.New.Name,
			Labels:          j.New.Labels,
			Annotations:     maps.Clone(j.New.Annotations),
			OwnerReferences: j.New.OwnerReferences,
		},
		Spec: *j.New.Spec.DeepCopy(),
	}
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, replacesAnnotation, string(j.Old.UID))
	j.hold(pv)
	return pv
}

func (c Cluster) bind(ctx context.Context, pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) error {
	if pv.Status.Phase == corev1.VolumeBound && claim.Status.Phase == corev1.ClaimBound {
		return nil
	}
	// Before the PV is Bound, Kubernetes may not know of it, and would find the claim still Lost.
	if pv.Status.Phase == corev1.VolumeBound && claim.Annotations[reboundAnnotation] != string(pv.UID) {
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, reboundAnnotation, string(pv.UID))
		if err := c.Claims(claim.Namespace).Update(ctx, claim); err != nil {
			return err
		}
	}
	return fmt.Errorf("%w for %s to bind", ErrWaiting, pv.Name)
}

func (j *Journal) hold(pv *corev1.PersistentVolume) {
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, heldAnnotation, j.token())
}

// release gives a held PV its own reclaim policy back, unless that would erase it. A claim that was
// deleted meanwhile may have been deleted only because it looked Lost.
func (c Cluster) release(
	ctx context.Context, j *Journal, pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim,
) error {
	if !j.holds(pv) {
		return nil
	}
	inUse := claim != nil && claim.DeletionTimestamp == nil && pv.Status.Phase == corev1.VolumeBound
	if retained(pv) && (inUse || !claimed(pv)) {
		pv.Spec.PersistentVolumeReclaimPolicy = j.Old.Spec.PersistentVolumeReclaimPolicy
	}
	delete(pv.Annotations, heldAnnotation)
	return c.Volumes.Update(ctx, pv)
}

func (c Cluster) refuse(ctx context.Context, j *Journal, reason string) error {
	if err := c.DropBackup(ctx, j.stored.Name); err != nil {
		return err
	}
	j.Refusal = reason
	return c.enter(ctx, j, refused)
}

func (j *Journal) holds(pv *corev1.PersistentVolume) bool {
	return pv.Annotations[heldAnnotation] == j.token()
}

func (j *Journal) token() string { return cmp.Or(j.Hold, string(j.stored.UID)) }

func (j *Journal) replacedBy(pv *corev1.PersistentVolume) bool {
	return pv.Annotations[replacesAnnotation] == string(j.Old.UID)
}

func retained(pv *corev1.PersistentVolume) bool {
	return pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain
}

func ignoreNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
