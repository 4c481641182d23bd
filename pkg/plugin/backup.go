package plugin

import (
	"context"
	"time"

	"github.com/spf13/cobra"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/history"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (a *app) backupCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "backup CLAIM",
		Short: "Back up a claim now",
		Long: `Back up a claim now, to the repository that the Secret localpath-backup names.

The other claims of its pod that have scheduled backups are captured at the same instant. The pod is paused only for
the capture, and not for the upload.`,
		Example: `  # Before an upgrade
  kubectl localpath backup data-db-0

  # On a new cluster, when the old one is gone for good
  kubectl localpath backup data-db-0 --take-over`,
	}
	takeOver := cmd.Flags().Bool("take-over", false,
		"Make this cluster the owner of backups that another cluster still writes")
	return a.captureCommand(cmd, volume.Backups, takeOver)
}

func (a *app) snapshotCommand() *cobra.Command {
	return a.captureCommand(&cobra.Command{
		Use:   "snapshot CLAIM",
		Short: "Take a snapshot of a claim now, for revert",
		Long: `Take a snapshot of a claim now, and keep it with the scheduled ones on the volume's own disk.

The other claims of its pod that have scheduled snapshots are captured at the same instant.`,
		Example: `  # Before a migration of the schema, and if that goes wrong
  kubectl localpath snapshot data-db-0
  kubectl localpath revert data-db-0 latest`,
	}, volume.Snapshots, new(false))
}

func (a *app) captureCommand(cmd *cobra.Command, k volume.Keeping, takeOver *bool) *cobra.Command {
	cmd.Args, cmd.ValidArgsFunction = takes(1, 1, "one claim"), a.completeInTurn(a.claimNames)
	a.addNodeTimeout(cmd)
	a.addOutput(cmd)
	cmd.RunE = a.run(func(ctx context.Context, args []string) error {
		return a.capture(ctx, k, a.namedClaim(args[0]), *takeOver)
	})
	return cmd
}

func (a *app) capture(ctx context.Context, k volume.Keeping, claim volume.Claim, takeOver bool) error {
	report, done := a.watchTask("Capturing")
	captured, err := a.history.Capture(ctx, k, claim, takeOver, report)
	done()
	if err != nil {
		return err
	}
	a.warn(captured.Warnings)
	return a.print(captured, func() {
		for _, p := range captured.Items {
			a.say("Claim %s has %s %s of %s: %s of content, %s added.", p.Claim, k, p.ShortID(), history.Stamp(p.Time),
				volume.FormatBytes(p.Bytes), volume.FormatBytes(p.Added))
		}
		if paused := time.Duration(captured.Paused * float64(time.Second)); paused > 0 {
			a.say("Writes were paused for %v.", max(paused.Round(time.Millisecond), time.Millisecond))
		} else {
			a.say("Nothing was paused.")
		}
	})
}
