package explain

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// selinux comes last, and looks at each claim that the report has followed.
func (e *explainer) selinux() {
	for _, chain := range e.report.Volumes {
		if len(chain.Mounts) == 0 {
			continue
		}
		claims, _ := e.claims()
		if claim := named(claims, chain.Claim); claim != nil {
			pods := where(e.users(claim.Name), func(pod *corev1.Pod) bool {
				return pod.Status.Phase == corev1.PodRunning || pod.Status.Phase == corev1.PodPending
			})
			e.levelsDiffer(claim, pods)
			e.relabelFailed(claim, pods)
		}
	}
}

// levelsDiffer goes by the node's event, since only the node knows whether its runtime uses SELinux.
func (e *explainer) levelsDiffer(claim *corev1.PersistentVolumeClaim, pods []*corev1.Pod) {
	if len(pods) < 2 {
		return
	}
	level := pvinfo.SELinuxLevel(pods[0])
	differ := slices.ContainsFunc(pods, func(pod *corev1.Pod) bool { return pvinfo.SELinuxLevel(pod) != level })
	if (level != "" && !differ) || e.event(claim, volume.EventSELinuxConflict) == "" {
		return
	}
	e.add(Finding{
		Reason: SELinuxConflict,
		Cause: fmt.Sprintf("pods %s share claim %s with different SELinux levels, so a container that starts "+
			"shuts the others out for a moment", strings.Join(podNames(pods), ", "), claim.Name),
		Remedy: "Give these pods the same spec.securityContext.seLinuxOptions.level, such as s0:c100,c200.",
	})
}

func (e *explainer) relabelFailed(claim *corev1.PersistentVolumeClaim, pods []*corev1.Pod) {
	if message := e.event(claim, volume.EventRelabelFailed); message != "" {
		e.add(Finding{
			Reason: RelabelFailed, Cause: fmt.Sprintf("claim %s could not be given an SELinux label for its pods",
				claim.Name),
			Details: quoted("the driver", message), Remedy: "Mend what the driver names, and restart a pod.",
		})
	}
	for _, pod := range pods {
		for _, container := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
			if waiting := container.State.Waiting; waiting != nil &&
				cannotRelabel(waiting.Message, claim.Spec.VolumeName) {
				e.add(Finding{
					Reason: RelabelFailed,
					Cause: fmt.Sprintf("the runtime cannot relabel read-only claim %s for pod %s",
						claim.Name, pod.Name),
					Details: quoted("the runtime", waiting.Message),
					Remedy: "Set readOnly: true beside claimName in the pod's volumes. " +
						"The driver then labels the volume.",
				})
			}
		}
	}
}

// cannotRelabel knows the words of containerd and of CRI-O.
func cannotRelabel(message, pv string) bool {
	return strings.Contains(message, "relabel") && strings.Contains(message, "read-only file system") &&
		strings.Contains(message, "/"+pv+"/")
}
