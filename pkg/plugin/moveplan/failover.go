package moveplan

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// awaitedAnnotation marks the moves of the failover command, which deletes each once it has told of its success. So a
// command that is cut off and run again does not switch back.
const awaitedAnnotation = volume.DriverName + "/awaited"

// FailoverRequest asks for a claim to be served from another node.
type FailoverRequest struct {
	Claim volume.Claim
	From  v1alpha1.Content // for volumes with no whole standby; it may be empty
	Force bool
}

// Failover is one move: a switch-over if the volume is served, and otherwise a failover proper.
type Failover struct {
	Step *placement.Step
	// Summary is the move, or for one that has not begun, what is known of it beforehand.
	Summary movestore.Summary
	// LossKnown is false while the standby hears the volume's node.
	LossKnown bool

	spec movestore.Spec
}

// failoverPlanner is all that a Failover is made from.
type failoverPlanner struct {
	FailoverRequest
	cluster inventory.Cluster
	objects placement.Objects
	reports map[string]map[string]v1alpha1.StandbyReport // by node and PV

	pv   *corev1.PersistentVolume
	node *corev1.Node // nil if it was deleted
	name string       // of that node
}

// PlanFailover changes nothing. What needs --force, or cannot move, is a Refused step and no error.
func PlanFailover(ctx context.Context, c inventory.Cluster, r FailoverRequest) (_ *Failover, err error) {
	p := &failoverPlanner{FailoverRequest: r, cluster: c}
	if err := p.read(ctx); err != nil {
		return nil, err
	}
	last, err := p.findVolume()
	if err != nil {
		return nil, err
	}
	if last != nil && !last.Ended() {
		return begun(*last), nil
	}
	served, silence := p.isServed(ctx)
	switch {
	case errors.Is(silence, nodeexec.ErrForbidden) || ctx.Err() != nil:
		return nil, errors.Join(silence, ctx.Err())
	case !served:
		return p.failover(ctx, silence == nil)
	case last != nil && last.Moved && last.To == p.name:
		m, err := c.API.Moves().Get(ctx, last.Name)
		if kube.IgnoreNotFound(err) != nil {
			return nil, err
		}
		if err == nil && m.Annotations[awaitedAnnotation] != "" {
			return begun(*last), nil
		}
	}
	return p.switchOver(ctx)
}

func begun(m movestore.Summary) *Failover { return &Failover{Step: placement.Of(m), Summary: m} }

// Begin asks for the move of a Planned step.
func (f *Failover) Begin(ctx context.Context, c inventory.Cluster) error {
	name, err := c.Moves().Begin(ctx, f.spec)
	if err != nil {
		return err
	}
	f.Step.State, f.Step.Move = placement.Moving, name
	return c.API.Moves().Annotate(ctx, name, awaitedAnnotation, "true")
}

func (p *failoverPlanner) read(ctx context.Context) (err error) {
	if p.objects, err = read(ctx, p.cluster); err != nil {
		return err
	}
	all, err := kube.ListAll(ctx, p.cluster.API.LocalPathNodes())
	if err != nil {
		return err
	}
	p.reports = map[string]map[string]v1alpha1.StandbyReport{}
	for _, node := range all.Items {
		p.reports[node.Name] = node.Status.Standbys
	}
	return nil
}

