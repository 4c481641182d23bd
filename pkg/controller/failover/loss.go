package failover

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	deletedTimeout = time.Minute // for a Node to register again
	diskTimeout    = 2 * time.Minute
	// hearingTimeout is how long after a taint a primary that is still heard counts as running.
	hearingTimeout = 15 * time.Second
)

// verdict is what a volume's own state and policy say of a failover.
type verdict struct {
	cause      v1alpha1.FailoverCause // empty unless the volume is lost
	objection  string                 // what a person must settle
	wait       bool                   // for the standby to speak
	switchOver bool                   // its node still runs, so nothing need be lost
}

func (v verdict) acts() bool { return v.cause != "" && v.objection == "" && !v.wait }

// covered reports whether anything could take a volume's place.
func (v *subject) covered() bool {
	return v.inUse() && (v.current || v.policy.Standby > 0 || v.policy.OnNodeLoss != volume.Wait)
}

func (r *rescuer) losses(ctx context.Context, now *cluster) (tasks []task) {
	for _, v := range now.volumes {
		if !v.covered() {
			continue
		}
		switch verdict := r.judge(now, v); {
		case v.move != nil:
		case verdict.objection != "":
			r.notFailedOver(ctx, v, verdict.objection)
		case verdict.acts():
			tasks = append(tasks, task{v, verdict, r.failOver})
		}
	}
	return tasks
}

func (r *rescuer) notFailedOver(ctx context.Context, v *subject, why string) {
	r.warn(ctx, v, volume.EventNotFailedOver, fmt.Sprintf("The volume on node %s is not failed over: %s", v.node, why))
}

func command(v *subject, flags string) string {
	return fmt.Sprintf("`kubectl localpath failover %s -n %s%s`", v.claim.Name, v.claim.Namespace, flags)
}

// absence says in what way a volume is away and for how long, whatever its policy is.
func (r *rescuer) absence(now *cluster, v *subject) (v1alpha1.FailoverCause, time.Duration) {
	var notReady time.Duration
	if v.host != nil && !schedule.Ready(v.host) && !now.mostlyDown() {
		notReady = r.since(v.node, "not ready")
	}
	switch {
	case v.host == nil:
		return v1alpha1.CauseDeleted, r.since(v.node, "deleted")
	case schedule.OutOfService(v.host):
		return v1alpha1.CauseTainted, r.since(v.node, "tainted")
	case !schedule.Ready(v.host):
		return v1alpha1.CauseNotReady, notReady
	case now.lacksDisk(v.node, v.id.Disk()):
		return v1alpha1.CauseDiskLost, r.since(v.node, "without disk "+string(v.id.Disk()))
	}
	return "", 0
}

// mostlyDown reports whether so many nodes are not ready that the fault is likelier the control plane's.
func (c *cluster) mostlyDown() bool {
	balance := 0
	for _, node := range c.nodes {
		if schedule.Ready(node) {
			balance++
		} else if !schedule.OutOfService(node) {
			balance--
		}
	}
	return balance < 0
}

// cause is empty until a volume has been away for as long as its policy asks.
func (r *rescuer) cause(now *cluster, v *subject) v1alpha1.FailoverCause {
	if now.served(v) {
		return ""
	}
	cause, away := r.absence(now, v)
	after, whole := v.policy.NodeLossAfter, now.whole(v)
	var lost bool
	switch report, _ := now.report(v); {
	case cause == v1alpha1.CauseTainted:
		return cause
	case cause == v1alpha1.CauseNotReady && report.Expired && v.standby.Auto &&
		v.policy.Failover == volume.FailoverAuto && whole && away >= after:
		return v1alpha1.CauseSilent
	case cause == v1alpha1.CauseNotReady:
		lost = after > 0 && away >= after
	case cause == v1alpha1.CauseDeleted:
		lost = away >= max(deletedTimeout, after)
	case whole:
		lost = away >= diskTimeout
	default: // a disk that is offline may only need mounting, which a new machine's would not
		lost = away >= max(diskTimeout, after) &&
			(v.policy.OnNodeLoss != volume.Recreate || after > 0 || !now.hasOfflineDisk(v.node))
	}
	if !lost || time.Since(r.outage) < calmAfter {
		return ""
	}
	return cause
}

func (c *cluster) hasOfflineDisk(node string) bool {
	return slices.ContainsFunc(c.status(node).Disks, func(d v1alpha1.DiskStatus) bool {
		return d.State == nodeapi.DiskOffline
	})
}

func (r *rescuer) judge(now *cluster, v *subject) verdict {
	if cause := r.cause(now, v); cause != "" {
		return r.judgeFor(now, v, cause)
	}
	return verdict{}
}

