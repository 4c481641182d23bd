package plugin

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/bind"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (a *app) trashCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "trash",
		Short: "List, restore or erase the data of deleted claims",
		Long:  "A class with keepDeletedFor or archiveOnDelete keeps a deleted claim's data in its disk's trash.",
		Example: `  # See what is kept, and undo the deletion of claim data
  kubectl localpath trash list
  kubectl localpath trash restore data`,
		Args: takes(0, 0, "one of list, restore and purge"),
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(a.trashListCommand(), a.trashRestoreCommand(), a.trashPurgeCommand())
	return cmd
}

func (a *app) readTrash(ctx context.Context, namespace string) (inventory.List[inventory.Trashed], error) {
	defer a.progress("Asking the nodes")()
	return a.cluster.Trash(ctx, namespace)
}

func (a *app) trashNames(ctx context.Context, _ []string) (found []string) {
	list, _ := a.cluster.Trash(ctx, a.namespace)
	for _, t := range list.Items {
		found = append(found, t.Claim.Name, t.Name)
	}
	return found
}

func (a *app) trashListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List the deleted volumes that are kept",
		Example: `  # Of all namespaces
  kubectl localpath trash list -A`,
		Args:              takes(0, 0, "no names"),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	a.addNodeFlags(cmd)
	a.addAllNamespaces(cmd)
	a.addOutput(cmd)
	cmd.RunE = a.run(func(ctx context.Context, _ []string) error {
		list, err := a.readTrash(ctx, a.scope())
		if err != nil {
			return err
		}
		headings := []string{
			a.namespaceHeading(), "CLAIM", "VOLUME", "NODE", "USED", "SIZE", "DELETED", "EXPIRES", "+PATH", "+ID",
		}
		return printList(a, list, "Nothing is in the trash"+a.inScope(), headings, func(t inventory.Trashed) []string {
			expires := "never"
			if !t.Expires.IsZero() {
				expires = "in " + duration.HumanDuration(max(time.Until(t.Expires), 0))
			}
			deleted := age(t.Deleted) + " ago"
			switch {
			case t.Replaced != nil:
				deleted += ", replaced"
			case t.Diverged:
				deleted += ", diverged"
			case t.Spare:
				deleted += ", by a move"
			}
			return []string{
				t.Claim.Namespace, t.Claim.Name, t.Name, nodeCell(t.ID, t.Node), amount(t.Used),
				volume.FormatBytes(t.Size), deleted, expires, t.Path, string(t.ID),
			}
		})
	})
	return cmd
}

func (a *app) trashRestoreCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "restore CLAIM|VOLUME [NEW-CLAIM]",
		Short: "Bring a deleted volume back, as a bound claim with its files",
		Long: `Bring a deleted volume back, as a bound claim with its files.

The claim is made if it does not exist; one that is Pending is used as it is. If this is interrupted, run it again.`,
		Example: `  # Undo the deletion of claim data
  kubectl localpath trash restore data

  # Put the old files beside a claim that has been made again since
  kubectl localpath trash restore data data-old`,
		Args: takes(1, 2, "a deleted claim or its volume, and at most one new claim"),
	}
	made := a.addClaimFlags(cmd, "as it was", "as it was")
	a.addNodeFlags(cmd)
	a.addPlanFlags(cmd)
	cmd.ValidArgsFunction = a.completeInTurn(a.trashNames, a.claimNames)
	cmd.RunE = a.run(func(ctx context.Context, args []string) error {
		access, err := made.accessMode()
		if err != nil {
			return err
		}
		r := bind.Restore{
			Namespace: a.namespace, Name: pvName(claimName(args[0])), Class: made.class, AccessMode: access,
		}
		if _, given, _ := a.kubeconfig.Namespace(); given {
			r.To.Namespace = a.namespace
		}
		if len(args) == 2 {
			r.To.Name = claimName(args[1])
		}
		return a.giveToClaim(ctx, func() (*bind.Plan, error) { return bind.PlanRestore(ctx, a.cluster, r) })
	})
	return cmd
}

func (a *app) trashPurgeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "purge CLAIM|VOLUME... | --all",
		Short: "Erase deleted volumes now, for good",
		Example: `  # Free the space that the deleted claim data still takes
  kubectl localpath trash purge data

  # See what emptying one node's trash would erase
  kubectl localpath trash purge --all -A --node worker-1 --dry-run`,
	}
	all := cmd.Flags().Bool("all", false, "Erase all that the namespace has in the trash")
	a.addNodeFlags(cmd)
	a.addAllNamespaces(cmd)
	a.addPlanFlags(cmd)
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if *all == (len(args) > 0) {
			return usageError(cmd, errors.New("purge takes either names or --all"))
		}
		return nil
	}
	cmd.ValidArgsFunction = a.complete(a.trashNames)
	cmd.RunE = a.run(func(ctx context.Context, args []string) error {
		scope := metav1.NamespaceAll // a volume's name needs no namespace
		if *all {
			scope = a.scope()
		}
		list, err := a.readTrash(ctx, scope)
		if err != nil {
			return err
		}
		targets := list.Items
		if *all {
			a.warnUnreachable(list.Unreachable)
		} else if targets, err = a.pickTrash(list, args); err != nil {
			return err
		}
		if len(targets) == 0 {
			return a.print(erasure[inventory.Trashed]{targets, a.dryRun}, func() {
				a.note("Nothing is in the trash%s", a.inScope())
			})
		}
		for _, t := range targets {
			a.note("Will erase the files of claim %s, %s %s ago: volume %s on %s.", t.Claim, t.How(),
				age(t.Deleted), t.Name, inventory.Place(t.Node))
		}
		return eraseAll(ctx, a, targets, "purged", func(t inventory.Trashed) string { return t.Name }, a.cluster.Purge)
	})
	return cmd
}

func (a *app) pickTrash(trash inventory.List[inventory.Trashed], words []string) ([]inventory.Trashed, error) {
	var picked []inventory.Trashed
	for _, word := range words {
		t, err := inventory.Pick(trash, a.namespace, pvName(claimName(word)))
		if err != nil {
			return nil, err
		}
		if !slices.ContainsFunc(picked, func(other inventory.Trashed) bool { return other.ID == t.ID }) {
			picked = append(picked, t)
		}
	}
	return picked, nil
}