// findVolume also gives the volume's move that is under way, during which it may have no PV, or else its last.
func (p *failoverPlanner) findVolume() (last *movestore.Summary, _ error) {
	i := slices.IndexFunc(p.objects.PVCs, func(claim corev1.PersistentVolumeClaim) bool {
		return claim.Namespace == p.Claim.Namespace && claim.Name == p.Claim.Name
	})
	if i < 0 {
		return nil, fmt.Errorf("namespace %s has no claim %q: name another namespace with -n",
			p.Claim.Namespace, p.Claim.Name)
	}
	name := p.objects.PVCs[i].Spec.VolumeName
	for i, m := range p.objects.Moves {
		if slices.Contains(m.PVs, name) {
			if last = &p.objects.Moves[i]; !m.Ended() {
				return last, nil
			}
		}
	}
	i = slices.IndexFunc(p.objects.PVs, func(pv corev1.PersistentVolume) bool { return pv.Name == name })
	if i < 0 || pvinfo.ID(&p.objects.PVs[i]) == "" {
		return nil, fmt.Errorf("claim %s has no volume of %s: see `%s`", p.Claim, volume.DriverName,
			p.command("explain"))
	}
	if p.pv = &p.objects.PVs[i]; pvinfo.Shared(p.pv) {
		return nil, fmt.Errorf("%w. If one is stuck on a lost node, delete that Node or taint it out of service",
			placement.SharedError("claim "+p.Claim.String()))
	}
	p.node, p.name = pvinfo.NewIndex(p.objects.Nodes).Node(p.pv)
	return last, nil
}

func (p *failoverPlanner) command(name string) string {
	return fmt.Sprintf("kubectl localpath %s %s -n %s", name, p.Claim.Name, p.Claim.Namespace)
}

// isServed gives false and no error only if the node itself says that it cannot serve the volume.
func (p *failoverPlanner) isServed(ctx context.Context) (served bool, silence error) {
	if !schedule.Ready(p.node) {
		return false, errors.New("it is not Ready")
	}
	held, err := nodes{p.cluster}.Volumes(ctx, p.name)
	return slices.ContainsFunc(held.Volumes, func(v nodeapi.Volume) bool {
		return v.ID == pvinfo.ID(p.pv) && v.Problem == ""
	}), err
}

func (p *failoverPlanner) report(node, pv string) (v1alpha1.StandbyReport, bool) {
	report, found := p.reports[node][pv]
	return report, found
}

func (p *failoverPlanner) switchOver(ctx context.Context) (*Failover, error) {
	a, current := pvinfo.Assignment(p.pv)
	report, _ := p.report(a.Node, p.pv.Name)
	switch {
	case p.From != "":
		return nil, fmt.Errorf("node %s serves claim %s, and --from would give up its data: run `%s` to take that "+
			"along, or `%s` to go back to a backup", p.name, p.Claim, p.command("move"), p.command("restore"))
	case !current || !report.Whole || report.Token != a.Token:
		return nil, fmt.Errorf("claim %s has no whole standby, and node %s serves it: run `%s`, which loses nothing, "+
			"or see `%s`", p.Claim, p.name, p.command("move"), p.command("explain"))
	}
	plan, err := placement.Make(ctx, p.objects, nodes{p.cluster},
		placement.Request{Claims: []volume.Claim{p.Claim}, To: a.Node, Force: p.Force})
	if err != nil {
		return nil, err
	}
	if len(plan.Steps) != 1 {
		return nil, fmt.Errorf("the claims of its pods are on several nodes, or moving: run `%s --to %s`",
			p.command("move"), a.Node)
	}
	return &Failover{Step: plan.Steps[0], spec: plan.Steps[0].Spec(0)}, nil
}

