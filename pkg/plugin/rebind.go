package plugin

import (
	"context"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/bind"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (a *app) rebindCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rebind PV CLAIM",
		Short: "Give a Released volume, with its files, to a new claim",
		Long: `Give a Released volume, with its files, to a new claim.

The claim is made if it does not exist; one that is Pending is used as it is. If this is interrupted, run it again.`,
		Example: `  # Find the Released PV, and give it to claim data in namespace shop
  kubectl localpath volumes -A -o wide
  kubectl localpath rebind pvc-0d6f3c1e-5a7b-4c92-b1e4-7f20c8a9d355 data -n shop`,
		Args:              takes(2, 2, "a PV and a claim"),
		ValidArgsFunction: a.completeInTurn(a.releasedNames, a.claimNames),
	}
	a.addNodeTimeout(cmd)
	a.addPlanFlags(cmd)
	cmd.RunE = a.run(func(ctx context.Context, args []string) error {
		claim := a.namedClaim(args[1])
		return a.giveToClaim(ctx, func() (*bind.Plan, error) {
			return bind.PlanRebind(ctx, a.cluster, pvName(args[0]), claim)
		})
	})
	return cmd
}

func (a *app) giveToClaim(ctx context.Context, makePlan func() (*bind.Plan, error)) error {
	plan, err := asking(a, makePlan)
	if err != nil {
		return err
	}
	which := "existing"
	if plan.CreatesClaim {
		which = "new"
	}
	a.note("Will give volume %s, on %s, to the %s claim %s.", plan.Volume, inventory.Place(plan.Node), which,
		plan.Claim)
	a.note("It will have size %s, class %q and reclaim policy %s.", volume.FormatBytes(plan.Size), plan.Class,
		plan.Policy)
	if err := a.carryOut(ctx, "Go on?", "Binding", plan.Apply); err != nil {
		return err
	}
	return a.print(plan, func() {
		if plan.Done {
			a.say("Claim %s is bound, with the files in %s on %s.", plan.Claim, plan.Path, inventory.Place(plan.Node))
		}
	})
}

func (a *app) releasedNames(ctx context.Context, _ []string) (found []string) {
	pvs, err := a.kube.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil
	}
	for _, pv := range pvs.Items {
		if pvinfo.ID(&pv) != "" && pv.Status.Phase != corev1.VolumeBound {
			found = append(found, pv.Name)
		}
	}
	return found
}
