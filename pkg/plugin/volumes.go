package plugin

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (a *app) volumesCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "volumes [--orphans [--remove NAME...]]",
		Aliases: []string{"volume"},
		Short:   "List volumes: claim, node, path, and use against size",
		Long: `List the driver's volumes, with what their nodes say of them.

--orphans lists what lies on the disks and is named by nothing in the cluster, whatever its namespace:
records with no PV, and directories with no record. One is erased only when it is named after --remove.`,
		Example: `  # The volumes of this namespace
  kubectl localpath volumes

  # All that are on one node, with their PVs and classes
  kubectl localpath volumes -A --node worker-1 -o wide

  # Find leftovers, and erase one
  kubectl localpath volumes --orphans
  kubectl localpath volumes --orphans --remove worker-1:/var/lib/localpath/old`,
	}
	orphans := cmd.Flags().Bool("orphans", false, "List records with no PV and directories with no record")
	remove := cmd.Flags().Bool("remove", false, "With --orphans: erase the orphans that are named")
	a.addNodeFlags(cmd)
	a.addAllNamespaces(cmd)
	a.addPlanFlags(cmd)
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		switch {
		case *remove && !*orphans:
			return usageError(cmd,
				errors.New("--remove goes with --orphans; a volume in use goes when its claim is deleted"))
		case *remove:
			return takes(1, -1, "the names of the orphans to remove")(cmd, args)
		}
		return takes(0, 0, "names only after --orphans --remove")(cmd, args)
	}
	cmd.ValidArgsFunction = a.complete(func(ctx context.Context, _ []string) (found []string) {
		if *remove {
			list, _ := a.cluster.Orphans(ctx)
			for _, o := range list.Items {
				found = append(found, o.Name)
			}
		}
		return found
	})
	cmd.RunE = a.run(func(ctx context.Context, args []string) error {
		switch {
		case *remove:
			return a.removeOrphans(ctx, args)
		case *orphans:
			return a.listOrphans(ctx)
		default:
			return a.listVolumes(ctx)
		}
	})
	return cmd
}

func (a *app) listVolumes(ctx context.Context) error {
	list, err := asking(a, func() (inventory.List[inventory.Volume], error) {
		return a.cluster.Volumes(ctx, a.scope())
	})
	if err != nil {
		return err
	}
	return a.printVolumes(list)
}

func (a *app) printVolumes(list inventory.List[inventory.Volume]) error {
	backupHeading, standbyHeading := "", ""
	if slices.ContainsFunc(list.Items, func(v inventory.Volume) bool { return v.Backups != nil }) {
		backupHeading = "BACKUP"
	}
	if slices.ContainsFunc(list.Items, func(v inventory.Volume) bool { return v.Standby != nil }) {
		standbyHeading = "STANDBY"
	}
	headings := []string{
		a.namespaceHeading(), "CLAIM", "STATUS", "NODE", "USED", "SIZE", "USAGE", backupHeading, standbyHeading, "PATH",
		"+PV", "+CLASS", "+BACKEND", "+INODES", "+AGE",
	}
	err := printList(a, list, "No volumes"+a.inScope(), headings, func(v inventory.Volume) []string {
		status, usage, inodes := string(v.Phase), "", ""
		if v.Used != nil {
			usage, inodes = bar(*v.Used, v.Size), strconv.FormatInt(*v.UsedInodes, 10)
		}
		if v.Moving != "" {
			status = strings.TrimPrefix(status+","+string(v.Moving), ",")
		}
		if v.Health != inventory.Healthy {
			status += "," + v.Health
		}
		return []string{
			v.Claim.Namespace, v.Claim.Name, status, nodeCell(v.ID, v.Node), amount(v.Used),
			volume.FormatBytes(v.Size), usage, lastGood(v.Backups), standbyCell(v.Standby), v.Path, v.Name, v.Class,
			string(v.Backend), inodes, age(v.Created),
		}
	})
	for _, v := range list.Items {
		if v.Problem != "" {
			a.note("warning: PV %s is %s: %s", v.Name, v.Health, v.Problem)
		}
		if v.Backups != nil && v.Backups.Problem != "" {
			a.note("warning: the backups of claim %s are failing: %s", v.Claim, v.Backups.Problem)
		}
		if v.Snapshots != nil && v.Snapshots.Problem != "" {
			a.note("warning: the snapshots of claim %s are failing: %s", v.Claim, v.Snapshots.Problem)
		}
		a.warnOfStandby(v)
	}
	return err
}

