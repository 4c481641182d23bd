package explain

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// loss is a claim whose node, or disk, does not serve it.
type loss struct {
	claim   *corev1.PersistentVolumeClaim
	from    string
	node    *corev1.Node // nil if it was deleted
	policy  volume.Protection
	standby inventory.Standby
}

// isCertain reports whether the node is known to be off, or runs and has said that it lacks the volume.
func (l loss) isCertain() bool {
	return schedule.Gone(l.node) || schedule.Ready(l.node)
}

func (l loss) lost() time.Duration { return time.Duration(l.standby.Report.LossSeconds) * time.Second }

func (e *explainer) protection(claim *corev1.PersistentVolumeClaim) volume.Protection {
	classes, _ := e.classes()
	if class := named(classes, claims.ClassName(claim)); class != nil {
		return volume.ProtectionOf(class.Parameters, claim.Annotations)
	}
	return volume.ProtectionOf(nil, claim.Annotations)
}

// claimIn gives nil for a chain with no claim.
func (e *explainer) claimIn(chain *Chain) *corev1.PersistentVolumeClaim {
	all, _ := e.claims()
	return named(all, chain.Claim)
}

func (e *explainer) lossOf(pv *corev1.PersistentVolume, chain *Chain) (_ loss, ours bool) {
	claim := e.claimIn(chain)
	if claim == nil || claim.DeletionTimestamp != nil || pvinfo.ID(pv) == "" {
		return loss{}, false
	}
	nodes, _ := e.nodes()
	standby, err := e.StandbyOf(e.ctx, pv)
	return loss{claim, chain.Node, named(nodes, chain.Node), e.protection(claim), standby}, e.readable("standbys", err)
}

func (e *explainer) canPromote(s inventory.Standby) bool {
	nodes, _ := e.nodes()
	return s.Report.Whole && schedule.Ready(named(nodes, s.Node))
}

// nodeLost says why a whole standby has not taken over. Without one it adds the other choices to a finding.
func (e *explainer) nodeLost(pv *corev1.PersistentVolume, chain *Chain, f Finding) bool {
	l, ours := e.lossOf(pv, chain)
	switch {
	case !ours:
	case e.canPromote(l.standby):
		f = e.notFailedOver(l)
	default:
		f.Details = append(f.Details, e.choices(l)...)
	}
	return e.add(f)
}

// diskLost adds to the last finding, if that is of a volume which its running node lacks.
func (e *explainer) diskLost(pv *corev1.PersistentVolume, chain *Chain) {
	last := &e.report.Findings[len(e.report.Findings)-1]
	if last.Reason != DiskOffline && last.Reason != DataMissing {
		return
	}
	if l, ours := e.lossOf(pv, chain); ours && e.canPromote(l.standby) {
		last.Remedy = "Put it back, and all goes on. Do not delete the claim, since its standby would go too."
		last.Command = ""
		e.add(e.notFailedOver(l))
	}
}

func (e *explainer) failoverCommand(l loss, flags string, force bool) string {
	if force {
		flags += " --force"
	}
	return e.kubectl("localpath failover %s%s", l.claim.Name, flags)
}

func taintCommand(node string) string {
	return fmt.Sprintf("kubectl taint node %s %s=nodeshutdown:NoExecute", node, corev1.TaintNodeOutOfService)
}

// choices are for a claim with no standby to promote.
func (e *explainer) choices(l loss) []string {
	name, once := l.claim.Name, ""
	if !l.isCertain() {
		once = ", once you are sure that the machine is off"
	}
	standby := fmt.Sprintf("Claim %s has no whole standby", name)
	switch {
	case l.standby.Report.Whole:
		standby = fmt.Sprintf("Claim %s has a whole standby on node %s, which is not ready either", name,
			l.standby.Node)
	case l.standby.AgeSeconds == 0:
		standby += ". To have one in future: `" + e.annotate(name, "standby=1m") + "`"
	}
	action := fmt.Sprintf("Its onNodeLoss is %s, which acts", l.policy.OnNodeLoss)
	switch {
	case l.policy.OnNodeLoss == volume.Wait:
		action = "Its onNodeLoss is wait. With restore or recreate, one of those happens by itself: `" +
			e.annotate(name, "onNodeLoss=restore") + "`"
	case l.isCertain():
		action += " by itself, one replica at a time"
	case l.policy.NodeLossAfter > 0:
		action += fmt.Sprintf(" once the node has not been ready for %v", l.policy.NodeLossAfter)
	default:
		action += " once the node is deleted, or after `" + taintCommand(l.from) + "`"
	}
	return slices.Concat([]string{
		standby,
		"To go on from its last backup" + once + ": `" + e.failoverCommand(l, " --from backup", !l.isCertain()) + "`",
		"To go on with an empty volume" + once + ": `" + e.failoverCommand(l, " --from empty", !l.isCertain()) + "`",
		action,
	}, e.controllerSays(l))
}