func (p *failoverPlanner) failover(ctx context.Context, diskLost bool) (*Failover, error) {
	spec, err := placement.Failover(p.objects, placement.FailoverRequest{
		Claim: p.Claim, Cause: v1alpha1.CauseRequested, Fallback: p.From, Standbys: p.report, WithoutShares: p.Force,
	})
	lacking, lacks := errors.AsType[placement.NoContentError](err)
	switch content := spec.Contents[p.pv.Name]; {
	case lacks:
		return nil, p.noStandby(lacking.Volume.String())
	case errors.As(err, new(placement.StandbyLacksShareError)):
		return nil, fmt.Errorf("claim %s cannot fail over: %w. Or pass --force, and then run `%s`", p.Claim, err,
			p.command("move"))
	case err != nil:
		return nil, fmt.Errorf("claim %s cannot fail over: %w", p.Claim, err)
	case content != v1alpha1.ContentStandby && p.From == "":
		return nil, p.noStandby(p.Claim.String())
	}
	f := &Failover{spec: spec, Summary: movestore.Summary{From: spec.From, To: spec.To, Failover: spec.Failover}}
	for _, pv := range spec.Volumes {
		f.Summary.PVs, f.Summary.Claims = append(f.Summary.PVs, pv.Name), append(f.Summary.Claims, pvinfo.Claim(pv))
		f.Summary.Contents = append(f.Summary.Contents, spec.Contents[pv.Name])
	}
	if p.From != "" && !slices.Contains(f.Summary.Contents, p.From) {
		return nil, fmt.Errorf("claim %s has a whole standby on node %s: leave out --from", p.Claim, spec.To)
	}
	f.Step = placement.Of(f.Summary)
	f.Step.State = placement.Planned
	expired := p.weighStandbys(ctx, f)
	if p.Force {
		f.spec.MaxLossSeconds = nil
		if why := placement.NewSurvey(p.objects).ShareObstacle(spec.Volumes, spec.To); why != "" {
			f.Step.Warnings = append(f.Step.Warnings, "node "+spec.To+": "+why)
		}
	} else {
		p.refuseUnforced(f, diskLost || expired || schedule.Gone(p.node))
	}
	return f, nil
}

func (p *failoverPlanner) noStandby(what string) error {
	return fmt.Errorf("%s has no whole standby. Bring node %s or its disk back, or choose what takes its place:\n"+
		"  %s --from backup   # its last backup\n  %[3]s --from empty    # an empty volume",
		what, p.name, p.command("failover"))
}

// weighStandbys notes the oldest instant and the greatest loss. It reports whether every volume's permit has run out.
func (p *failoverPlanner) weighStandbys(ctx context.Context, f *Failover) (expired bool) {
	s, heard := &f.Summary, false
	expired = true
	for i, pv := range s.PVs {
		if s.Contents[i] != v1alpha1.ContentStandby {
			expired = false
			continue
		}
		report, _ := p.report(s.To, pv)
		instant := report.Instant.Time
		if !report.Quiet {
			held, _ := nodes{p.cluster}.Volumes(ctx, s.To) // without an answer the instant is told at the end
			if whole := inventory.WholeCopy(held, report.Source); whole != nil {
				instant = whole.Instant
			}
		}
		if s.Instant.IsZero() || !instant.IsZero() && instant.Before(s.Instant) {
			s.Instant = instant
		}
		s.LossSeconds = max(s.LossSeconds, report.LossSeconds)
		expired, heard = expired && report.Expired, heard || !report.Quiet
	}
	if f.LossKnown = !heard; heard {
		f.Step.Warnings = append(f.Step.Warnings,
			fmt.Sprintf("node %s still hears node %s, and the failover waits until it does not", s.To, s.From))
	}
	return expired
}

func (p *failoverPlanner) refuseUnforced(f *Failover, stopped bool) {
	step := f.Step
	if !stopped {
		state := "is not Ready"
		if schedule.Ready(p.node) {
			state = "does not answer"
		}
		step.Reasons = append(step.Reasons, fmt.Sprintf("node %s %s, and its pods may still be writing: "+
			"be sure that the machine is off, and then pass --force", p.name, state))
	}
	if limit := f.spec.MaxLossSeconds; limit != nil && f.Summary.LossSeconds > *limit {
		step.Reasons = append(step.Reasons, fmt.Sprintf("%v of writes would be lost, and maxDataLoss is %v: "+
			"pass --force to accept that", time.Duration(f.Summary.LossSeconds)*time.Second,
			time.Duration(*limit)*time.Second))
	}
	if len(step.Reasons) > 0 {
		step.State = placement.Refused
	}
}
