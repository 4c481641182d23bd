package plugin

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/history"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (a *app) snapshotsCommand() *cobra.Command {
	cmd := a.pointsCommand(volume.Snapshots, &cobra.Command{
		Use:   "snapshots [CLAIM] | CLAIM --delete",
		Short: "List the scheduled snapshots on the nodes, or delete a claim's",
		Long: `List the scheduled snapshots on the nodes, and those of the command snapshot.

Times are in UTC. GROUP names the claims that were captured at the same instant. VolumeSnapshots are not listed.`,
		Example: `  # Of one claim
  kubectl localpath snapshots data-db-0

  # Free the room that they take
  kubectl localpath snapshots data-db-0 --delete`,
	})
	erase := cmd.Flags().Bool("delete", false, "Erase all of the claim's, for good")
	a.addConfirmFlags(cmd)
	list := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		switch {
		case !*erase:
			return list(cmd, args)
		case len(args) == 0 || claimName(args[0]) == "":
			return usageError(cmd, errors.New("--delete needs a claim"))
		}
		return a.run(func(ctx context.Context, args []string) error {
			return a.deleteSnapshots(ctx, a.namedClaim(args[0]))
		})(cmd, args)
	}
	return cmd
}

func (a *app) deleteSnapshots(ctx context.Context, claim volume.Claim) error {
	plan, err := asking(a, func() (*history.Deletion, error) { return a.history.PlanDeletion(ctx, claim) })
	if err != nil {
		return err
	}
	a.warn(plan.Warnings)
	// With none to list, a first snapshot that failed may still have left data.
	a.note("Will erase all snapshots of claim %s on node %s, for good: it has %d. Its data, its backups and its "+
		"VolumeSnapshots stay, and so does its schedule.", claim, plan.Node, len(plan.Items))
	if n := len(plan.Items); n > 0 && len(plan.Items[n-1].Group) > 0 {
		a.note("The claims that were captured with it keep theirs, and can go back to those only with --only.")
	}
	if err := a.carryOut(ctx, "Go on?", "Erasing", plan.Apply); err != nil {
		return err
	}
	return a.print(plan, func() {
		if plan.Done {
			a.say("The snapshots of claim %s are erased.", claim)
		}
	})
}
