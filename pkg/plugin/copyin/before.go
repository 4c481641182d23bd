package copyin

// The steps before the commit, and those that take them back.

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
)

// hold records the PV as its user has it, and then sets it to Retain.
func (r *run) hold(ctx context.Context, e *entry) error {
	_, pv, err := r.intact(ctx, e)
	if err != nil || r.marks(pv) {
		return err
	}
	if other := pv.Annotations[v1alpha1.CopyingAnnotation]; other != "" {
		return finalf("PV %s is part of another copy, %s: let that end", pv.Name, other)
	}
	e.Old = pv.DeepCopy()
	e.Old.ManagedFields = nil
	if err := r.save(ctx); err != nil {
		return err
	}
	r.mark(pv)
	return r.API.Volumes().Update(ctx, pv)
}

// letGo ends the hold. A PV whose claim was deleted stays Retain: it may have been deleted only because it looked Lost.
func (r *run) letGo(ctx context.Context, e *entry) error {
	claim, claimErr := r.appClaim(ctx, e)
	pv, err := r.oldPV(ctx, e)
	if err = cmp.Or(claimErr, err); err != nil || !r.marks(pv) {
		return err
	}
	return r.unmark(ctx, claim, pv, e.Old.Spec.PersistentVolumeReclaimPolicy)
}

// unmark gives a PV its policy once it is bound to the claim, which may be nil.
func (r *run) unmark(
	ctx context.Context, claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume,
	policy corev1.PersistentVolumeReclaimPolicy,
) error {
	if claim != nil && claim.DeletionTimestamp == nil {
		if err := r.awaitPhase(ctx, claim, pv, corev1.ClaimBound); err != nil {
			return err
		}
		pv.Spec.PersistentVolumeReclaimPolicy = policy
	}
	delete(pv.Annotations, v1alpha1.CopyingAnnotation)
	return r.API.Volumes().Update(ctx, pv)
}

// offerSource makes the second PV of another driver's volume, and the claim through which the copier reads it.
func (r *run) offerSource(ctx context.Context, e *entry) error {
	if r.Action != Copy {
		return nil
	}
	pv, err := r.pv(ctx, e.Kept)
	switch {
	case err != nil:
		return err
	case pv == nil:
		pv = r.secondPV(e)
		r.mark(pv)
		reserve(pv, e.sourceClaim())
		return cmp.Or(r.API.Volumes().Create(ctx, pv), fmt.Errorf("PV %s is not yet Available", pv.Name))
	case !r.marks(pv) || pv.DeletionTimestamp != nil:
		return finalf("PV %s is in the way: see `kubectl describe pv %[1]s`", pv.Name)
	}
	return r.claimReserved(ctx, e.sourceClaim(), pv)
}

// claimReserved binds a PV to a claim of this copy, also if an earlier one of that name had it.
func (r *run) claimReserved(ctx context.Context, name string, pv *corev1.PersistentVolume) error {
	claim, err := r.ownClaim(ctx, name)
	if err != nil {
		return err
	}
	if !reservedFor(pv, name) || pv.Spec.ClaimRef.UID != "" && (claim == nil || claim.UID != pv.Spec.ClaimRef.UID) {
		r.mark(pv)
		reserve(pv, name)
		return cmp.Or(r.API.Volumes().Update(ctx, pv), fmt.Errorf("PV %s is not yet Available", pv.Name))
	}
	return r.claimPV(ctx, name, pv)
}

// claimFencedSource lets the copier of an undo have the claim's own PV.
func (r *run) claimFencedSource(ctx context.Context, e *entry) error {
	if r.Action == Copy {
		return nil
	}
	if err := r.checkFenced(ctx, e); err != nil {
		return err
	}
	_, pv, err := r.intact(ctx, e)
	if err != nil {
		return err
	}
	return r.claimReserved(ctx, e.sourceClaim(), pv)
}

func (r *run) removeFencedSource(ctx context.Context, e *entry) error {
	if r.Action == Copy {
		return nil
	}
	return r.removeOwn(ctx, e.sourceClaim())
}

// requestTarget makes the claim through which the copier writes: for a new volume, or for the kept one.
func (r *run) requestTarget(ctx context.Context, e *entry) error {
	if r.Action != Copy {
		pv, err := r.keptTarget(ctx, e)
		if err != nil || r.Action == GoBack {
			return err
		}
		return r.claimReserved(ctx, e.targetClaim(), pv)
	}
	mode := corev1.ReadWriteOnce
	if manyNodes(e.Old) {
		mode = corev1.ReadWriteMany
	}
	return r.createOwn(ctx, &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{
			Name: e.targetClaim(), Annotations: map[string]string{
				pvinfo.SelectedNode: r.record.Node, v1alpha1.StandsForAnnotation: e.Claim.String(),
			},
		},
		Spec: corev1.PersistentVolumeClaimSpec{
			AccessModes: []corev1.PersistentVolumeAccessMode{mode}, StorageClassName: &r.record.Class,
			VolumeMode: e.Old.Spec.VolumeMode,
			Resources: corev1.VolumeResourceRequirements{
				Requests: corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(e.Size, resource.BinarySI)},
			},
		},
	})
}