func nodeCell(id volume.ID, node string) string {
	if id.Shared() {
		return "(shared)"
	}
	return node
}

// standbyCell is the node and the age of the copy, and what is wrong with it.
func standbyCell(s *nodeapi.Standby) string {
	switch {
	case s == nil:
		return ""
	case s.Node == "":
		return "unprotected"
	case !inventory.IsWhole(s):
		return s.Node + ",unprotected"
	}
	return withHealth(s.Node+","+standbyAge(s), s.Problem, s.Late)
}

func standbyAge(s *nodeapi.Standby) string {
	return duration.HumanDuration(time.Duration(s.AgeSeconds * float64(time.Second)))
}

func (a *app) warnOfStandby(v inventory.Volume) {
	switch s := v.Standby; {
	case s == nil:
	case s.Stopped:
		a.note("warning: the pods of claim %s are frozen, since node %s is cut off", v.Claim, v.Node)
	case !inventory.IsWhole(s):
		a.note("warning: claim %s is unprotected: %s", v.Claim, cmp.Or(s.Problem, "its first copy is not whole yet"))
	case s.Problem != "":
		a.note("warning: the standby of claim %s is failing: %s", v.Claim, s.Problem)
	}
}

// lastGood is the age of the last good backup, and what is wrong since.
func lastGood(s *nodeapi.Scheduled) string {
	if s == nil {
		return ""
	}
	last := "never"
	if !s.Last.IsZero() {
		last = age(s.Last)
	}
	return withHealth(last, s.Problem, s.Late)
}

func withHealth(cell, problem string, late bool) string {
	switch {
	case problem != "":
		return cell + ",failing"
	case late:
		return cell + ",late"
	}
	return cell
}

func (a *app) listOrphans(ctx context.Context) error {
	list, err := asking(a, func() (inventory.List[inventory.Orphan], error) { return a.cluster.Orphans(ctx) })
	if err != nil {
		return err
	}
	headings := []string{"NAME", "KIND", "CLAIM", "USED", "+ID"}
	return printList(a, list, "No orphans.", headings, func(o inventory.Orphan) []string {
		kind := strings.TrimSuffix(o.Kind+","+string(o.Moving), ",")
		return []string{o.Name, kind, o.Claim.String(), amount(o.Used), string(o.ID)}
	})
}

func (a *app) removeOrphans(ctx context.Context, names []string) error {
	var targets []inventory.Orphan
	for _, name := range names {
		o, err := asking(a, func() (inventory.Orphan, error) { return a.cluster.FindOrphan(ctx, name) })
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(targets, func(other inventory.Orphan) bool { return other.Name == o.Name }) {
			targets = append(targets, o)
		}
	}
	for _, o := range targets {
		switch {
		case o.Moving == volume.Standby:
			a.note("Will erase a standby of claim %s, in %s on node %s. It may be the last copy.",
				o.Claim, o.Path, o.Node)
		case o.Kind == inventory.OrphanRecord:
			a.note("Will delete volume %s, and its files in %s on %s.", o.Volume, o.Path, inventory.Place(o.Node))
		case o.Kind == inventory.OrphanSnapshot:
			a.note("Will erase a snapshot of claim %s, in %s on %s.", o.Claim, o.Path, inventory.Place(o.Node))
		default:
			a.note("Will erase %s on node %s, and all that is in it.", o.Path, o.Node)
		}
	}
	return eraseAll(ctx, a, targets, "removed", func(o inventory.Orphan) string { return o.Name },
		a.cluster.RemoveOrphan)
}

// erasure is the JSON of a command that erases: what it erased or, in a dry run, would.
type erasure[T any] struct {
	Items  []T  `json:"items"`
	DryRun bool `json:"dryRun"`
}

// eraseAll asks once, and stops at the first failure.
func eraseAll[T any](
	ctx context.Context, a *app, targets []T, verb string, name func(T) string, erase func(context.Context, T) error,
) error {
	goOn, err := a.confirm(ctx, "This cannot be undone. Go on?")
	if err != nil {
		return err
	}
	for i := 0; goOn && i < len(targets); i++ {
		done := a.progress("Erasing %d of %d", i+1, len(targets))
		err = erase(ctx, targets[i])
		done()
		if err != nil {
			targets = targets[:i]
		} else if !a.structured() {
			a.say("%s %s", name(targets[i]), verb)
		}
	}
	return errors.Join(err, a.print(erasure[T]{targets, !goOn}, func() {}))
}
