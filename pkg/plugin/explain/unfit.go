package explain

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
)

func (in *inquiry) reportUnfit(claim *corev1.PersistentVolumeClaim, details []string) bool {
	return in.add(Finding{
		Reason: DiskUnfit, Cause: fmt.Sprintf("No node that could serve claim %s has a disk that is fit for it.",
			claim.Name),
		Details: details, Remedy: "Mend what that names, and the claim binds by itself. See all the disks:",
		Command: "kubectl localpath disks",
	})
}

// unfitByEvents is for a user who may not ask the nodes.
func (in *inquiry) unfitByEvents(claim *corev1.PersistentVolumeClaim) bool {
	message := in.event(claim, string(DiskUnfit))
	return message != "" && in.reportUnfit(claim, quoted("A node", message))
}

func dataAtRisk(chain *Chain, why string) Finding {
	return Finding{
		Reason: DataAtRisk, Cause: fmt.Sprintf("The data of PV %s is at risk on node %s.", chain.Volume, chain.Node),
		Details: quoted("The node", why),
		Remedy: "Mend what that names. If the disk is in memory, " +
			"first save the data with `kubectl localpath export` or `move`.",
	}
}

// riskByEvents is for a user who may not ask the node.
func (in *inquiry) riskByEvents(claim *corev1.PersistentVolumeClaim, chain *Chain) {
	if message := in.event(claim, string(DataAtRisk)); message != "" {
		in.add(dataAtRisk(chain, message))
	}
}

// blocked reports whether something has been found that keeps a pod from running.
func (in *inquiry) blocked() bool {
	return slices.ContainsFunc(in.report.Findings, func(f Finding) bool { return f.Reason != DataAtRisk })
}
