package plugin

import (
	"context"
	"slices"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/recovery"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (a *app) forgetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "forget NODE",
		Short: "Free the claims, PVs, pods and snapshots of a node that is gone for good",
		Long: `Delete the claims, PVs and snapshots of a node that is gone for good, and the pods that use those claims.

StatefulSets then start again on other nodes, with empty volumes. Be sure that the machine is off: its pods are deleted
without its word. No data is erased, and if the node returns, recover can bind its volumes again.
A claim with a whole standby must fail over first. If this is interrupted, run it again.`,
		Example: `  # See what worker-3 has stranded
  kubectl localpath forget worker-3 --dry-run

  # Free it
  kubectl localpath forget worker-3`,
		Args:              takes(1, 1, "one node"),
		ValidArgsFunction: a.completeInTurn(a.lostNodes),
	}
	a.addNodeTimeout(cmd)
	a.addPlanFlags(cmd)
	cmd.RunE = a.run(func(ctx context.Context, args []string) error {
		node := bareName(args[0], "node", "nodes", "no")
		plan, err := asking(a, func() (*recovery.ForgetPlan, error) {
			return recovery.PlanForget(ctx, a.cluster, node)
		})
		if err != nil {
			return err
		}
		if plan.Empty() {
			return a.print(plan, func() { a.note("Nothing is stranded on a node named %s.", node) })
		}
		a.noteForgetPlan(plan)
		if err := a.carryOut(ctx, "Is the node off, and gone for good?", "Freeing", plan.Apply); err != nil {
			return err
		}
		return a.print(plan, func() {
			if plan.Done {
				a.say("Node %s is forgotten. If it returns, its data is kept.", node)
			}
		})
	})
	return cmd
}

func (a *app) noteForgetPlan(plan *recovery.ForgetPlan) {
	for _, v := range plan.Volumes {
		if v.DeletesClaim {
			a.note("Will delete claim %s (%s), and its PV %s.", v.Claim, volume.FormatBytes(v.Size), v.Name)
		} else {
			a.note("Will delete the %s PV %s (%s).", v.Phase, v.Name, volume.FormatBytes(v.Size))
		}
	}
	for _, pod := range plan.Pods {
		a.note("Will delete pod %s%s.", pod, unlessRecreated(pod))
	}
	for _, s := range plan.Snapshots {
		a.note("Will delete snapshot %s/%s, and its content %s.", s.Namespace, s.Name, s.Content)
	}
	for _, claim := range plan.Waiting {
		a.note("Will let the Pending claim %s go to another node.", claim)
	}
	for _, u := range plan.Unreachable {
		a.note("warning: node %s is unreachable, and may have the disk: %s", u.Node, u.Reason)
	}
	a.note("StatefulSets make their claims again, empty. Other claims have to be applied again.")
}

// lostNodes lists the nodes that have PVs and are not Ready.
func (a *app) lostNodes(ctx context.Context, _ []string) (found []string) {
	nodes, err := a.kube.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil
	}
	pvs, err := a.kube.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil
	}
	index := pvinfo.NewIndex(nodes.Items)
	for i := range pvs.Items {
		node, name := index.Node(&pvs.Items[i])
		if pvinfo.ID(&pvs.Items[i]) != "" && name != "" && !schedule.Ready(node) && !slices.Contains(found, name) {
			found = append(found, name)
		}
	}
	return found
}
