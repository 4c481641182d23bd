package explain

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
)

func (e *explainer) pod(pod *corev1.Pod) {
	claims, known := e.claims()
	for _, name := range claimsOf(pod) {
		if claim := named(claims, name); claim != nil {
			e.claim(claim, []*corev1.Pod{pod})
			e.heldByOther(pod, claim)
		} else if known {
			e.claimMissingFor(pod, name)
		}
	}
	if pod.Status.Phase != corev1.PodPending || pod.DeletionTimestamp != nil || e.changingNodes() {
		return
	}
	e.pinned(pod)
	switch {
	case e.blocked(): // the others' messages would only repeat it
	case pod.Spec.NodeName == "":
		e.unscheduled([]*corev1.Pod{pod})
	default:
		e.mountByEvents(pod)
	}
}

// pinnedClaim is a bound claim whose PV ties a pod to some nodes.
type pinnedClaim struct {
	claim string
	pv    *corev1.PersistentVolume
}

func (e *explainer) pinnedClaims(pod *corev1.Pod) (held []pinnedClaim) {
	for _, claim := range e.boundClaims(pod) {
		pvs, _ := e.pvs()
		if pv := named(pvs, claim.Spec.VolumeName); pv != nil && pvinfo.Pinned(pv) {
			held = append(held, pinnedClaim{claim.Name, pv})
		}
	}
	return held
}

// pinned looks at the nodes to which a pod's volumes tie it.
func (e *explainer) pinned(pod *corev1.Pod) bool {
	held := e.pinnedClaims(pod)
	if len(held) == 0 {
		return e.apartByAnnotations(pod)
	}
	common, _ := e.nodes()
	var places []string
	for _, h := range held {
		allowed := e.nodesOf(h.pv)
		if len(allowed) == 0 {
			return false // the claim's own check reports that
		}
		common = where(common, func(node *corev1.Node) bool { return slices.Contains(allowed, node) })
		places = append(places, fmt.Sprintf("%s is on %s", h.claim, allowed[0].Name))
	}
	if len(common) == 0 {
		return e.claimsApart(pod, places, e.moveTogether(held))
	}
	return slices.ContainsFunc(held, func(h pinnedClaim) bool { return e.barredFromPV(pod, h.claim, h.pv) })
}

// apartByAnnotations is for a user who may not read PVs. It goes by where the claims were provisioned.
func (e *explainer) apartByAnnotations(pod *corev1.Pod) bool {
	if !strings.Contains(schedulerMessage(pod), "affinity") {
		return false
	}
	var places []string
	seen := map[string]bool{}
	for _, claim := range e.tyingClaims(pod) {
		if node := claim.Annotations[pvinfo.SelectedNode]; node != "" {
			seen[node] = true
			places = append(places, fmt.Sprintf("%s was made on %s", claim.Name, node))
		}
	}
	return len(seen) > 1 && e.claimsApart(pod, places, "")
}

func (e *explainer) claimsApart(pod *corev1.Pod, places []string, move string) bool {
	f := Finding{
		Reason: ClaimsApart, Cause: fmt.Sprintf("The claims of pod %s are on different nodes, "+
			"and it can run on only one.", pod.Name), Details: places,
		Remedy: "Mount them in separate pods, or copy one's files into a new claim on the other's node.",
	}
	if move != "" {
		f.Remedy, f.Command = "Mount them in separate pods, or move one to the other's node:", move
	}
	return e.add(f)
}

// barredFromPV reports what bars a pod from the nodes of a PV, if each of them is barred.
func (e *explainer) barredFromPV(pod *corev1.Pod, claim string, pv *corev1.PersistentVolume) bool {
	allowed := e.nodesOf(pv)
	isOpen := func(node *corev1.Node) bool { return len(obstacles(pod, node)) == 0 }
	if len(allowed) == 0 || slices.ContainsFunc(allowed, isOpen) {
		return false
	}
	for _, f := range obstacles(pod, allowed[0]) {
		if f.Reason != NodeNotReady {
			f.Cause = fmt.Sprintf("Pod %s must run on node %s, which has the data of claim %s, but %s.", pod.Name,
				allowed[0].Name, claim, f.Cause)
			if pvinfo.ID(pv) != "" {
				move := e.kubectl("localpath move %s --to %s", claim, e.otherNode(pod, allowed[0]))
				f.Details = []string{"To run it elsewhere, move the data: `" + move + "`"}
			}
			if pvinfo.ID(pv) != "" && f.Reason == NodeCordoned {
				f.Details = append(f.Details, e.onDrain(claim)...)
			}
		}
		e.add(f)
	}
	return true
}

