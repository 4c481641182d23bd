package explain

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const noProvisioner = "kubernetes.io/no-provisioner"

// claim looks at a claim as these pods need it.
func (in *inquiry) claim(claim *corev1.PersistentVolumeClaim, pods []*corev1.Pod) {
	if claim.DeletionTimestamp != nil {
		in.terminatingClaim(claim)
	}
	switch {
	case claim.Status.Phase == corev1.ClaimBound:
		in.boundClaim(claim, pods)
	case claim.DeletionTimestamp != nil:
	case claim.Status.Phase == corev1.ClaimLost:
		in.lostClaim(claim)
	case claim.Spec.VolumeName != "":
		in.namedPV(claim)
	default:
		in.pendingClaim(claim, where(pods, func(pod *corev1.Pod) bool { return !schedule.Finished(pod) }))
	}
}

func className(claim *corev1.PersistentVolumeClaim) string {
	return cmp.Or(claim.Annotations[corev1.BetaStorageClassAnnotation], ptr.Deref(claim.Spec.StorageClassName, ""))
}

func (in *inquiry) pendingClaim(claim *corev1.PersistentVolumeClaim, pods []*corev1.Pod) {
	name := className(claim)
	if name == "" && claim.Spec.StorageClassName == nil {
		in.noClass(claim)
		return
	}
	if name == "" {
		in.staticClaim(claim, nil, pods)
		return
	}
	classes, known := in.classes()
	class := named(classes, name)
	switch {
	case !known:
		in.pendingByEvents(claim, pods)
	case class == nil:
		in.missingClass(claim)
	case class.Provisioner == noProvisioner || claim.Spec.Selector != nil: // no provisioner takes a selector
		in.staticClaim(claim, class, pods)
	default:
		bad := in.badClass(claim, class)
		if !in.badSource(claim) && !bad {
			in.unprovisioned(claim, class, pods)
		}
	}
}

func (in *inquiry) noClass(claim *corev1.PersistentVolumeClaim) {
	classes, _ := in.classes()
	for _, class := range classes {
		if class.Annotations["storageclass.kubernetes.io/is-default-class"] == "true" {
			in.waiting("Claim %s is about to get the default class, %s.", claim.Name, class.Name)
			return
		}
	}
	details, _ := in.candidates(claim, true)
	in.add(Finding{
		Reason: NoDefaultClass, Cause: fmt.Sprintf("Claim %s names no class, and the cluster has no default one.",
			claim.Name), Details: details,
		Remedy:  "Give it a class, or mark one as the default. For this claim alone:",
		Command: in.kubectl(`patch pvc %s -p '{"spec":{"storageClassName":"%s"}}'`, claim.Name, in.suggestedClass()),
	})
}

func (in *inquiry) suggestedClass() string {
	const shipped = "localpath"
	classes, _ := in.classes()
	ours := where(classes, func(class *storagev1.StorageClass) bool { return class.Provisioner == volume.DriverName })
	if len(ours) == 0 || named(ours, shipped) != nil {
		return shipped
	}
	return ours[0].Name
}

// missingClass also serves static binding, for which a class need only be a name.
func (in *inquiry) missingClass(claim *corev1.PersistentVolumeClaim) {
	pvs, _ := in.pvs()
	for _, pv := range pvs {
		if pv.Spec.StorageClassName == className(claim) && pv.Annotations["pv.kubernetes.io/provisioned-by"] == "" {
			in.staticClaim(claim, nil, nil)
			return
		}
	}
	in.add(Finding{
		Reason: ClassMissing, Cause: fmt.Sprintf("Claim %s asks for class %s, which does not exist.", claim.Name,
			className(claim)),
		Remedy: fmt.Sprintf("Create that class, or delete the claim and make it again with one that exists, "+
			"such as %s.", in.suggestedClass()),
	})
}

func parseClass(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) (volume.Class, error) {
	parsed, err := volume.ParseClass(class.Parameters)
	if err == nil && volumeMode(claim.Spec.VolumeMode) == corev1.PersistentVolumeBlock {
		return parsed.WithAccess(true, "")
	}
	if err == nil {
		_, err = volume.ParseMountFlags(class.MountOptions)
	}
	return parsed, err
}

func (in *inquiry) badClass(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) bool {
	if class.Provisioner != volume.DriverName {
		return false
	}
	_, err := parseClass(claim, class)
	return err != nil && in.wrongClass(claim, err.Error())
}

func (in *inquiry) wrongClass(claim *corev1.PersistentVolumeClaim, why string) bool {
	return in.add(Finding{
		Reason: BadClass, Cause: fmt.Sprintf("Class %s cannot make a volume for claim %s.", className(claim),
			claim.Name), Details: []string{why},
		Remedy: "A class's parameters cannot be edited: delete the class and create it again, corrected. " +
			"The claim then binds by itself.",
	})
}