// keptTarget gives the PV that an undo goes back to.
func (r *run) keptTarget(ctx context.Context, e *entry) (*corev1.PersistentVolume, error) {
	pv, err := r.pv(ctx, e.Target)
	if err != nil {
		return nil, err
	}
	if pv == nil || !isKept(pv, e.ClaimUID) || pv.Spec.PersistentVolumeReclaimPolicy != retain {
		return nil, finalf("the old volume of claim %s, PV %s, was let go meanwhile", e.Claim, e.Target)
	}
	return pv, checkWhole(r.Action, pv)
}

// findTarget waits for the new volume, and refuses one that would leave a pod without it.
func (r *run) findTarget(ctx context.Context, e *entry) error {
	if r.Action != Copy {
		return nil
	}
	claim, err := r.ownClaim(ctx, e.targetClaim())
	switch {
	case err != nil:
		return err
	case claim == nil:
		return finalf("claim %s/%s was deleted meanwhile", v1alpha1.Namespace, e.targetClaim())
	case claim.Status.Phase != corev1.ClaimBound:
		warning := r.lastWarning(ctx, claim)
		err := fmt.Errorf("node %s makes no volume for claim %s%s", r.record.Node, e.Claim, warning)
		if claim.Annotations[pvinfo.SelectedNode] != r.record.Node && warning != "" ||
			strings.Contains(warning, "code = InvalidArgument") || strings.Contains(warning, "code = OutOfRange") {
			return finalError{err}
		}
		if strings.Contains(warning, "code = FailedPrecondition") {
			err = fmt.Errorf("%w\nA copy never takes over a directory that exists, whatever reuseDirectory says", err)
			if time.Since(claim.CreationTimestamp.Time) > takenPatience {
				return finalError{err}
			}
		}
		return err
	}
	e.Target = claim.Spec.VolumeName
	pv, err := r.API.Volumes().Get(ctx, e.Target)
	if err != nil {
		return err
	}
	if r.paths[e.Claim.Name] = pvinfo.Path(pv); !pvinfo.Pinned(pv) {
		return nil
	}
	pods, err := r.placedPods(ctx)
	return cmp.Or(err, r.checkOneNode(pods, e))
}

// checkOneNode is for a class that is not shared.
func (r *record) checkOneNode(pods []*corev1.Pod, e *entry) error {
	if nodes := nodesOf(podsOf(pods, e.Claim)); len(nodes) > 1 {
		return finalf("claim %s is used on nodes %s, and a volume of class %s is on one node: "+
			"name a shared class with --class", e.Claim, strings.Join(nodes, " and "), r.Class)
	}
	return nil
}

// checkRemovable finds now what would keep the old PV from going after the commit.
func (r *run) checkRemovable(ctx context.Context, e *entry) error {
	_, pv, err := r.intact(ctx, e)
	if err != nil {
		return err
	}
	if err := r.checkFinalizers(ctx, pv); err != nil {
		return err
	}
	return r.Kube.CoreV1().PersistentVolumes().Delete(ctx, pv.Name,
		metav1.DeleteOptions{DryRun: []string{metav1.DryRunAll}})
}

func (r *run) isFenced(e *entry, pv *corev1.PersistentVolume) bool {
	return reservedFor(pv, e.fenceClaim()) || reservedFor(pv, e.sourceClaim())
}

func (r *run) fence(ctx context.Context, e *entry) error {
	_, pv, err := r.intact(ctx, e)
	if err != nil || r.isFenced(e, pv) {
		return err
	}
	r.mark(pv)
	reserve(pv, e.fenceClaim())
	if err := r.API.Volumes().Update(ctx, pv); err != nil {
		return err
	}
	// Kubernetes' own event speaks of a claim that is bound incorrectly. The copy does not depend on this one.
	_ = r.API.Raise(ctx, kube.NewWarning(*claimRef(e.Claim, e.ClaimUID), "StoppedForCopy",
		"`kubectl localpath adopt --copy` keeps this claim Lost while it changes its volume. No data is lost. "+
			"If that command has died, run it again.", pv.UID, pv.ResourceVersion))
	return nil
}

// awaitLost waits until the scheduler holds new pods back. Kubelets refuse them from the fence on.
func (r *run) awaitLost(ctx context.Context, e *entry) error {
	claim, pv, err := r.intact(ctx, e)
	if err != nil {
		return err
	}
	return r.awaitPhase(ctx, claim, pv, corev1.ClaimLost)
}

