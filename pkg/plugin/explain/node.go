package explain

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
)

// nodesOf lists the nodes that have a PV's data. It is empty also when the nodes cannot be read.
func (e *explainer) nodesOf(pv *corev1.PersistentVolume) []*corev1.Node {
	all, _ := e.nodes()
	return where(all, func(node *corev1.Node) bool {
		if pvinfo.ID(pv) != "" {
			if found, _ := pvinfo.NewIndex([]corev1.Node{*node}).Node(pv); found != nil {
				return true
			}
		}
		return pvinfo.Allows(pv, node)
	})
}

func notReady(node *corev1.Node) Finding {
	state := "is not ready"
	if schedule.OutOfService(node) {
		state = "is tainted out of service"
	}
	return Finding{
		Reason: NodeNotReady, Cause: fmt.Sprintf("Node %s %s, and its volumes are on no other node.", node.Name, state),
		Details: []string{
			"If its disk is in another node now, `kubectl localpath recover` binds its claims there",
			"If it is gone for good, `kubectl localpath forget " + node.Name + "` frees them",
		},
		Remedy:  "Bring the node back, and all goes on by itself. See what ails it:",
		Command: "kubectl describe node " + node.Name,
	}
}

// driverDown checks the status of the driver's pod on a node.
func (e *explainer) driverDown(node string) bool {
	drivers, err := e.Nodes.Drivers(e.ctx)
	if !e.readable("the driver's pods", err) || nodeexec.IsRunning(drivers[node]) {
		return false
	}
	pod := drivers[node]
	if pod == nil {
		return e.add(Finding{
			Reason: DriverNotRunning, Cause: fmt.Sprintf("The driver is not running on node %s: it has no pod there.",
				node),
			Remedy:  "Check that its DaemonSet is installed, and that its nodeSelector and affinity take in that node:",
			Command: "kubectl describe daemonset -n " + v1alpha1.Namespace,
		})
	}
	f := driverNotRunning(node, fmt.Sprintf("Its pod %s is %s", pod.Name, pod.Status.Phase))
	for _, container := range pod.Status.ContainerStatuses {
		if waiting := container.State.Waiting; waiting != nil && container.Name == nodeexec.Container {
			f.Details = []string{fmt.Sprintf("Its pod %s is in %s", pod.Name, waiting.Reason)}
		}
	}
	for _, container := range pod.Status.InitContainerStatuses {
		if waiting := container.State.Waiting; waiting != nil {
			f.Details = []string{fmt.Sprintf("Its pod %s is in Init:%s", pod.Name, waiting.Reason)}
		}
	}
	return e.add(f)
}

func driverNotRunning(node string, details ...string) Finding {
	return Finding{
		Reason: DriverNotRunning, Cause: fmt.Sprintf("The driver is not running on node %s.", node), Details: details,
		Remedy:  "Get its pod running, and all goes on by itself. See how it is:",
		Command: fmt.Sprintf("kubectl get pods -n %s --field-selector spec.nodeName=%s", v1alpha1.Namespace, node),
	}
}

const rescheduled = "Once a pod waits for it, it is scheduled again by itself, within two minutes."

// selectedNodeFails says why the node that a pending claim was sent to makes no volume.
func (e *explainer) selectedNodeFails(claim *corev1.PersistentVolumeClaim, name string) bool {
	sentTo := func(reason Reason, state string) bool {
		return e.add(Finding{
			Reason: reason, Cause: fmt.Sprintf("Claim %s was sent to node %s, which is %s.", claim.Name, name, state),
			Remedy:  rescheduled + " To let another node be picked now:",
			Command: e.kubectl("annotate pvc %s %s-", claim.Name, pvinfo.SelectedNode),
		})
	}
	all, known := e.nodes()
	switch node := named(all, name); {
	case known && node == nil:
		return sentTo(NodeGone, "not in the cluster")
	case known && !schedule.Ready(node):
		return sentTo(NodeNotReady, "not ready")
	}
	before := len(e.report.Findings)
	down := e.driverDown(name)
	for i := before; i < len(e.report.Findings); i++ {
		f := &e.report.Findings[i]
		f.Details = append(f.Details, fmt.Sprintf("Claim %s was sent there. %s", claim.Name, rescheduled))
	}
	return down
}

func (e *explainer) noAllowedNode(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) bool {
	all, known := e.nodes()
	allowed := slices.ContainsFunc(all, func(node *corev1.Node) bool {
		_, allowed := claims.AllowedTerm(class, node)
		return allowed
	})
	return known && !allowed && len(class.AllowedTopologies) > 0 && e.add(Finding{
		Reason: BadClass,
		Cause: fmt.Sprintf("Claim %s has no node: the allowedTopologies of class %s match none.", claim.Name,
			class.Name),
		Remedy:  "Give a node the labels that they name, and the claim binds by itself. See which those are:",
		Command: "kubectl describe storageclass " + class.Name,
	})
}