func waitsForPod(class *storagev1.StorageClass) bool {
	return class != nil && ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingWaitForFirstConsumer
}

// noPod says nothing if the pods could not be read.
func (in *inquiry) noPod(claim *corev1.PersistentVolumeClaim) {
	if _, known := in.pods(); !known {
		in.waiting("Claim %s binds once a pod that uses it is scheduled.", claim.Name)
		return
	}
	in.add(Finding{
		Reason: NoPod, Cause: fmt.Sprintf("No pod uses claim %s yet, and class %s waits for one to pick the node.",
			claim.Name, className(claim)),
		Remedy: "Nothing is wrong. Create a pod that mounts the claim, and it binds.",
	})
}

// unprovisioned follows a claim whose class and source are in order.
func (in *inquiry) unprovisioned(
	claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, pods []*corev1.Pod,
) {
	node, ours := claim.Annotations[pvinfo.SelectedNode], class.Provisioner == volume.DriverName
	switch {
	case node == "" && waitsForPod(class) && len(pods) == 0:
		in.noPod(claim)
	case ours && node == "" && in.noAllowedNode(claim, class):
	case ours && node != "" && in.selectedNodeFails(claim, node):
	case ours && node == "" && in.noRoom(claim, class, pods):
	case ours && in.noRoomTogether(claim, pods):
	case node == "" && waitsForPod(class) && in.unplaced(pods):
	case in.provisioningFailed(claim):
	case ours:
		in.waiting("The volume of claim %s is being made.", claim.Name)
	default:
		in.add(Finding{
			Reason: NotProvisioned, Cause: fmt.Sprintf("Claim %s waits for %s, the provisioner of class %s.",
				claim.Name, class.Provisioner, class.Name),
			Remedy: fmt.Sprintf("Check that it runs, or make the claim again with class %s.", in.suggestedClass()),
		})
	}
}

// outdated matches the provisioner's words for a class or a source that, having passed the checks before, has come
// since.
var outdated = regexp.MustCompile(`" not found$|is not Ready$|snapshot \S+ not bound$`)

func (in *inquiry) provisioningFailed(claim *corev1.PersistentVolumeClaim) bool {
	message := in.event(claim, "ProvisioningFailed")
	if message == "" || outdated.MatchString(message) {
		return false
	}
	return in.copyUnderWay(claim, message) || in.waitsForItsData(claim, message) || in.add(Finding{
		Reason: NotProvisioned, Cause: fmt.Sprintf("The volume of claim %s could not be made.", claim.Name),
		Details: quoted("The provisioner", message),
		Remedy:  "Mend what that names. It is tried again by itself.",
	})
}

// pendingByEvents is for a user who may not read classes.
func (in *inquiry) pendingByEvents(claim *corev1.PersistentVolumeClaim, pods []*corev1.Pod) {
	last := in.event(claim, "ProvisioningFailed", "WaitForFirstConsumer", "WaitForPodScheduled")
	switch {
	case strings.Contains(last, "storageclass.storage.k8s.io") && strings.Contains(last, "not found"):
		in.missingClass(claim)
	case strings.Contains(last, "class parameter"):
		in.wrongClass(claim, quoted("The provisioner", last)[0])
	case in.badSource(claim):
	case claim.Annotations[pvinfo.SelectedNode] == "" && len(pods) == 0 && strings.HasPrefix(last, "waiting for"):
		in.noPod(claim)
	case in.schedulerSeesNoRoom(claim, pods), in.noRoomTogether(claim, pods):
	case in.unplaced(pods), in.provisioningFailed(claim):
	default:
		in.waiting("Claim %s waits for its volume.", claim.Name)
	}
}

func (in *inquiry) waiting(format string, args ...any) {
	in.add(Finding{Reason: Waiting, Cause: fmt.Sprintf(format, args...), Remedy: "Wait a moment, and ask again."})
}

// waitsForItsData knows the provisioner's message for a claim that must not start empty.
func (in *inquiry) waitsForItsData(claim *corev1.PersistentVolumeClaim, message string) bool {
	return strings.Contains(message, volume.StartEmpty) && strings.Contains(message, "localpath recover") &&
		in.add(Finding{
			Reason: Recoverable,
			Cause: fmt.Sprintf("Claim %s waits, since a node has the data of an earlier claim of that name.",
				claim.Name),
			Details: quoted("The provisioner", message),
			Remedy:  "To give it that data:", Command: in.kubectl("localpath recover %s", claim.Name),
		})
}
