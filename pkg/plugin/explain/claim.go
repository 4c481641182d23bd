package explain

import (
	"fmt"
	"regexp"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const noProvisioner = "kubernetes.io/no-provisioner"

// claim looks at a claim as these pods need it.
func (e *explainer) claim(claim *corev1.PersistentVolumeClaim, pods []*corev1.Pod) {
	if claim.DeletionTimestamp != nil {
		e.terminatingClaim(claim)
	}
	switch {
	case e.claimInCopy(claim):
	case claim.Status.Phase == corev1.ClaimBound:
		e.boundClaim(claim, pods)
		e.sharedOnNodes(claim, pods)
	case claim.DeletionTimestamp != nil:
	case claim.Status.Phase == corev1.ClaimLost:
		e.lostClaim(claim)
	case claim.Spec.VolumeName != "":
		e.namedPV(claim)
	default:
		e.pendingClaim(claim, where(pods, func(pod *corev1.Pod) bool { return !schedule.Finished(pod) }))
	}
}

func (e *explainer) pendingClaim(claim *corev1.PersistentVolumeClaim, pods []*corev1.Pod) {
	name := claims.ClassName(claim)
	if claims.Class(claim) == nil {
		e.noClass(claim)
		return
	}
	if name == "" {
		e.staticClaim(claim, nil, pods)
		return
	}
	classes, known := e.classes()
	class := named(classes, name)
	switch {
	case !known:
		e.pendingByEvents(claim, pods)
	case class == nil:
		e.missingClass(claim)
	case class.Provisioner == noProvisioner || claim.Spec.Selector != nil: // no provisioner takes a selector
		e.staticClaim(claim, class, pods)
	default:
		bad := e.badClass(claim, class)
		if !e.badSource(claim) && !bad {
			e.unprovisioned(claim, class, pods)
		}
	}
}

func (e *explainer) noClass(claim *corev1.PersistentVolumeClaim) {
	classes, _ := e.classes()
	for _, class := range classes {
		if class.Annotations["storageclass.kubernetes.io/is-default-class"] == "true" {
			e.waiting("Claim %s is about to get the default class, %s.", claim.Name, class.Name)
			return
		}
	}
	details, _, _ := e.candidates(claim, true)
	e.add(Finding{
		Reason: NoDefaultClass, Cause: fmt.Sprintf("Claim %s names no class, and the cluster has no default one.",
			claim.Name), Details: details,
		Remedy:  "Give it a class, or mark one as the default. For this claim alone:",
		Command: e.kubectl(`patch pvc %s -p '{"spec":{"storageClassName":"%s"}}'`, claim.Name, e.suggestedClass()),
	})
}

func (e *explainer) suggestedClass() string {
	const shipped = "localpath"
	classes, _ := e.classes()
	ours := where(classes, func(class *storagev1.StorageClass) bool { return class.Provisioner == volume.DriverName })
	if len(ours) == 0 || named(ours, shipped) != nil {
		return shipped
	}
	return ours[0].Name
}

// missingClass also serves static binding, for which a class need only be a name.
func (e *explainer) missingClass(claim *corev1.PersistentVolumeClaim) {
	pvs, _ := e.pvs()
	for _, pv := range pvs {
		if pv.Spec.StorageClassName == claims.ClassName(claim) &&
			pv.Annotations["pv.kubernetes.io/provisioned-by"] == "" {
			e.staticClaim(claim, nil, nil)
			return
		}
	}
	e.add(Finding{
		Reason: ClassMissing, Cause: fmt.Sprintf("Claim %s asks for class %s, which does not exist.", claim.Name,
			claims.ClassName(claim)),
		Remedy: fmt.Sprintf("Create that class, or delete the claim and make it again with one that exists, "+
			"such as %s.", e.suggestedClass()),
	})
}

func parseClass(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) (volume.Class, error) {
	parsed, err := volume.ParseClass(class.Parameters)
	if err == nil && claims.IsBlock(claim) {
		return parsed.WithAccess(true, "")
	}
	if err == nil {
		_, err = volume.ParseMountFlags(class.MountOptions)
	}
	return parsed, err
}

func (e *explainer) badClass(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) bool {
	if class.Provisioner != volume.DriverName {
		return false
	}
	parsed, err := parseClass(claim, class)
	if err == nil && e.classShare(class) != "" {
		err = parsed.CheckShared()
	}
	return err != nil && e.wrongClass(claim, err.Error())
}

func (e *explainer) wrongClass(claim *corev1.PersistentVolumeClaim, why string) bool {
	return e.add(Finding{
		Reason: BadClass, Cause: fmt.Sprintf("Class %s cannot make a volume for claim %s.", claims.ClassName(claim),
			claim.Name), Details: []string{why},
		Remedy: "A class's parameters cannot be edited: delete the class and create it again, corrected. " +
			"The claim then binds by itself.",
	})
}

func waitsForPod(class *storagev1.StorageClass) bool {
	return class != nil && ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingWaitForFirstConsumer
}

// noPod says nothing if the pods could not be read.
func (e *explainer) noPod(claim *corev1.PersistentVolumeClaim) {
	if _, known := e.pods(); !known {
		e.waiting("Claim %s binds once a pod that uses it is scheduled.", claim.Name)
		return
	}
	e.add(Finding{
		Reason: NoPod, Cause: fmt.Sprintf("No pod uses claim %s yet, and class %s waits for one to pick the node.",
			claim.Name, claims.ClassName(claim)),
		Remedy: "Nothing is wrong. Create a pod that mounts the claim, and it binds.",
	})
}

// unprovisioned follows a claim whose class and source are in order.
func (e *explainer) unprovisioned(
	claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, pods []*corev1.Pod,
) {
	node, ours := claim.Annotations[pvinfo.SelectedNode], class.Provisioner == volume.DriverName
	shared := e.classShare(class) != ""
	switch {
	case node == "" && waitsForPod(class) && len(pods) == 0:
		e.noPod(claim)
	case ours && node == "" && e.noAllowedNode(claim, class):
	case ours && node != "" && e.selectedNodeFails(claim, node):
	case shared && e.noShare(claim, class, pods):
	case ours && !shared && node == "" && e.noRoom(claim, class, pods):
	case ours && e.noRoomTogether(claim, pods):
	case node == "" && waitsForPod(class) && e.unscheduled(pods):
	case e.provisioningFailed(claim):
	case ours:
		e.waiting("The volume of claim %s is being made.", claim.Name)
	default:
		e.add(Finding{
			Reason: NotProvisioned, Cause: fmt.Sprintf("Claim %s waits for %s, the provisioner of class %s.",
				claim.Name, class.Provisioner, class.Name),
			Remedy: fmt.Sprintf("Check that it runs, or make the claim again with class %s.", e.suggestedClass()),
		})
	}
}

// outdated matches the provisioner's complaints about a missing class or source. The checks before have found both,
// so such an event is old.
var outdated = regexp.MustCompile(`" not found$|is not Ready$|snapshot \S+ not bound$`)

// missingSecret matches a complaint that looks like those, and is about a Secret that the class names.
var missingSecret = regexp.MustCompile(`(?i)\bsecrets? \S+ not found$`)

func (e *explainer) provisioningFailed(claim *corev1.PersistentVolumeClaim) bool {
	message := e.event(claim, "ProvisioningFailed")
	if message == "" || outdated.MatchString(message) && !missingSecret.MatchString(message) {
		return false
	}
	return e.copyUnderWay(claim, message) || e.waitsForBackup(claim, message) || e.waitsForKeptData(claim, message) ||
		e.addFailure(NotProvisioned, "The provisioner", message, "The volume of claim %s could not be made.",
			claim.Name)
}

// pendingByEvents is for a user who may not read classes.
func (e *explainer) pendingByEvents(claim *corev1.PersistentVolumeClaim, pods []*corev1.Pod) {
	last := e.event(claim, "ProvisioningFailed", "WaitForFirstConsumer", "WaitForPodScheduled")
	switch {
	case strings.Contains(last, "storageclass.storage.k8s.io") && strings.Contains(last, "not found"):
		e.missingClass(claim)
	case strings.Contains(last, "class parameter"):
		e.wrongClass(claim, quoted("The provisioner", last)[0])
	case e.badSource(claim):
	case claim.Annotations[pvinfo.SelectedNode] == "" && len(pods) == 0 && strings.HasPrefix(last, "waiting for"):
		e.noPod(claim)
	case e.schedulerSeesNoRoom(claim, pods), e.noRoomTogether(claim, pods):
	case e.unscheduled(pods), e.provisioningFailed(claim):
	default:
		e.waiting("Claim %s waits for its volume.", claim.Name)
	}
}

// waitsForKeptData knows the provisioner's message for a claim that must not start empty.
func (e *explainer) waitsForKeptData(claim *corev1.PersistentVolumeClaim, message string) bool {
	return strings.Contains(message, volume.StartEmpty) && strings.Contains(message, claims.DataIsKept) &&
		e.add(Finding{
			Reason: Recoverable,
			Cause: fmt.Sprintf("Claim %s waits, since a node has the data of an earlier claim of that name.",
				claim.Name),
			Details: quoted("The provisioner", message),
			Remedy:  "To give it that data:", Command: e.kubectl("localpath recover %s", claim.Name),
		})
}
