package explain

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
)

func (in *inquiry) pod(pod *corev1.Pod) {
	claims, known := in.claims()
	for _, name := range claimsOf(pod) {
		if claim := named(claims, name); claim != nil {
			in.claim(claim, []*corev1.Pod{pod})
			in.heldByOther(pod, claim)
		} else if known {
			in.claimMissingFor(pod, name)
		}
	}
	if pod.Status.Phase != corev1.PodPending || pod.DeletionTimestamp != nil || in.changingNodes() {
		return
	}
	in.pinned(pod)
	switch {
	case in.blocked(): // the others' messages would only repeat it
	case pod.Spec.NodeName == "":
		in.unplaced([]*corev1.Pod{pod})
	default:
		in.mountByEvents(pod)
	}
}

// holding is a bound claim whose PV ties a pod to some nodes.
type holding struct {
	claim string
	pv    *corev1.PersistentVolume
}

func (in *inquiry) heldBy(pod *corev1.Pod) (held []holding) {
	claims, _ := in.claims()
	for _, name := range claimsOf(pod) {
		if claim := named(claims, name); claim != nil && claim.Status.Phase == corev1.ClaimBound {
			pvs, _ := in.pvs()
			if pv := named(pvs, claim.Spec.VolumeName); pv != nil && pvinfo.Pinned(pv) {
				held = append(held, holding{name, pv})
			}
		}
	}
	return held
}

// pinned looks at the nodes to which a pod's volumes tie it.
func (in *inquiry) pinned(pod *corev1.Pod) bool {
	held := in.heldBy(pod)
	if len(held) == 0 {
		return in.apartByAnnotations(pod)
	}
	common, _ := in.nodes()
	var places []string
	for _, h := range held {
		allowed := in.nodesOf(h.pv)
		if len(allowed) == 0 {
			return false // the claim's own check reports that
		}
		common = where(common, func(node *corev1.Node) bool { return slices.Contains(allowed, node) })
		places = append(places, fmt.Sprintf("%s is on %s", h.claim, allowed[0].Name))
	}
	if len(common) == 0 {
		return in.claimsApart(pod, places, in.moveTogether(held))
	}
	found := false
	for _, h := range held {
		found = found || in.keptOff(pod, h.claim, h.pv)
	}
	return found
}

// apartByAnnotations is for a user who may not read PVs. It goes by where the claims were provisioned.
func (in *inquiry) apartByAnnotations(pod *corev1.Pod) bool {
	if !strings.Contains(schedulerMessage(pod), "affinity") {
		return false
	}
	claims, _ := in.claims()
	var places []string
	seen := map[string]bool{}
	for _, name := range claimsOf(pod) {
		if claim := named(claims, name); claim != nil && claim.Status.Phase == corev1.ClaimBound &&
			claim.Annotations[pvinfo.SelectedNode] != "" {
			seen[claim.Annotations[pvinfo.SelectedNode]] = true
			places = append(places, fmt.Sprintf("%s was made on %s", name, claim.Annotations[pvinfo.SelectedNode]))
		}
	}
	return len(seen) > 1 && in.claimsApart(pod, places, "")
}

func (in *inquiry) claimsApart(pod *corev1.Pod, places []string, move string) bool {
	f := Finding{
		Reason: ClaimsApart, Cause: fmt.Sprintf("The claims of pod %s are on different nodes, "+
			"and it can run on only one.", pod.Name), Details: places,
		Remedy: "Mount them in separate pods, or copy one's files into a new claim on the other's node.",
	}
	if move != "" {
		f.Remedy, f.Command = "Mount them in separate pods, or move one to the other's node:", move
	}
	return in.add(f)
}

// keptOff reports what bars a pod from the nodes of a PV, if each of them is barred.
func (in *inquiry) keptOff(pod *corev1.Pod, claim string, pv *corev1.PersistentVolume) bool {
	allowed := in.nodesOf(pv)
	if len(allowed) == 0 || slices.ContainsFunc(allowed, func(node *corev1.Node) bool {
		return len(obstacles(pod, node)) == 0
	}) {
		return false
	}
	for _, f := range obstacles(pod, allowed[0]) {
		if f.Reason != NodeNotReady {
			f.Cause = fmt.Sprintf("Pod %s must run on node %s, which has the data of claim %s, but %s.", pod.Name,
				allowed[0].Name, claim, f.Cause)
			if pvinfo.ID(pv) != "" {
				f.Details = []string{
					fmt.Sprintf("To run it elsewhere, move the data: `%s`",
						in.kubectl("localpath move %s --to %s", claim, in.otherNode(pod, allowed[0]))),
				}
			}
		}
		in.add(f)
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
		if slices.Contains([]string{
			corev1.TaintNodeUnschedulable, corev1.TaintNodeNotReady, corev1.TaintNodeUnreachable,
		}, taint.Key) {
			continue // told above
		}
		f := Finding{
			Reason: NodeTainted, Cause: "the pod does not tolerate its taint " + taint.ToString(),
			Remedy:  "Add that toleration to the pod, or lift the taint:",
			Command: fmt.Sprintf("kubectl taint node %s %s:%s-", node.Name, taint.Key, taint.Effect),
		}
		if strings.HasPrefix(taint.Key, "node.kubernetes.io/") {
			f.Remedy, f.Command = "Kubernetes lifts that taint once the node's condition "+
				"is mended:", "kubectl describe node "+node.Name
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

func (in *inquiry) heldByOther(pod *corev1.Pod, claim *corev1.PersistentVolumeClaim) {
	if pod.Status.Phase != corev1.PodPending || !slices.Contains(claim.Spec.AccessModes, corev1.ReadWriteOncePod) {
		return
	}
	for _, other := range in.users(claim.Name) {
		holds := other.Status.Phase == corev1.PodRunning || pod.Spec.NodeName == "" && other.Spec.NodeName != "" &&
			!schedule.Finished(other)
		if holds && other.Name != pod.Name {
			in.add(Finding{
				Reason: ClaimHeld, Cause: fmt.Sprintf("Claim %s is ReadWriteOncePod, and pod %s holds it, "+
					"so pod %s must wait.", claim.Name, other.Name, pod.Name),
				Remedy:  "Stop the first pod. A Deployment does so by itself under strategy Recreate.",
				Command: in.kubectl("delete pod %s", other.Name),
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

// unplaced explains the first of these pods that has no node.
func (in *inquiry) unplaced(pods []*corev1.Pod) bool {
	i := slices.IndexFunc(pods, func(pod *corev1.Pod) bool { return pod.Spec.NodeName == "" })
	if i < 0 {
		return false
	}
	pod, message := pods[i], schedulerMessage(pods[i])
	switch {
	case in.pinned(pod):
	case message == "":
		in.waiting("Pod %s waits for the scheduler.", pod.Name)
	default:
		f := Finding{
			Reason: NotScheduled, Cause: fmt.Sprintf("The scheduler has found no node for pod %s.", pod.Name),
			Details: quoted("It", message),
			Remedy:  "Mend what that names, in the pod or on a node.",
		}
		claims, _ := in.claims()
		for _, name := range claimsOf(pod) {
			if claim := named(claims, name); claim != nil && claim.Status.Phase == corev1.ClaimBound {
				f.Remedy = "A pod can run only where its volumes are. Mend what keeps it off that node, " +
					"or ask the cluster's administrator to."
				if node := claim.Annotations[pvinfo.SelectedNode]; node != "" {
					f.Details = append(f.Details, fmt.Sprintf("Claim %s was made on node %s", name, node))
				}
			}
		}
		in.add(f)
	}
	return true
}
