package plugin

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/history"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
)

func (a *app) revertCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "revert CLAIM SNAPSHOT | CLAIM --undo",
		Short: "Take a claim back to a snapshot, in place",
		Long: `Take a claim back to a snapshot, in place, with the claims that were captured at the same instant.

SNAPSHOT is the name of a VolumeSnapshot of the claim, or picks a scheduled snapshot: latest, the start of an ID, or
the newest at or before a time.

` + timeHelp + `

The claims' pods are deleted once the data is ready, and what the claims had goes to the trash for 7 days.`,
		Example: `  # To the newest scheduled snapshot, or to the state of two hours ago
  kubectl localpath revert data-db-0 latest
  kubectl localpath revert data-db-0 2h

  # To a VolumeSnapshot
  kubectl localpath revert data-db-0 before-upgrade

  # Bring back what the last revert or restore replaced
  kubectl localpath revert data-db-0 --undo`,
		ValidArgsFunction: a.completeInTurn(a.claimNames, a.snapshotNames),
	}
	undo := cmd.Flags().Bool("undo", false, "Bring back what the last revert or restore put in the trash")
	request := a.addReplaceFlags(cmd)
	a.addNodeTimeout(cmd)
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if *undo {
			return takes(1, 1, "only a claim with --undo")(cmd, args)
		}
		return takes(2, 2, "a claim, and a snapshot or --undo")(cmd, args)
	}
	cmd.RunE = a.run(func(ctx context.Context, args []string) error {
		request.Claim = a.namedClaim(args[0])
		return a.replace(ctx, "Reverting", func() (*history.Plan, error) {
			if *undo {
				return a.history.PlanUndo(ctx, *request)
			}
			return a.history.PlanRevert(ctx, *request, args[1])
		})
	})
	return cmd
}

const timeHelp = `A time is RFC 3339, "2026-03-01 14:00", a date for the end of that day,
or an age such as 2h or "3d ago". One with no zone is in UTC.`

func (a *app) snapshotNames(ctx context.Context, _ []string) []string {
	return append(names(a.cluster.API.Snapshots(a.namespace).List(ctx, metav1.ListOptions{})), history.Latest)
}

// addReplaceFlags is for a command that takes claims back in place.
func (a *app) addReplaceFlags(cmd *cobra.Command) *history.Request {
	request := &history.Request{}
	cmd.Flags().BoolVar(&request.Only, "only", false, "Leave the claims that were captured with this one as they are")
	cmd.Flags().BoolVar(&request.Force, "force", false, "Also delete pods that no controller makes again")
	a.addPlanFlags(cmd)
	return request
}

func (a *app) replace(ctx context.Context, doing string, makePlan func() (*history.Plan, error)) error {
	plan, err := asking(a, makePlan)
	if err != nil {
		return err
	}
	a.noteReplace(plan)
	claim, warned := plan.Items[0].Claim, len(plan.Warnings)
	goOn, err := a.confirm(ctx, "Go on?")
	if goOn {
		report, done := a.watchTask(doing)
		err = plan.Apply(ctx, report)
		done()
	}
	if err != nil {
		if plan.Open {
			a.note("The node may have gone on. If `kubectl localpath trash list -n %s` shows the claim as just "+
				"replaced, it is done: do not run this again.", claim.Namespace)
		}
		return err
	}
	a.warn(plan.Warnings[warned:])
	return a.print(plan, func() {
		if !plan.Done {
			return
		}
		for _, pod := range plan.Pods {
			a.say("Pod %s was deleted.", pod)
		}
		for _, item := range plan.Items {
			a.say("Claim %s has the data of %s.", item.Claim, history.Stamp(plan.Time))
		}
		a.say("To undo this: kubectl localpath revert -n %s %s --undo", claim.Namespace, claim.Name)
	})
}

func (a *app) noteReplace(plan *history.Plan) {
	a.warn(plan.Warnings)
	place := inventory.Place(plan.Node)
	if plan.Shared() {
		place = inventory.Place("")
	}
	a.note("Will take back to %s, on %s:", describeInstant(plan.Time, plan.OtherCluster), place)
	for _, item := range plan.Items {
		from := plan.Source + " " + shortID(item.From)
		switch plan.Source {
		case history.FromVolumeSnapshot:
			from = "VolumeSnapshot " + item.From
		case history.FromTrash:
			from = "the trash"
		}
		a.note("  claim %s, from %s", item.Claim, from)
	}
	for _, pod := range plan.Pods {
		if pod.Recreated {
			a.note("Will restart pod %s, once the data is ready.", pod)
		} else {
			a.note("Will delete pod %s, once the data is ready. Nothing makes it again.", pod)
		}
	}
	a.note("The present data goes to the trash for 7 days.")
}

func describeInstant(at time.Time, otherCluster bool) string {
	if otherCluster {
		return fmt.Sprintf("%s (%s ago, in another cluster)", history.Stamp(at), age(at))
	}
	return fmt.Sprintf("%s (%s ago)", history.Stamp(at), age(at))
}
