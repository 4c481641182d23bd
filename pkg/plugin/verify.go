package plugin

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/history"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (a *app) verifyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "verify [CLAIM]",
		Short: "Read all the data of backups, and name those that are damaged",
		Long: `Read all the data of backups, and name those that are damaged.

A node downloads all that the repository has of each claim. It fails if anything is damaged or could not be checked.`,
		Example: `  # The backups of one claim
  kubectl localpath verify data-db-0

  # All scheduled snapshots
  kubectl localpath verify -A --snapshots`,
	}
	snapshots := cmd.Flags().Bool("snapshots", false, "Check scheduled snapshots in place of backups")
	a.addClaimOrScope(cmd)
	cmd.Flag("node").Usage = "The node that reads the backups, or whose snapshots are checked (default: each claim's)"
	cmd.RunE = a.run(func(ctx context.Context, args []string) error {
		if *snapshots {
			return a.verify(ctx, volume.Snapshots, a.claimOrScope(args))
		}
		return a.verify(ctx, volume.Backups, a.claimOrScope(args))
	})
	return cmd
}

func (a *app) verify(ctx context.Context, k volume.Keeping, claim volume.Claim) error {
	list, err := asking(a, func() (inventory.List[*history.Check], error) {
		return a.history.PlanChecks(ctx, k, claim)
	})
	if err != nil {
		return err
	}
	damaged, unchecked := 0, 0
	for _, check := range list.Items {
		report, done := a.watchTask("Verifying " + check.Claim.String())
		a.history.Verify(ctx, check, report)
		done()
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case check.Error != "":
			unchecked++
		case !check.OK:
			damaged++
		}
		a.warn(check.Warnings)
		if !a.structured() {
			a.sayCheck(k, check)
		}
	}
	failures := []error{a.print(list, func() {
		if len(list.Items) == 0 {
			a.note("No %ss%s", k, a.inScope())
		}
	})}
	a.warnUnreachable(list.Unreachable)
	if damaged > 0 {
		again := map[volume.Keeping]string{volume.Backups: "uploads", volume.Snapshots: "stores"}[k]
		failures = append(failures, fmt.Errorf("the %ss of %d of %d claims are damaged: the next `kubectl localpath "+
			"%[1]s CLAIM` %[4]s the lost data again, if the volume still has it", k, damaged, len(list.Items), again))
	}
	if unchecked+len(list.Unreachable) > 0 {
		failures = append(failures, fmt.Errorf("not all %ss could be checked: mend the cause, and run this again", k))
	}
	return errors.Join(failures...)
}

func (a *app) sayCheck(k volume.Keeping, check *history.Check) {
	switch {
	case check.Error != "":
		a.say("Claim %s could not be checked: %s", check.Claim, check.Error)
	case check.OK:
		a.say("Claim %s: %d of %[2]d %ss are whole.", check.Claim, check.Checked, k)
	default:
		a.say("Claim %s: %d of %d %ss are damaged.", check.Claim, len(check.Damaged), check.Checked, k)
	}
	for _, d := range check.Damaged {
		when := ""
		if !d.Time.IsZero() {
			when = " of " + history.Stamp(d.Time)
		}
		a.say("  damaged: %s%s", shortID(d.ID), when)
	}
	for _, fault := range check.Faults {
		a.say("  fault: %s", fault)
	}
}

func shortID(id string) string { return volume.Point{ID: id}.ShortID() }
