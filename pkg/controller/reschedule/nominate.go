package reschedule

import (
	"context"
	"math/rand/v2"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// NominateNodes points the scheduler to a node with the shares, and room for all the hard claims, of a pod that a node
// has refused, until ctx ends. The scheduler checks each claim alone, so it would pick the same node again.
// A nomination is only the node that it tries first, under all its rules, and it drops the nomination if that node
// refuses too.
func NominateNodes(ctx context.Context, client *kube.Client, namespace string) {
	client.Pods(kube.AllNamespaces).Run(ctx, kube.Reconciler[*corev1.Pod]{
		Job: "nominate a node with room", Fields: "spec.nodeName=",
		Reconcile: func(ctx context.Context, pod *corev1.Pod) error {
			return kube.WaitIfStale(nominate(ctx, client, namespace, pod))
		},
	})
}

// demand is what a pod's pending claims ask of one class. Soft ones ask for no room.
type demand struct {
	class          *storagev1.StorageClass
	total, largest int64
}

func nominate(ctx context.Context, client *kube.Client, namespace string, pod *corev1.Pod) error {
	bindingFailed := slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodScheduled && c.Reason == corev1.PodReasonSchedulerError
	})
	if !bindingFailed || pod.Status.NominatedNodeName != "" || len(claims.Of(pod)) < 2 {
		return nil
	}
	demands, pvs, err := demandsOf(ctx, client, pod)
	if err != nil || len(demands) == 0 {
		return err
	}
	cached := metav1.ListOptions{ResourceVersion: "0"}
	drivers, err := client.LocalPathNodes().List(ctx, cached)
	if err != nil {
		return err
	}
	sharesMatter := slices.ContainsFunc(drivers.Items, lacksShare)
	if !sharesMatter && totalOf(demands) == 0 {
		return nil
	}
	nodes, err := client.Nodes().List(ctx, cached)
	if err != nil {
		return err
	}
	capacities, err := client.Capacities(namespace).List(ctx, cached)
	if err != nil {
		return err
	}
	candidates := nodesWithRoom(pod, demands, nodes.Items, capacities.Items)
	if sharesMatter {
		candidates = nodesWithShares(candidates, pvs, nodes.Items, drivers.Items)
	}
	if len(candidates) == 0 {
		return kube.ErrWaiting
	}
	// Pick at random, so that a node which the scheduler rejects is not nominated every time.
	node := candidates[rand.N(len(candidates))]
	klog.V(1).InfoS("Nominating a node with room for all of a pod's claims", "pod", klog.KObj(pod), "node", node)
	return client.Pods(pod.Namespace).Nominate(ctx, pod, node)
}

// demandsOf gives a pod's demands by the name of their class, and the PVs that it has already.
func demandsOf(
	ctx context.Context, client *kube.Client, pod *corev1.Pod,
) (demands map[string]demand, pvs []*corev1.PersistentVolume, _ error) {
	demands = map[string]demand{}
	for _, name := range claims.Of(pod) {
		claim, err := client.Claims(pod.Namespace).Get(ctx, name)
		if err != nil {
			return nil, nil, err
		}
		if claim.Spec.VolumeName != "" {
			pv, err := client.Volumes().Get(ctx, claim.Spec.VolumeName)
			if err != nil {
				return nil, nil, err
			}
			pvs = append(pvs, pv)
		}
		if !claims.Pending(claim) || claims.ClassName(claim) == "" {
			continue
		}
		class, err := client.Classes().Get(ctx, claims.ClassName(claim))
		if err != nil {
			return nil, nil, err
		}
		if class.Provisioner != volume.DriverName {
			continue
		}
		var size int64
		if _, hard := claims.HardClass(claim, class); hard {
			size = claims.Size(claim)
		}
		d := demands[class.Name]
		demands[class.Name] = demand{class, d.total + size, max(d.largest, size)}
	}
	return demands, pvs, nil
}

func totalOf(demands map[string]demand) (total int64) {
	for _, d := range demands {
		total += d.total
	}
	return total
}

// nodesWithRoom names the nodes that the pod may use, and that have published room for each demand. What they publish
// does not say whether two classes share a disk, so if some have room even in that case, it names only those.
func nodesWithRoom(
	pod *corev1.Pod, demands map[string]demand, nodes []corev1.Node, capacities []storagev1.CSIStorageCapacity,
) []string {
	total := totalOf(demands)
	room := map[[2]string]int64{} // by node and class, where the largest claim fits
	for i, c := range capacities {
		d, asked := demands[c.StorageClassName]
		if asked && c.Capacity != nil && c.MaximumVolumeSize != nil && c.MaximumVolumeSize.Value() >= d.largest {
			room[[2]string{nodeOf(&capacities[i]), c.StorageClassName}] = c.Capacity.Value()
		}
	}
	var sure, possible []string
	for i := range nodes {
		node := &nodes[i]
		fits, fitsShared := schedule.NodeObstacle(pod, node) == "", true
		for name, d := range demands {
			_, allowed := claims.AllowedTerm(d.class, node)
			has := room[[2]string{volume.TopologyValue(node.Name), name}]
			fits, fitsShared = fits && allowed && has >= d.total, fitsShared && (d.total == 0 || has >= total)
		}
		if fits && fitsShared {
			sure = append(sure, node.Name)
		} else if fits {
			possible = append(possible, node.Name)
		}
	}
	if len(sure) > 0 {
		return sure
	}
	return possible
}
