package plugin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/moveplan"
)

func (a *app) failoverCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "failover CLAIM [--from backup|empty]",
		Short: "Serve a claim from its standby, on another node",
		Long: `Serve a claim from its standby, on another node. It keeps its name, and its pod's other claims go along.

While its node serves it, this is a switch-over that loses nothing. Otherwise what was written after the standby's
instant is lost. If the old node returns, its copy goes to the trash.

A node that is only NotReady may still be running. Be sure that the machine is off, and then pass --force.

The cluster carries it out, so it goes on if this command ends. Run the same command again to follow it.`,
		Example: `  # See what would be lost, and do it
  kubectl localpath failover data-db-0 --dry-run
  kubectl localpath failover data-db-0

  # Its node is off, and it has no standby
  kubectl localpath failover data-db-0 --from backup --force`,
		Args:              takes(1, 1, "one claim"),
		ValidArgsFunction: a.completeInTurn(a.claimNames),
	}
	var request moveplan.FailoverRequest
	cmd.Flags().Var((*contentFlag)(&request.From), "from",
		"For a claim with no whole standby: backup for its last backup, or empty")
	cmd.Flags().BoolVar(&request.Force, "force", false, "Vouch that a silent node is off, accept a loss above "+
		"maxDataLoss or a standby's node without the pod's share, "+
		"and in a switch-over stop pods that nothing would make again")
	completeFlag(cmd, "from", cobra.FixedCompletions([]string{"backup", "empty"}, cobra.ShellCompDirectiveNoFileComp))
	a.addNodeTimeout(cmd)
	a.addPlanFlags(cmd)
	cmd.RunE = a.run(func(ctx context.Context, args []string) error {
		request.Claim = a.namedClaim(args[0])
		return a.failover(ctx, request)
	})
	return cmd
}

// contentFlag is the value of --from.
type contentFlag v1alpha1.Content

func (c *contentFlag) String() string { return strings.ToLower(string(*c)) }
func (c *contentFlag) Type() string   { return "source" }

func (c *contentFlag) Set(text string) error {
	for _, content := range []v1alpha1.Content{v1alpha1.ContentBackup, v1alpha1.ContentEmpty} {
		if strings.EqualFold(text, string(content)) {
			*c = contentFlag(content)
			return nil
		}
	}
	return errors.New("use backup or empty, or leave it out for the standby")
}

func (a *app) failover(ctx context.Context, request moveplan.FailoverRequest) error {
	plan, err := asking(a, func() (*moveplan.Failover, error) { return moveplan.PlanFailover(ctx, a.cluster, request) })
	if err != nil {
		return err
	}
	r, step := &moveRun{app: a, moves: a.cluster.Moves()}, plan.Step
	r.remember(step, plan.Summary)
	r.noteFailover(plan)
	goOn := !a.dryRun
	switch {
	case step.State == placement.Refused:
		goOn, err = false, errors.New("nothing was changed")
	case step.State == placement.Planned && (a.dryRun || slices.Contains(plan.Summary.Contents, v1alpha1.ContentEmpty)):
		if goOn, err = r.confirmUnchanged(ctx, request, plan); err != nil {
			return err
		}
	}
	if goOn {
		err = r.carryOutFailover(ctx, plan)
	}
	return errors.Join(err, r.report([]*placement.Step{step}, nil, func() {}))
}

// confirmUnchanged plans again after a question, during which the node may have come back.
func (r *moveRun) confirmUnchanged(
	ctx context.Context, request moveplan.FailoverRequest, plan *moveplan.Failover,
) (bool, error) {
	if goOn, err := r.confirm(ctx, "Start empty?"); !goOn || r.yes {
		return goOn, err
	}
	now, err := moveplan.PlanFailover(ctx, r.cluster, request)
	if err == nil && (now.Step.State != placement.Planned || !slices.Equal(now.Summary.PVs, plan.Summary.PVs) ||
		!slices.Equal(now.Summary.Contents, plan.Summary.Contents)) {
		err = errors.New("nothing was changed, since the plan no longer holds: run this again")
	}
	return err == nil, err
}

func (r *moveRun) carryOutFailover(ctx context.Context, plan *moveplan.Failover) (err error) {
	step := plan.Step
	if step.State == placement.Planned {
		// An interrupt must not leave it unknown whether the move began.
		begin, stop := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
		defer stop()
		err = plan.Begin(begin, r.cluster)
	}
	if err == nil {
		err = r.follow(ctx, step)
	}
	switch {
	case step.State == placement.Moving:
		r.note("It goes on without this command. To turn it back: kubectl localpath move --cancel %s", step.Move)
	case step.State == placement.Moved:
		_ = r.moves.DeleteEnded(ctx, step.Move) // otherwise the controller does
	case err == nil:
		err = fmt.Errorf("left on the old node: %s", volumesOf(step))
	}
	return err
}

func (r *moveRun) noteFailover(plan *moveplan.Failover) {
	step, s := plan.Step, plan.Summary
	if s.Failover == "" || step.Move != "" {
		if step.State == placement.Planned {
			r.note("Node %s serves it, so this is a switch-over, and nothing is lost.", step.From)
		}
		r.noteStep(step)
		return
	}
	if step.State == placement.Refused {
		r.note("Cannot fail over %s from %s to %s without --force.", volumesOf(step), step.From, step.To)
	} else {
		r.note("Will fail over %s from %s to %s.", volumesOf(step), step.From, step.To)
	}
	for i, v := range step.Volumes {
		r.note("  %s gets %s.", v, contentWords[s.Contents[i]])
	}
	if loss := describeLoss(s, plan.LossKnown); loss != "" {
		r.note("  %s", loss)
	}
	for _, warning := range step.Warnings {
		r.note("  warning: %s", warning)
	}
	for _, reason := range step.Reasons {
		r.note("  %s", reason)
	}
}

var contentWords = map[v1alpha1.Content]string{
	v1alpha1.ContentStandby: "its standby", v1alpha1.ContentBackup: "its last backup",
	v1alpha1.ContentEmpty: "an empty volume, with none of its files",
}

// describeLoss is empty while a failover's instant is not known, and for empty volumes.
func describeLoss(s movestore.Summary, lossKnown bool) string {
	if s.Instant.IsZero() {
		return ""
	}
	text := fmt.Sprintf("The data is as of %s, %s ago", s.Instant.UTC().Format(time.RFC3339), age(s.Instant))
	if !lossKnown || slices.Contains(s.Contents, v1alpha1.ContentBackup) {
		return text + ": later writes are lost."
	}
	return fmt.Sprintf("%s: the last %v of writes are lost, up to the node's last sign of life.", text,
		time.Duration(s.LossSeconds)*time.Second)
}

// failoverReport is what the JSON of a move adds for a failover.
type failoverReport struct {
	Cause       v1alpha1.FailoverCause `json:"cause"`
	Contents    []v1alpha1.Content     `json:"contents"` // one for each volume
	Instant     time.Time              `json:"instant,omitzero"`
	LossSeconds int64                  `json:"lossSeconds,omitempty"`
}

// failoverOf is nil for an ordinary move.
func failoverOf(s movestore.Summary) *failoverReport {
	if s.Failover == "" {
		return nil
	}
	return &failoverReport{s.Failover, s.Contents, s.Instant.UTC(), s.LossSeconds}
}
