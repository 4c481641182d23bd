package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
)

func volumeMode(mode *corev1.PersistentVolumeMode) corev1.PersistentVolumeMode {
	return ptr.Deref(mode, corev1.PersistentVolumeFilesystem)
}

// mismatches lists all that keeps Kubernetes from binding a PV to a claim.
func mismatches(claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) (why []string) {
	ref, holder := pv.Spec.ClaimRef, pvinfo.Claim(pv)
	reserved := isReservedFor(pv, claim)
	switch {
	case pv.DeletionTimestamp != nil:
		why = append(why, "is being deleted")
	case reserved || ref == nil:
	case pv.Status.Phase == corev1.VolumeReleased || pv.Status.Phase == corev1.VolumeFailed:
		why = append(why, fmt.Sprintf("is %s, with the data of the deleted claim %s", pv.Status.Phase, holder))
	case pv.Status.Phase == corev1.VolumeBound:
		why = append(why, "is bound to claim "+holder.String())
	default:
		why = append(why, "is reserved for claim "+holder.String())
	}
	if has, asked := pv.Spec.Capacity.Storage(), claim.Spec.Resources.Requests.Storage(); has.Cmp(*asked) < 0 {
		why = append(why, fmt.Sprintf("is too small (%s, not %s)", has, asked))
	}
	for _, mode := range claim.Spec.AccessModes {
		if !slices.Contains(pv.Spec.AccessModes, mode) {
			why = append(why, "lacks the access mode "+string(mode))
		}
	}
	if has, asked := volumeMode(pv.Spec.VolumeMode), volumeMode(claim.Spec.VolumeMode); has != asked {
		why = append(why, fmt.Sprintf("has volumeMode %s, not %s", has, asked))
	}
	has, asked := ptr.Deref(pv.Spec.VolumeAttributesClassName, ""), ptr.Deref(claim.Spec.VolumeAttributesClassName, "")
	if has != asked {
		why = append(why, fmt.Sprintf("has volumeAttributesClassName %q, not %q", has, asked))
	}
	if reserved { // which outranks class and selector
		return why
	}
	if has := pvClass(pv); has != claims.ClassName(claim) {
		why = append(why, fmt.Sprintf("has class %q, not %q", has, claims.ClassName(claim)))
	}
	if claim.Spec.Selector != nil && claim.Spec.VolumeName == "" {
		if selector, err := metav1.LabelSelectorAsSelector(claim.Spec.Selector); err == nil &&
			!selector.Matches(labels.Set(pv.Labels)) {
			why = append(why, "misses the selector "+selector.String())
		}
	}
	return why
}

func isReservedFor(pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) bool {
	ref := pv.Spec.ClaimRef
	return ref != nil && ref.Namespace == claim.Namespace && ref.Name == claim.Name &&
		(ref.UID == "" || ref.UID == claim.UID)
}

func pvClass(pv *corev1.PersistentVolume) string {
	return cmp.Or(pv.Annotations[corev1.BetaStorageClassAnnotation], pv.Spec.StorageClassName)
}

// candidates says what is wrong with each PV that is not in use, nearest first, and lists those that match.
func (e *explainer) candidates(
	claim *corev1.PersistentVolumeClaim, sameClassOnly bool,
) (details []string, matching []*corev1.PersistentVolume, anyReleased bool) {
	type miss struct {
		distance int
		text     string
	}
	var misses []miss
	pvs, _ := e.pvs()
	for _, pv := range pvs {
		why, sameClass := mismatches(claim, pv), pvClass(pv) == claims.ClassName(claim)
		text := fmt.Sprintf("PV %s %s", pv.Name, strings.Join(why, "; "))
		switch {
		case len(why) == 0:
			matching = append(matching, pv)
		case sameClass && pv.Status.Phase != corev1.VolumeBound:
			misses = append(misses, miss{len(why), text})
			anyReleased = anyReleased || pv.Status.Phase == corev1.VolumeReleased && pv.DeletionTimestamp == nil &&
				pv.Spec.ClaimRef != nil && !isReservedFor(pv, claim)
		case sameClass && len(why) == 1, !sameClass && !sameClassOnly && pv.Spec.ClaimRef == nil:
			misses = append(misses, miss{len(why) + 1, text})
		}
	}
	slices.SortStableFunc(misses, func(a, b miss) int { return cmp.Compare(a.distance, b.distance) })
	for _, m := range misses {
		details = append(details, m.text)
	}
	return details, matching, anyReleased
}

// staticClaim is for a claim that only an existing PV can serve. Its class may be nil.
func (e *explainer) staticClaim(
	claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, pods []*corev1.Pod,
) {
	details, matching, anyReleased := e.candidates(claim, false)
	_, known := e.pvs()
	switch {
	case waitsForPod(class) && len(pods) == 0 && (len(matching) > 0 || !known):
		e.noPod(claim)
	case len(matching) == 1 && len(pods) > 0 && e.barredFromPV(pods[0], claim.Name, matching[0]):
	case len(matching) > 0 && e.unscheduled(pods):
	case len(matching) > 0:
		e.waiting("PV %s matches claim %s, and is about to be bound.", matching[0].Name, claim.Name)
	default:
		f := Finding{
			Reason: NoMatchingPV, Cause: fmt.Sprintf("Claim %s needs an existing PV, and none matches.", claim.Name),
			Details: details,
			Remedy: fmt.Sprintf("Create or mend a PV to match, or make the claim again with class %s and no selector.",
				e.suggestedClass()),
		}
		if anyReleased {
			f.Remedy += " To give it a Released PV, files and all:"
			f.Command = e.kubectl("localpath rebind PV %s", claim.Name)
		}
		e.add(f)
	}
}

// namedPV is for a claim that asks for one PV.
func (e *explainer) namedPV(claim *corev1.PersistentVolumeClaim) {
	pvs, known := e.pvs()
	name := claim.Spec.VolumeName
	pv := named(pvs, name)
	f := Finding{
		Reason: NoMatchingPV, Cause: fmt.Sprintf("Claim %s asks for PV %s, which it cannot have.", claim.Name, name),
		Remedy: "Mend the PV, or make the claim again to match it.",
	}
	switch {
	case known && pv == nil:
		f.Reason, f.Cause = PVMissing, fmt.Sprintf("Claim %s asks for PV %s, which does not exist.", claim.Name, name)
		f.Remedy = "Create that PV, or make the claim again without volumeName."
	case known:
		for _, why := range mismatches(claim, pv) {
			f.Details = append(f.Details, fmt.Sprintf("PV %s %s", name, why))
		}
		if pv.Status.Phase == corev1.VolumeReleased && pvinfo.ID(pv) != "" {
			f.Remedy, f.Command = "Give it to this claim, files and all:", e.kubectl("localpath rebind %s %s",
				name, claim.Name)
		}
	default:
		f.Details = quoted("Kubernetes", e.event(claim, "VolumeMismatch", "FailedBinding"))
	}
	if f.Reason == NoMatchingPV && len(f.Details) == 0 {
		e.waiting("Claim %s waits for PV %s.", claim.Name, name)
		return
	}
	e.add(f)
}
