package copyin

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const ifNodeIsDead = "If node %s is dead, delete its Node or taint it out of service"

func isAttachers(finalizer string) bool { return strings.HasPrefix(finalizer, "external-attacher/") }

// blockingFinalizers are those that the deletion of a detached PV with no claim does not remove.
func blockingFinalizers(pv *corev1.PersistentVolume) []string {
	return slices.DeleteFunc(slices.Clone(pv.Finalizers), func(finalizer string) bool {
		return finalizer == pvswap.ProtectionFinalizer || isAttachers(finalizer)
	})
}

// checkFinalizers fails while one would keep a PV under Retain. It drops that of our provisioner for a node that is
// gone, since only that node would.
func (r *Request) checkFinalizers(ctx context.Context, pv *corev1.PersistentVolume) error {
	left := blockingFinalizers(pv)
	if len(left) == 0 {
		return nil
	}
	waiting := fmt.Errorf("PV %s still has finalizers %v, which its driver should drop under Retain", pv.Name, left)
	if driverOf(pv) != volume.DriverName || !pvinfo.Pinned(pv) ||
		!slices.Contains(left, pvswap.ProvisionerFinalizer) || pv.Spec.PersistentVolumeReclaimPolicy != retain {
		return waiting
	}
	nodes, err := r.API.Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	if node, name := pvinfo.NewIndex(nodes.Items).Node(pv); !schedule.Gone(node) {
		return fmt.Errorf("%w. "+ifNodeIsDead, waiting, name)
	}
	pv.Finalizers = slices.DeleteFunc(pv.Finalizers, func(f string) bool { return f == pvswap.ProvisionerFinalizer })
	if err := r.API.Volumes().Update(ctx, pv); err != nil {
		return err
	}
	return r.checkFinalizers(ctx, pv)
}
