package explain

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
)

// nodesOf lists the nodes that have a PV's data. It is empty also when the nodes cannot be read.
func (in *inquiry) nodesOf(pv *corev1.PersistentVolume) []*corev1.Node {
	all, _ := in.nodes()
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
	return Finding{
		Reason: NodeNotReady, Cause: fmt.Sprintf("Node %s is not ready, and its volumes are on no other node.",
			node.Name),
		Details: []string{
			"If its disk is in another node now, `kubectl localpath recover` binds its claims there",
			"If it is gone for good, `kubectl localpath forget " + node.Name + "` frees them",
		},
		Remedy:  "Bring the node back, and all goes on by itself. See what ails it:",
		Command: "kubectl describe node " + node.Name,
	}
}

// nodeDown takes nil for a node that could not be read.
func (in *inquiry) nodeDown(node *corev1.Node) bool {
	return node != nil && !schedule.Ready(node) && in.add(notReady(node))
}

// driverDown goes by the status of the driver's pod.
func (in *inquiry) driverDown(node string) bool {
	drivers, err := in.Nodes.Drivers(in.ctx)
	if !in.readable("the driver's pods", err) || nodeexec.Runs(drivers[node]) {
		return false
	}
	pod := drivers[node]
	if pod == nil {
		return in.add(Finding{
			Reason: DriverNotRunning, Cause: fmt.Sprintf("The driver is not running on node %s: it has no pod there.",
				node),
			Remedy:  "Check that its DaemonSet is installed, and that its nodeSelector and affinity take in that node:",
			Command: "kubectl describe daemonset -n " + nodeexec.Namespace,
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
	return in.add(f)
}

func driverNotRunning(node string, details ...string) Finding {
	return Finding{
		Reason: DriverNotRunning, Cause: fmt.Sprintf("The driver is not running on node %s.", node), Details: details,
		Remedy:  "Get its pod running, and all goes on by itself. See how it is:",
		Command: fmt.Sprintf("kubectl get pods -n %s --field-selector spec.nodeName=%s", nodeexec.Namespace, node),
	}
}