func (r *run) checkFenced(ctx context.Context, e *entry) error {
	_, pv, err := r.intact(ctx, e)
	if err == nil && !r.isFenced(e, pv) {
		return finalf("something has given PV %s back to its claim, as a tool that applies it from Git would: "+
			"pause that, and try again", pv.Name)
	}
	return err
}

func (r *run) unfence(ctx context.Context, e *entry) error {
	pv, err := r.oldPV(ctx, e)
	if pv == nil || !r.isFenced(e, pv) {
		return err
	}
	if other := pv.Annotations[v1alpha1.CopyingAnnotation]; other != "" && other != r.name() {
		return nil // the fence is that copy's
	}
	r.mark(pv)
	pv.Spec.ClaimRef = e.Old.Spec.ClaimRef
	if value, had := e.Old.Annotations[boundByController]; had {
		pv.Annotations[boundByController] = value
	}
	return r.API.Volumes().Update(ctx, pv)
}

// markOverwritten comes before the first write to a kept volume, which is no instant of the app until the last.
func (r *run) markOverwritten(ctx context.Context, e *entry) error {
	return r.API.Volumes().Annotate(ctx, e.Target, v1alpha1.OverwrittenAnnotation, "true")
}

// attachments are those of the PVs that are about to go.
func (r *run) attachments(ctx context.Context) ([]storagev1.VolumeAttachment, error) {
	all, err := r.Kube.StorageV1().VolumeAttachments().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(all.Items, func(attachment storagev1.VolumeAttachment) bool {
		name := attachment.Spec.Source.PersistentVolumeName
		return name == nil ||
			!slices.ContainsFunc(r.Entries, func(e *entry) bool { return *name == e.Old.Name || *name == e.Target })
	}), nil
}

func (r *run) checkDetached(ctx context.Context) error {
	left, err := r.attachments(ctx)
	if len(left) == 0 {
		return err
	}
	spec := left[0].Spec
	return fmt.Errorf("%s has not detached PV %s from node %s", spec.Attacher, *spec.Source.PersistentVolumeName,
		spec.NodeName)
}

// planNew writes the PV that the claim gets into the entry.
func (r *run) planNew(ctx context.Context, e *entry) error {
	claim, _, err := r.intact(ctx, e)
	if err != nil {
		return err
	}
	var target *corev1.PersistentVolume
	if r.Action == Copy {
		target, err = r.API.Volumes().Get(ctx, e.Target)
	} else {
		target, err = r.keptTarget(ctx, e)
	}
	if err != nil {
		return err
	}
	e.New = likePV(target, e.Old.Name)
	e.New.Spec.ClaimRef = claimRef(e.Claim, e.ClaimUID)
	if e.Old.Spec.PersistentVolumeReclaimPolicy == erase && !e.Retains {
		e.New.Spec.PersistentVolumeReclaimPolicy = erase
	}
	if r.Action != Copy {
		return nil
	}
	if claim.Spec.Resources.Requests.Storage().Cmp(*target.Spec.Capacity.Storage()) > 0 {
		return finalf("claim %s has grown meanwhile: try again", e.Claim)
	}
	// The kubelet mounts by the first mode.
	e.New.Spec.AccessModes = slices.SortedFunc(slices.Values(claim.Spec.AccessModes),
		func(a, b corev1.PersistentVolumeAccessMode) int { return cmp.Compare(b, a) })
	e.New.Labels = maps.Clone(e.Old.Labels)
	maps.DeleteFunc(e.New.Labels, func(key, _ string) bool { return strings.Contains(key, "kubernetes.io/") }) // zones
	return nil
}

// doomTarget has a new volume go with its claim, whatever its class says.
func (r *run) doomTarget(ctx context.Context, e *entry) error {
	claim, err := r.ownClaim(ctx, e.targetClaim())
	if r.Action != Copy || claim == nil || claim.Spec.VolumeName == "" {
		return err
	}
	pv, err := r.pv(ctx, claim.Spec.VolumeName)
	if pv == nil || pv.Spec.PersistentVolumeReclaimPolicy == erase {
		return err
	}
	pv.Spec.PersistentVolumeReclaimPolicy = erase
	return r.API.Volumes().Update(ctx, pv)
}

// removeSecondPV takes back offerSource, or what requestTarget has done to a kept PV.
func (r *run) removeSecondPV(ctx context.Context, e *entry) error {
	name := e.Kept
	if r.Action != Copy {
		name = e.Target
	}
	pv, err := r.pv(ctx, name)
	switch {
	case !r.marks(pv):
		return err
	case r.Action == Copy:
		return r.deletePV(ctx, pv)
	}
	keep(pv, e)
	return r.API.Volumes().Update(ctx, pv)
}
