package explain

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
)

func (e *explainer) terminatingClaim(claim *corev1.PersistentVolumeClaim) {
	// Any pod that was given a node holds the claim, also one that has finished.
	holders := podNames(where(e.users(claim.Name), func(pod *corev1.Pod) bool { return pod.Spec.NodeName != "" }))
	others := where(claim.Finalizers, func(name string) bool { return name != "kubernetes.io/pvc-protection" })
	switch {
	case len(holders) > 0:
		e.add(Finding{
			Reason: ClaimInUse, Cause: fmt.Sprintf("Claim %s is being deleted, but pod %s still uses it.", claim.Name,
				strings.Join(holders, " and pod ")),
			Remedy:  "The claim goes with its last pod. That cannot be called off, so first copy out what you need.",
			Command: e.kubectl("delete pod %s", strings.Join(holders, " ")),
		})
	case len(others) > 0:
		e.add(Finding{
			Reason: Finalizer, Cause: fmt.Sprintf("Claim %s is being deleted, and waits for the finalizer %s.",
				claim.Name, strings.Join(others, " and ")),
			Remedy: "Let the controller that set it finish. Remove it by hand only if that controller is gone.",
		})
	default:
		e.waiting("Claim %s is being deleted, and goes once no pod uses it.", claim.Name)
	}
}

func (e *explainer) pv(pv *corev1.PersistentVolume) {
	if (pv.Status.Phase != corev1.VolumeBound || pv.DeletionTimestamp != nil) && e.pvInCopy(pv) {
		return
	}
	if pv.Status.Phase != corev1.VolumeBound {
		e.unboundPV(pv)
		return
	}
	claims, _ := e.claims()
	claim := named(claims, pvinfo.Claim(pv).Name)
	if pv.DeletionTimestamp != nil {
		e.add(Finding{
			Reason: ClaimInUse, Cause: fmt.Sprintf("PV %s is being deleted, but is still bound to claim %s.", pv.Name,
				pvinfo.Claim(pv)),
			Remedy:  "It serves the claim until that is deleted, and goes then:",
			Command: e.kubectl("delete pvc %s", pvinfo.Claim(pv).Name),
		})
	}
	if claim != nil && claim.Spec.VolumeName == pv.Name {
		e.claimAndPods(claim)
	} else {
		e.unboundPV(pv)
	}
}

func (e *explainer) unboundPV(pv *corev1.PersistentVolume) {
	chain := Chain{Mounts: []Mount{}, Class: pvClass(pv), Volume: pv.Name, Size: pv.Spec.Capacity.Storage().Value()}
	released := pv.Status.Phase == corev1.VolumeReleased || pv.Status.Phase == corev1.VolumeFailed
	broken := e.follow(pv, &chain, Finding{
		Remedy: "Only that node can serve or erase it, and does so if it comes back. If it is gone for good, " +
			"drop the PV:",
		// Under Retain, any node's provisioner takes its finalizer off.
		Command: fmt.Sprintf(`kubectl patch pv %s -p '{"spec":{"persistentVolumeReclaimPolicy":"Retain"}}' && `+
			`kubectl delete pv %[1]s`, pv.Name),
	})
	e.report.Volumes = append(e.report.Volumes, chain)
	switch {
	case broken || !released:
	case pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain:
		if e.keptByCopy(pv) {
			return
		}
		f := Finding{
			Reason: Released, Cause: fmt.Sprintf("Claim %s was deleted, and PV %s keeps its data under policy Retain.",
				pvinfo.Claim(pv), pv.Name),
			Remedy: "To let another claim bind it, remove its spec.claimRef.",
		}
		if pvinfo.ID(pv) != "" {
			f.Remedy = "Set its policy to Delete to be rid of it, or give it to a claim:"
			f.Command = e.kubectl("localpath rebind %s %s", pv.Name, pvinfo.Claim(pv).Name)
		}
		e.add(f)
	case e.stillMounted(&chain):
	default:
		if message := e.event(pv, "VolumeFailedDelete"); message != "" {
			e.addFailure(DeleteFailed, "The provisioner", message, "The data of PV %s could not be deleted.", pv.Name)
		} else {
			e.waiting("PV %s is being deleted.", pv.Name)
		}
	}
}