func (e *explainer) annotate(claim, setting string) string {
	return e.kubectl("annotate pvc %s %s/%s --overwrite", claim, volume.DriverName, setting)
}

func (e *explainer) controllerSays(l loss) []string {
	details := quoted("The controller", e.event(l.claim, volume.EventNotFailedOver))
	if l.policy.Problem != nil {
		details = append(details, "Its settings have a mistake: "+l.policy.Problem.Error())
	}
	return details
}

func (e *explainer) notFailedOver(l loss) Finding {
	report := l.standby.Report
	stopped := l.isCertain() || report.Expired
	// A claim that only goes along with its pod's others sets no limit.
	tooOld := (l.policy.Standby > 0 || l.policy.MaxDataLoss > 0) && l.lost() > l.policy.MaxDataLoss
	f := Finding{Reason: NotFailedOver, Command: e.failoverCommand(l, "", tooOld || !stopped)}
	if report.Quiet {
		f.Details = []string{fmt.Sprintf("The copy is as of %s, and lacks the last %v of writes",
			report.Instant.UTC().Format(time.RFC3339), l.lost())}
	}
	sure := ""
	if !stopped {
		sure = "Be sure that the machine is off. "
	}
	var why string
	switch {
	case !report.Quiet:
		why = "that still hears node " + l.from
		f.Remedy = "The machine runs, and its pods may too. Mend it, or turn it off. See what ails it:"
		if f.Command = "kubectl describe node " + l.from; l.node == nil {
			f.Remedy, f.Command = "The machine runs. Let it join the cluster again, or turn it off.", ""
		}
	case tooOld:
		why = fmt.Sprintf("the copy is older than its maxDataLoss, %v", l.policy.MaxDataLoss)
		f.Remedy = "Bring the volume back, and nothing is lost. " + sure + "To accept the loss:"
	case l.policy.Failover == volume.FailoverManual:
		why, f.Remedy = "its failover is manual", sure+"To put the standby in service:"
	case !l.isCertain() && !l.standby.Auto:
		why = "node " + l.from + " is only not ready, and may still be writing"
		f.Details = append(f.Details, "To need no person in future: `"+e.annotate(l.claim.Name, "failover=auto")+"`")
		f.Remedy = "If the node comes back, all goes on. If you are sure that the machine is off, say so:"
		f.Command = taintCommand(l.from)
	case !stopped:
		why = fmt.Sprintf("node %s must first be silent for %v", l.from, v1alpha1.ExpiredAfter)
		f.Remedy = "It then fails over by itself. If you are sure that the machine is off, say so:"
		f.Command = taintCommand(l.from)
	case !l.isCertain() && l.policy.NodeLossAfter > 0:
		why = fmt.Sprintf("its nodeLossAfter is %v", l.policy.NodeLossAfter)
		f.Remedy = "It fails over by itself once the node has not been ready for that long. To do it now:"
	default:
		why, f.Remedy = "the driver's controller has not begun that yet", "It should do so by itself. To do it now:"
	}
	f.Cause = fmt.Sprintf("Node %s does not serve claim %s, and its standby on node %s has not taken over: %s.",
		l.from, l.claim.Name, l.standby.Node, why)
	f.Details = append(f.Details, e.controllerSays(l)...)
	if l.standby.Auto && !l.isCertain() && report.Expired {
		f.Details = append(f.Details, "If that node runs and is only cut off, it has frozen the claim's pods")
	}
	return f
}

func failingOver(pv string, m movestore.Summary) Finding {
	return Finding{
		Reason: FailingOver, Cause: fmt.Sprintf("PV %s is failing over from node %s to node %s.", pv, m.From, m.To),
		Details: []string{fmt.Sprintf("%s, whose cause is %s, is %s", m.Name, m.Failover, m.Doing())},
		Remedy:  "Let it end. Its claim is Lost for some seconds: do not delete it.",
	}
}
