package explain

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
)

const rescheduled = "Once a pod waits for it, it is scheduled again by itself, within two minutes."

// selectedNodeFails says why the node that a pending claim was sent to makes no volume.
func (in *inquiry) selectedNodeFails(claim *corev1.PersistentVolumeClaim, name string) bool {
	sentTo := func(reason Reason, state string) bool {
		return in.add(Finding{
			Reason: reason, Cause: fmt.Sprintf("Claim %s was sent to node %s, which is %s.", claim.Name, name, state),
			Remedy:  rescheduled + " To let another node be picked now:",
			Command: in.kubectl("annotate pvc %s %s-", claim.Name, pvinfo.SelectedNode),
		})
	}
	all, known := in.nodes()
	switch node := named(all, name); {
	case known && node == nil:
		return sentTo(NodeGone, "not in the cluster")
	case known && !schedule.Ready(node):
		return sentTo(NodeNotReady, "not ready")
	}
	before := len(in.report.Findings)
	down := in.driverDown(name)
	for i := before; i < len(in.report.Findings); i++ {
		f := &in.report.Findings[i]
		f.Details = append(f.Details, fmt.Sprintf("Claim %s was sent there. %s", claim.Name, rescheduled))
	}
	return down
}

func (in *inquiry) noAllowedNode(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) bool {
	all, known := in.nodes()
	allowed := slices.ContainsFunc(all, func(node *corev1.Node) bool {
		_, allowed := claims.AllowedTerm(class, node)
		return allowed
	})
	return known && !allowed && len(class.AllowedTopologies) > 0 && in.add(Finding{
		Reason: BadClass,
		Cause: fmt.Sprintf("Claim %s has no node: the allowedTopologies of class %s match none.", claim.Name,
			class.Name),
		Remedy:  "Give a node the labels that they name, and the claim binds by itself. See which those are:",
		Command: "kubectl describe storageclass " + class.Name,
	})
}
