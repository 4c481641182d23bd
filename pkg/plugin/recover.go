package plugin

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/recovery"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (a *app) recoverCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "recover [CLAIM|VOLUME|NODE:PATH...]",
		Short: "Bind the disks' volumes where they are now, after a node was renamed, a disk moved or the cluster lost",
		Long: `Read the records on every node's disks, and bind their volumes where they are now.

A volume whose disk is in another node gets a PV there, and keeps its claim. One with no PV gets its PV, claim and
namespace as they were, and so does a snapshot. A claim that was deleted on purpose comes back only if you name it.
So does a shared volume of an earlier cluster, since that cluster may only be switched off.
No claim is taken from a volume that works, and of two copies neither is bound until you name one.
It takes in all namespaces unless -n is given. If it is interrupted, run it again.`,
		Example: `  # See what the disks hold that the cluster does not lead to
  kubectl localpath recover --dry-run

  # Bring back one namespace of a lost cluster
  kubectl localpath recover -n shop

  # Choose one of two copies
  kubectl localpath recover worker-2:/var/lib/localpath/pvc-0d6f3c1e-5a7b-4c92-b1e4-7f20c8a9d355_shop_data`,
	}
	a.addNodeFlags(cmd)
	a.addAllNamespaces(cmd)
	a.addPlanFlags(cmd)
	cmd.ValidArgsFunction = a.complete(a.recoverable)
	cmd.RunE = a.run(func(ctx context.Context, args []string) error {
		_, given, _ := a.kubeconfig.Namespace()
		request := recovery.Request{Namespace: a.namespace, OnlyNamespace: given && !a.allNamespaces}
		for _, arg := range args {
			request.Names = append(request.Names, pvName(claimName(arg)))
		}
		plan, err := asking(a, func() (*recovery.Plan, error) { return recovery.PlanRecovery(ctx, a.cluster, request) })
		if err != nil {
			return err
		}
		return a.carryOutRecovery(ctx, plan, len(args) > 0)
	})
	return cmd
}

func (a *app) recoverable(ctx context.Context, _ []string) (found []string) {
	plan, err := recovery.PlanRecovery(ctx, a.cluster, recovery.Request{})
	if err != nil {
		return nil
	}
	for _, item := range plan.Items {
		found = append(found, item.Name)
		if item.Claim.Namespace == a.namespace {
			found = append(found, item.Claim.Name)
		}
	}
	return found
}

func (a *app) carryOutRecovery(ctx context.Context, plan *recovery.Plan, named bool) error {
	a.noteRecovery(plan)
	if plan.Pending() > 0 {
		if err := a.carryOut(ctx, "Go on?", "Binding", plan.Apply); err != nil {
			return err
		}
	}
	var failures []error
	for _, item := range plan.Items {
		if item.Error != "" {
			failures = append(failures, fmt.Errorf("%s: %s", subject(item), item.Error))
		}
	}
	for _, item := range plan.Snapshots {
		if item.Error != "" {
			failures = append(failures, fmt.Errorf("snapshot %s: %s", item, item.Error))
		}
	}
	if named && plan.Skipped() > 0 && !a.dryRun {
		failures = append(failures, errors.New("not all that was named could be recovered"))
	}
	return errors.Join(errors.Join(failures...), a.print(plan, func() {
		for _, item := range plan.Items {
			if item.Done {
				a.say("%s recovered, on %s", subject(item), inventory.Place(item.Node))
			}
		}
		for _, item := range plan.Snapshots {
			if item.Done {
				a.say("snapshot %s recovered, on %s", item, inventory.Place(item.Node))
			}
		}
	}))
}

func subject(item *recovery.Item) string {
	if item.Claim == (volume.Claim{}) {
		return item.Volume
	}
	return item.Claim.String()
}

func (a *app) noteRecovery(plan *recovery.Plan) {
	for _, item := range plan.Items {
		size, place := volume.FormatBytes(item.Size), inventory.Place(item.Node)
		switch {
		case item.Action == recovery.Skip:
			a.note("Will leave %s alone, at %s.", subject(item), item.Name)
		case item.Action == recovery.Rebind:
			a.note("Will bind %s (%s) on node %s, which now has its disk from node %s.", subject(item),
				size, item.Node, item.From)
		case item.Action == recovery.Finish:
			a.note("Will finish putting %s in service on %s.", subject(item), place)
		case item.CreatesClaim:
			a.note("Will make claim %s (%s), with its files on %s.", item.Claim, size, place)
		default:
			a.note("Will give the existing claim %s its files (%s) on %s.", item.Claim, size, place)
		}
		if item.Reason != "" {
			a.note("  %s", item.Reason)
		}
		for _, command := range item.Commands {
			a.note("    %s", command)
		}
		for _, pod := range item.Pods {
			a.note("  Will delete pod %s, which is stuck on the old node%s.", pod, unlessRecreated(pod))
		}
	}
	for _, item := range plan.Snapshots {
		if item.Action == recovery.Skip {
			a.note("Will leave snapshot %s alone, at %s.", item, item.Name)
			a.note("  %s", item.Reason)
		} else {
			a.note("Will make snapshot %s, with its data on %s.", item, inventory.Place(item.Node))
		}
	}
	for _, warning := range plan.Warnings {
		a.note("warning: %s", warning)
	}
	for _, u := range plan.Unreachable {
		a.note("warning: node %s is unreachable, and may have volumes or copies of these: %s", u.Node, u.Reason)
	}
	if len(plan.Items)+len(plan.Snapshots) == 0 {
		a.note("Nothing to recover.")
	}
}

func unlessRecreated(pod recovery.Pod) string {
	if pod.Recreated {
		return ""
	}
	return ". No controller makes it again"
}
