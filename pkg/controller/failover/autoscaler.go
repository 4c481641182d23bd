package failover

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	scaleDownDisabled = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
	// keepsNode tells the controller's scaleDownDisabled from a user's. The admission policy names both.
	keepsNode = volume.DriverName + "/keeps-node"
)

// markNodes keeps the Cluster Autoscaler from removing a node that has data, which it would once that has no pods.
func (c *Controller) markNodes(ctx context.Context, now *cluster) {
	needed := map[string]bool{}
	for _, v := range now.volumes {
		erased := v.pv.Status.Phase == corev1.VolumeReleased &&
			v.pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
		if !v.ephemeral && !erased {
			needed[v.node] = true
		}
		if v.assigned() {
			needed[v.standby.Node] = true
		}
	}
	for _, m := range now.moves {
		if m.Status.Phase != v1alpha1.MoveEnded {
			needed[m.Status.From], needed[m.Spec.To] = true, true
		}
	}
	for name, cached := range now.nodes {
		if !mark(cached.ObjectMeta.DeepCopy(), needed[name]) {
			continue
		}
		node, err := c.Nodes.Get(ctx, name)
		if err == nil && mark(&node.ObjectMeta, needed[name]) {
			err = c.Nodes.Update(ctx, node)
		}
		if err != nil && !kube.IsStale(err) {
			klog.ErrorS(err, "Cannot tell the autoscaler whether a node has data", "node", name)
			return
		}
	}
}

// mark reports whether it has changed a Node. A value that a user has set stays, and so "false" opts a node out.
func mark(node *metav1.ObjectMeta, needed bool) bool {
	value, set := node.Annotations[scaleDownDisabled]
	_, ours := node.Annotations[keepsNode]
	switch {
	case needed && !set:
		metav1.SetMetaDataAnnotation(node, scaleDownDisabled, "true")
		metav1.SetMetaDataAnnotation(node, keepsNode, "true")
	case ours && set && value != "true":
		delete(node.Annotations, keepsNode)
	case ours && !needed:
		delete(node.Annotations, keepsNode)
		delete(node.Annotations, scaleDownDisabled)
	default:
		return false
	}
	return true
}
