package reschedule

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
)

func lacksShare(driver v1alpha1.LocalPathNode) bool { return driver.Status.LacksShare() }

// nodesWithShares keeps the candidates that have the shares of a pod's PVs. Only the nodes know which share a pending
// claim will be on, so if some have every share, it keeps only those.
func nodesWithShares(
	candidates []string, pvs []*corev1.PersistentVolume, nodes []corev1.Node, drivers []v1alpha1.LocalPathNode,
) []string {
	shares := placement.NewShares(nodes, drivers)
	var sure, possible []string
	for _, driver := range drivers {
		barred := func(pv *corev1.PersistentVolume) bool { return shares.Obstacle(pv, driver.Name) != "" }
		switch {
		case !slices.Contains(candidates, driver.Name) || slices.ContainsFunc(pvs, barred):
		case lacksShare(driver):
			possible = append(possible, driver.Name)
		default:
			sure = append(sure, driver.Name)
		}
	}
	if len(sure) > 0 {
		return sure
	}
	return possible
}
