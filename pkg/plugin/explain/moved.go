package explain

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// moves gives none to a user who may not read PVs. Such a user is unlikely to be allowed to read moves.
func (e *explainer) moves() []movestore.Summary {
	moves, tried := e.cache["moves"].([]movestore.Summary)
	if _, known := e.pvs(); known && !tried {
		var err error
		moves, err = movestore.New(e.API, v1alpha1.Namespace).List(e.ctx)
		e.readable("moves", err)
		e.cache["moves"] = moves
	}
	return moves
}

func (e *explainer) beingMoved(pv string) bool {
	for _, m := range e.moves() {
		if m.Ended() || !slices.Contains(m.PVs, pv) {
			continue
		}
		if m.Failover != "" {
			return e.add(failingOver(pv, m))
		}
		f := Finding{
			Reason: Moving, Cause: fmt.Sprintf("PV %s is being moved from node %s to node %s.", pv, m.From, m.To),
			Details: []string{fmt.Sprintf("%s is in phase %s", m.Name, strings.ToLower(string(m.Phase)))},
			Remedy: "Let it end. Near the end its pods stop, and its claim is Lost for some seconds: " +
				"do not delete it.",
		}
		if m.Phase == v1alpha1.MoveCommitted {
			f.Details = append(f.Details, fmt.Sprintf("Node %s keeps its copy until the new one is in service", m.From))
		}
		if m.Waiting != "" {
			f.Details = append(f.Details, "It is waiting "+m.Waiting)
		}
		if m.Reason != "" {
			f.Details = append(f.Details, "It is being rolled back: "+m.Reason)
		}
		return e.add(f)
	}
	return false
}

// changingNodes reports whether a volume was found to be leaving its node, or to have a standby that waits to take
// over, so that no more need be said of that node.
func (e *explainer) changingNodes() bool {
	return slices.ContainsFunc(e.report.Findings, func(f Finding) bool {
		return slices.Contains([]Reason{Moving, DiskMoved, FailingOver, NotFailedOver}, f.Reason)
	})
}

func (e *explainer) lostClaim(claim *corev1.PersistentVolumeClaim) {
	if !e.beingMoved(claim.Spec.VolumeName) && !e.stoppedByEvents(claim) {
		e.add(Finding{
			Reason: PVMissing, Cause: fmt.Sprintf("Claim %s has lost its PV, %s.", claim.Name, claim.Spec.VolumeName),
			Remedy: "During a move, a recovery or an adoption this passes by itself. Otherwise keep the claim: " +
				"if a node still has the data, this binds it again:",
			Command: e.kubectl("localpath recover %s", claim.Name),
		})
	}
}

// findNodeWith finds a volume on the nodes that are Ready.
func (e *explainer) findNodeWith(wanted func(node string, v nodeapi.Volume) bool) (node string) {
	all, _ := e.nodes()
	var names []string
	for _, node := range all {
		if schedule.Ready(node) && node.Labels[volume.TopologyKey] != "" {
			names = append(names, node.Name)
		}
	}
	askNodes[nodeapi.Inventory](e, "volumes", names...)
	for _, name := range names {
		held, _ := askNode[nodeapi.Inventory](e, "volumes", name) // one that does not answer shows nothing
		if slices.ContainsFunc(held.Volumes, func(v nodeapi.Volume) bool { return wanted(name, v) }) {
			return name
		}
	}
	return ""
}

func (e *explainer) diskMoved(id volume.ID, chain *Chain) bool {
	if id == "" {
		return false
	}
	node := e.findNodeWith(func(node string, v nodeapi.Volume) bool { return v.ID == id && node != chain.Node })
	return node != "" && e.add(Finding{
		Reason: DiskMoved, Cause: fmt.Sprintf("PV %s names node %s, but its disk is now in node %s.", chain.Volume,
			chain.Node, node),
		Remedy:  "Bind that disk's volumes where they are now. Their claims stay:",
		Command: "kubectl localpath recover --node " + node,
	})
}

// recoverable looks for the data of a claim that does not exist.
func (e *explainer) recoverable(claim string) bool {
	pvs, known := e.pvs()
	if !known {
		return false
	}
	node := e.findNodeWith(func(_ string, v nodeapi.Volume) bool {
		return v.Claim == volume.Claim{Namespace: e.namespace, Name: claim} && named(pvs, v.Name) == nil
	})
	if node == "" {
		return e.recoverableFromShare(claim, pvs)
	}
	return e.add(Finding{
		Reason: Recoverable, Cause: fmt.Sprintf("There is no claim %s, but node %s has the data of one.", claim, node),
		Remedy:  "A new claim would start empty. To make it again with that data:",
		Command: e.kubectl("localpath recover %s", claim),
	})
}

func recoverOrForget(node string) Finding {
	return Finding{
		Details: []string{"If its disk survives, attach that to any node and run `kubectl localpath recover`"},
		Remedy: "If the node comes back under that name with its disk, all goes on. If it is gone for good, " +
			"free all that it has stranded, to start empty:",
		Command: "kubectl localpath forget " + node,
	}
}

// moveTogether is the command that brings one of a pod's claims to the node of its first.
func (e *explainer) moveTogether(held []pinnedClaim) string {
	to := e.nodesOf(held[0].pv)[0]
	for _, h := range held[1:] {
		if pvinfo.ID(h.pv) != "" && !slices.Contains(e.nodesOf(h.pv), to) {
			return e.kubectl("localpath move %s --to %s", h.claim, to.Name)
		}
	}
	return ""
}

// otherNode suggests where a pod's data could go.
func (e *explainer) otherNode(pod *corev1.Pod, from *corev1.Node) string {
	all, _ := e.nodes()
	for _, node := range all {
		if node != from && node.Labels[volume.TopologyKey] != "" && len(obstacles(pod, node)) == 0 &&
			!e.lacksShare(pod, node.Name) {
			return node.Name
		}
	}
	return "NODE"
}