// obstacles lists what keeps a pod off a node. Each cause but NodeNotReady's is a clause about the node.
func obstacles(pod *corev1.Pod, node *corev1.Node) (found []Finding) {
	if !schedule.Ready(node) {
		found = append(found, notReady(node))
	}
	if assigned := pod.Spec.NodeName; assigned != "" {
		if assigned != node.Name {
			found = append(found, Finding{
				Reason: NodeExcluded, Cause: "its nodeName is " + assigned,
				Remedy: "Make the pod again without nodeName, and it goes to its data.",
			})
		}
		return found
	}
	if schedule.CordonBars(pod, node) {
		found = append(found, Finding{
			Reason: NodeCordoned, Cause: "that node is cordoned", Remedy: "When the work on the node is done:",
			Command: "kubectl uncordon " + node.Name,
		})
	}
	for _, taint := range schedule.BarringTaints(pod, node) {
		switch taint.Key {
		case corev1.TaintNodeUnschedulable, corev1.TaintNodeNotReady, corev1.TaintNodeUnreachable:
			continue // told above
		}
		f := Finding{
			Reason: NodeTainted, Cause: "the pod does not tolerate its taint " + taint.ToString(),
			Remedy:  "Add that toleration to the pod, or lift the taint:",
			Command: fmt.Sprintf("kubectl taint node %s %s:%s-", node.Name, taint.Key, taint.Effect),
		}
		if strings.HasPrefix(taint.Key, "node.kubernetes.io/") {
			f.Remedy = "Kubernetes lifts that taint once the node's condition is mended:"
			f.Command = "kubectl describe node " + node.Name
		}
		found = append(found, f)
	}
	if rule := schedule.ExcludingRule(pod, node); rule != "" {
		found = append(found, Finding{
			Reason: NodeExcluded, Cause: "the pod's own " + rule + " excludes that node",
			Remedy: "Change the pod to allow that node, or label the node to match.",
		})
	}
	return found
}

func (e *explainer) heldByOther(pod *corev1.Pod, claim *corev1.PersistentVolumeClaim) {
	if pod.Status.Phase != corev1.PodPending || !slices.Contains(claim.Spec.AccessModes, corev1.ReadWriteOncePod) {
		return
	}
	for _, other := range e.users(claim.Name) {
		holds := other.Status.Phase == corev1.PodRunning || pod.Spec.NodeName == "" && other.Spec.NodeName != "" &&
			!schedule.Finished(other)
		if holds && other.Name != pod.Name {
			e.add(Finding{
				Reason: ClaimHeld, Cause: fmt.Sprintf("Claim %s is ReadWriteOncePod, and pod %s holds it, "+
					"so pod %s must wait.", claim.Name, other.Name, pod.Name),
				Remedy:  "Stop the first pod. A Deployment does so by itself under strategy Recreate.",
				Command: e.kubectl("delete pod %s", other.Name),
			})
		}
	}
}

func schedulerMessage(pod *corev1.Pod) string {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodScheduled && condition.Status == corev1.ConditionFalse {
			message, _, _ := strings.Cut(condition.Message, " preemption:")
			return strings.TrimSuffix(message, " no new claims to deallocate,") // of devices, not volumes
		}
	}
	return ""
}

// unscheduled explains the first of these pods that has no node.
func (e *explainer) unscheduled(pods []*corev1.Pod) bool {
	i := slices.IndexFunc(pods, func(pod *corev1.Pod) bool { return pod.Spec.NodeName == "" })
	if i < 0 {
		return false
	}
	pod, message := pods[i], schedulerMessage(pods[i])
	switch {
	case e.pinned(pod):
	case message == "":
		e.waiting("Pod %s waits for the scheduler.", pod.Name)
	default:
		f := Finding{
			Reason: NotScheduled, Cause: fmt.Sprintf("The scheduler has found no node for pod %s.", pod.Name),
			Details: quoted("It", message),
			Remedy:  "Mend what that names, in the pod or on a node.",
		}
		for _, claim := range e.tyingClaims(pod) {
			f.Remedy = "A pod can run only where its volumes are. Mend what keeps it off that node, " +
				"or ask the cluster's administrator to."
			if node := claim.Annotations[pvinfo.SelectedNode]; node != "" {
				f.Details = append(f.Details, fmt.Sprintf("Claim %s was made on node %s", claim.Name, node))
			}
		}
		e.add(f)
	}
	return true
}
