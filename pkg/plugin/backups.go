package plugin

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/history"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (a *app) backupsCommand() *cobra.Command {
	cmd := a.pointsCommand(volume.Backups, &cobra.Command{
		Use:   "backups [CLAIM]",
		Short: "List the backups in the repository",
		Long: `List the backups in the repository, also those of claims that no longer exist.

Times are in UTC. GROUP names the claims that were captured at the same instant.`,
		Example: `  # Of one claim
  kubectl localpath backups data-db-0

  # What a new cluster can restore
  kubectl localpath backups -A`,
	})
	cmd.Flag("node").Usage = "The node that reads the repository (default: the claim's, or any)"
	return cmd
}

func (a *app) pointsCommand(k volume.Keeping, cmd *cobra.Command) *cobra.Command {
	a.addClaimOrScope(cmd)
	cmd.RunE = a.run(func(ctx context.Context, args []string) error {
		return a.listPoints(ctx, k, a.claimOrScope(args))
	})
	return cmd
}

// addClaimOrScope is for a command that reads the points of a claim, of a namespace or of all.
func (a *app) addClaimOrScope(cmd *cobra.Command) {
	a.addNodeFlags(cmd)
	a.addAllNamespaces(cmd)
	a.addOutput(cmd)
	cmd.ValidArgsFunction = a.completeInTurn(a.claimNames)
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if a.allNamespaces && len(args) > 0 {
			return usageError(cmd, errors.New("-A does not go with a claim: give its namespace with -n"))
		}
		return takes(0, 1, "at most one claim")(cmd, args)
	}
}

func (a *app) claimOrScope(args []string) volume.Claim {
	if len(args) > 0 {
		return a.namedClaim(args[0])
	}
	return volume.Claim{Namespace: a.scope()}
}

func (a *app) listPoints(ctx context.Context, k volume.Keeping, claim volume.Claim) error {
	list, err := asking(a, func() (history.Listing, error) { return a.history.List(ctx, k, claim) })
	if err != nil {
		return err
	}
	failures := []error{a.print(list, func() {
		switch {
		case len(list.Items) > 0:
			a.pointTable(list.Items)
		case len(list.Problems)+len(list.Warnings) > 0:
		case claim.Name != "":
			a.note("Claim %s has no %ss.", claim, k)
		default:
			a.note("No %ss%s", k, a.inScope())
		}
	})}
	a.warn(list.Warnings)
	a.warnUnreachable(list.Unreachable)
	for _, p := range list.Problems {
		failures = append(failures, fmt.Errorf("the %ss of claim %s cannot be read: %s", k, p.Claim, plain(p.Problem)))
	}
	return errors.Join(failures...)
}

func (a *app) pointTable(points []history.Point) {
	headings := []string{
		a.namespaceHeading(), "CLAIM", "ID", "TIME", "AGE", "CONTENT", "ADDED", "GROUP", "NOTE", "+FILES", "+SIZE",
		"+PV", "+CLUSTER",
	}
	var rows [][]string
	for _, p := range points {
		var notes []string
		if p.Manual {
			notes = append(notes, "manual")
		}
		if p.OtherCluster {
			notes = append(notes, "other-cluster")
		}
		rows = append(rows, []string{
			p.Claim.Namespace, p.Claim.Name, p.ShortID(), history.Stamp(p.Time), age(p.Time),
			volume.FormatBytes(p.Bytes), volume.FormatBytes(p.Added), strings.Join(p.Group, ","),
			strings.Join(notes, ","), strconv.FormatInt(p.Files, 10), volume.FormatBytes(p.Size), p.Volume, p.Cluster,
		})
	}
	a.table(headings, rows)
}
