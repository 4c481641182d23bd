package plugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/backup"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/history"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

type restoreFlags struct {
	at, to, size string
	*claimFlags
	*history.Request
	forNewClaim string // a flag that was given, and means nothing in place
}

func (a *app) restoreCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "restore CLAIM [--at TIME|ID] [--to NEW-CLAIM]",
		Short: "Give a claim the data of a backup",
		Long: `Give a claim the data of a backup: the newest, or the one that --at picks.

A bound claim is taken back in place, with the claims that were captured at the same instant. Their pods are deleted
once the data is ready, and what the claims had goes to the trash for 7 days. A claim that does not exist is made.

` + timeHelp,
		Example: `  # Back to the newest backup
  kubectl localpath restore data-db-0

  # Look at an older state in a second claim
  kubectl localpath restore data-db-0 --at "2026-03-01 14:00" --to data-old`,
		Args:              takes(1, 1, "one claim"),
		ValidArgsFunction: a.completeInTurn(a.claimNames),
	}
	flags := restoreFlags{
		claimFlags: a.addClaimFlags(cmd, "the backup's, or one like it", "as it was"),
		Request:    a.addReplaceFlags(cmd),
	}
	a.addNodeFlags(cmd)
	cmd.Flag("node").Usage = "The node of a new claim (default: the one with the most room)"
	cmd.Flags().StringVar(&flags.at, "at", history.Latest,
		"The start of a backup's ID, or a time: the newest backup at or before it is taken")
	cmd.Flags().StringVar(&flags.to, "to", "", "Make this new claim, in the same namespace, and leave CLAIM as it is")
	cmd.Flags().StringVar(&flags.size, "size", "", "The size of a new claim, such as 10Gi (default: as it was)")
	cmd.RunE = a.run(func(ctx context.Context, args []string) error {
		if cmd.Flags().Changed("to") && claimName(flags.to) == "" { // an unset variable must not mean in place
			return usageError(cmd, errors.New("--to is empty, and needs the name of a new claim"))
		}
		for _, name := range []string{"class", "node", "size", "access-mode"} {
			if cmd.Flags().Changed(name) {
				flags.forNewClaim = name
			}
		}
		flags.Claim = a.namedClaim(args[0])
		return a.restore(ctx, flags)
	})
	return cmd
}

func (a *app) restore(ctx context.Context, flags restoreFlags) error {
	choice, err := history.ParseChoice(flags.at, time.Now())
	if err != nil {
		return fmt.Errorf("--at: %w", err)
	}
	if flags.to != "" {
		return a.restoreAsNew(ctx, flags, choice)
	}
	name := flags.Claim
	claim, err := a.kube.CoreV1().PersistentVolumeClaims(name.Namespace).Get(ctx, name.Name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return a.restoreAsNew(ctx, flags, choice)
	case err != nil:
		return err
	case claim.Status.Phase == corev1.ClaimPending:
		return fmt.Errorf("claim %s is Pending, and has no volume yet: pass --to for a new claim, or have this one "+
			"filled from its newest backup when its pod starts, with\n"+
			"  kubectl annotate pvc -n %s %s --overwrite %s/restore=latest", name, name.Namespace, name.Name,
			volume.DriverName)
	case flags.forNewClaim != "":
		return fmt.Errorf("--%s is for a new claim, and claim %s exists: drop it to restore in place, or pass --to",
			flags.forNewClaim, name)
	}
	return a.replace(ctx, "Restoring", func() (*history.Plan, error) {
		return a.history.PlanPoint(ctx, *flags.Request, volume.Backups, choice)
	})
}

// restored is the JSON of a restore that makes a claim.
type restored struct {
	*backup.Plan
	Backup   history.Point `json:"backup"`
	Warnings []string      `json:"warnings,omitempty"`
}

func (a *app) planNewClaim(ctx context.Context, flags restoreFlags, choice history.Choice) (r restored, err error) {
	access, err := flags.accessMode()
	if err != nil {
		return r, err
	}
	size, err := parseSize(flags.size)
	if err != nil {
		return r, err
	}
	if r.Backup, r.Warnings, err = a.history.PickBackup(ctx, flags.Claim, choice); err != nil {
		return r, err
	}
	point := r.Backup
	size = cmp.Or(size, max(point.Size, 0), roundUp(point.Bytes+point.Bytes/2, gibibyte))
	r.Plan, err = backup.PlanImport(ctx, a.cluster, backup.Request{
		Claim: a.namedClaim(cmp.Or(flags.to, flags.Claim.Name)), Class: flags.class, AccessMode: access,
		Label: archive.Label{Size: size, Hard: point.Hard, Block: point.Block}, FormerClass: point.Class,
		FormerModes: point.AccessModes,
	})
	if err == nil && !r.IsBackedUp() {
		r.Warnings = append(r.Warnings, fmt.Sprintf("class %s makes no backups. For the new claim to get any, run "+
			"`kubectl annotate pvc %s -n %s %s/backup=@daily`", r.Class, r.Claim.Name, r.Claim.Namespace,
			volume.DriverName))
	}
	return r, err
}

func (a *app) restoreAsNew(ctx context.Context, flags restoreFlags, choice history.Choice) error {
	r, err := asking(a, func() (restored, error) { return a.planNewClaim(ctx, flags, choice) })
	if err != nil {
		return err
	}
	point := r.Backup
	a.warn(r.Warnings)
	a.noteNewClaim(r.Plan)
	a.note("It gets backup %s of claim %s, of %s.", point.ShortID(), flags.Claim,
		describeInstant(point.Time, point.OtherCluster))
	if others := history.Siblings(point.Point, flags.Claim); len(others) > 0 && !flags.Only {
		a.note("That was captured together with %s. For a matching set, restore each with --at %s --node %s, and "+
			"check that its plan names that instant.", strings.Join(others, ", "), history.Stamp(point.Time), r.Node)
	}
	var warnings []string
	goOn, err := a.confirm(ctx, "Go on?")
	if goOn {
		report, done := a.watchTask("Restoring")
		warnings, err = r.ApplyBackup(ctx, a.history.Streamer, flags.Claim, point.ID, report)
		done()
	}
	if err != nil {
		if ctx.Err() != nil && r.Path != "" { // running it again would restore a second copy
			a.note("The backup is restored. Look for PV %s, and give it to `kubectl localpath rebind`.", r.Volume)
		}
		return err
	}
	a.warn(warnings)
	r.Warnings = append(r.Warnings, warnings...)
	return a.print(r, func() { a.sayNewClaim(r.Plan) })
}