func (r *rescuer) judgeFor(now *cluster, v *subject, cause v1alpha1.FailoverCause) verdict {
	result := verdict{cause: cause}
	report, reported := now.report(v)
	switch other := now.otherHolder(v); {
	case other != "":
		result.objection = fmt.Sprintf("its disk is online on node %s: see `kubectl localpath recover`", other)
	case v.assigned() && !reported && !now.gone(v.standby.Node):
		result.objection = fmt.Sprintf("node %s has not said whether its standby is whole", v.standby.Node)
	case !now.whole(v) && v.policy.OnNodeLoss == volume.Wait:
		result.objection = "it has no whole standby, and onNodeLoss is wait: for the choices see " +
			command(v, " --help")
	case v.policy.Failover == volume.FailoverManual && v.current:
		result.objection = "failover is manual: run " + command(v, "")
	case !now.whole(v):
	case cause == v1alpha1.CauseNotReady:
		// Under auto the standby has yet to be sure that the pods have stopped.
		if result.wait = v.standby.Auto; !result.wait {
			result.objection = "the node may still be running. If it is off, run " + command(v, "")
		}
	case !report.Quiet:
		result.switchOver = cause == v1alpha1.CauseTainted && r.since(v.node, "tainted") >= hearingTimeout &&
			schedule.Ready(now.nodes[v.standby.Node])
		result.wait = !result.switchOver
	case cause == v1alpha1.CauseSilent && !report.Expired:
		result.wait = true
	}
	return result
}

// otherHolder names another running node that has a volume's disk.
func (c *cluster) otherHolder(v *subject) string {
	for name := range c.drivers {
		if name != v.node && c.hasDisk(name, v.id.Disk()) && schedule.InService(c.nodes[name]) {
			return name
		}
	}
	return ""
}

// failOver gives the move for a lost volume and those that must go with it, if all of them allow one.
func (r *rescuer) failOver(ctx context.Context, now *cluster, v *subject) (*movestore.Spec, error) {
	verdict := r.judge(now, v)
	if !verdict.acts() {
		return nil, nil
	}
	if verdict.switchOver {
		pvs, err := now.survey.Together(v.pv.Name)
		if why := now.survey.ShareObstacle(pvs, v.standby.Node); why != "" {
			r.notFailedOver(ctx, v, placement.StandbyLacksShareError{Node: v.standby.Node, Why: why}.Error())
			return nil, nil
		}
		return &movestore.Spec{From: v.node, To: v.standby.Node, Volumes: pvs}, err
	}
	spec, err := now.survey.Failover(placement.FailoverRequest{
		Claim: claims.Key(v.claim), Cause: verdict.cause, Preference: now.preference(v),
		Standbys: func(node, pv string) (v1alpha1.StandbyReport, bool) {
			report, found := now.status(node).Standbys[pv]
			return report, found
		},
	})
	if errors.As(err, new(placement.MovingError)) {
		return nil, err
	}
	if err != nil {
		r.notFailedOver(ctx, v, err.Error())
		return nil, nil
	}
	switch objection, wait := r.checkGroup(now, v, spec); {
	case objection != "":
		r.notFailedOver(ctx, v, objection)
	case !wait:
		return &spec, nil
	}
	return nil, nil
}

// checkGroup asks each volume of a failover, since only one of them has set it off.
func (r *rescuer) checkGroup(now *cluster, v *subject, spec movestore.Spec) (objection string, wait bool) {
	group := now.subjects(spec.Volumes)
	promotes := slices.ContainsFunc(group, now.whole)
	for _, member := range group {
		verdict := r.judgeFor(now, member, spec.Failover)
		report, _ := now.report(member)
		switch content := spec.Contents[member.pv.Name]; {
		case !verdict.acts() || verdict.switchOver:
			return verdict.objection, true
		case content == v1alpha1.ContentStandby && report.LossSeconds > *spec.MaxLossSeconds:
			return fmt.Sprintf("the standby lacks the last %s, and maxDataLoss is %s. To accept that, run %s",
				time.Duration(report.LossSeconds)*time.Second, time.Duration(*spec.MaxLossSeconds)*time.Second,
				command(v, " --force")), true
		case r.cause(now, member) != "":
		case promotes && content != v1alpha1.ContentBackup, spec.Failover == v1alpha1.CauseSilent:
			// It follows a standby, but not before its own nodeLossAfter.
			if _, away := r.absence(now, member); !now.served(member) && away < member.policy.NodeLossAfter {
				return "", true
			}
		default:
			return fmt.Sprintf("claim %s of its pod would have to go along, and does not count as lost. "+
				"To go ahead, run %s", member.claim.Name, command(v, "")), true
		}
	}
	if !empties(spec) {
		return "", false
	}
	if r.settling(now, v) {
		return "", true
	}
	if objection = now.replicaObjection(group); objection != "" {
		objection += ". To go ahead, run " + command(v, "")
	}
	return objection, false
}
