// Package reschedule clears the selected node of a pending claim that cannot be served there, and nominates a node
// with a pod's shares and room for all of its hard claims. It never touches a claim that has a volume.
package reschedule

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/peers"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	provisionerAnnotation = "volume.kubernetes.io/storage-provisioner"
	// Most claims have their volume by this age, and cost no request.
	firstCheckDelay = 5 * time.Second
	// A driver that restarts is back within this.
	outageTimeout = 30 * time.Second
	// A claim that waits is looked at more often than this, so an older note is of an outage that may have ended.
	outageTTL = 3 * time.Minute
)

type releaser struct {
	client    *kube.Client
	namespace string          // of the node plugins
	outages   *cache.Expiring // a node's name to the time since which it has been seen down
	working   *cache.Expiring // the nodes that were just seen up, so that a burst of claims costs few requests
}

// ReleaseClaims takes the selected node from each pending claim whose node is gone or has no driver, until ctx ends.
// Only that node's csi-provisioner would do so, and the scheduler picks no other meanwhile.
func ReleaseClaims(ctx context.Context, client *kube.Client, namespace string) {
	r := releaser{client, namespace, cache.NewExpiring(), cache.NewExpiring()}
	client.Claims(kube.AllNamespaces).Run(ctx, kube.Reconciler[*corev1.PersistentVolumeClaim]{
		Job: "reschedule a claim", Reconcile: r.reconcile,
	})
}

func (r releaser) reconcile(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	node := claim.Annotations[pvinfo.SelectedNode]
	if !claims.Pending(claim) || node == "" || claim.Annotations[provisionerAnnotation] != volume.DriverName {
		return nil
	}
	if _, up := r.working.Get(node); up || time.Since(claim.CreationTimestamp.Time) < firstCheckDelay {
		return kube.ErrWaiting
	}
	outage, err := r.outage(ctx, node)
	if err != nil {
		return err
	}
	if r.downFor(node, outage != "") < outageTimeout {
		return kube.ErrWaiting
	}
	if err := r.checkWanted(ctx, claim); err != nil {
		return err
	}
	if err := r.withdrawCapacity(ctx, node); err != nil {
		return err
	}
	released := claim.DeepCopy()
	delete(released.Annotations, pvinfo.SelectedNode)
	if err := r.client.Claims(claim.Namespace).Update(ctx, released); err != nil {
		return err
	}
	klog.InfoS("Handed a claim back to the scheduler", "claim", klog.KObj(claim), "node", node, "why", outage)
	event := kube.NewEvent(kube.ClaimRef(claim.Namespace, claim.Name, claim.UID), corev1.EventTypeNormal,
		"Rescheduled", fmt.Sprintf("Node %s %s, so the claim is scheduled again", node, outage))
	event.GenerateName = "rescheduled-"
	return r.client.Raise(ctx, event)
}

// outage says why a node makes no volumes, or gives "".
func (r releaser) outage(ctx context.Context, name string) (string, error) {
	node, err := r.client.Nodes().Get(ctx, name)
	switch {
	case apierrors.IsNotFound(err):
		return "is not in the cluster", nil
	case err != nil:
		return "", err
	case !schedule.Ready(node):
		return "is not ready", nil
	}
	driver, err := peers.Directory{Client: r.client, Namespace: r.namespace}.DriverPod(ctx, name)
	switch {
	case errors.Is(err, peers.ErrNoDriver):
		return "has no driver", nil
	case err != nil:
		return "", err
	}
	for _, container := range []string{"driver", "provisioner"} {
		runs := func(c corev1.ContainerStatus) bool { return c.Name == container && c.Ready }
		if !slices.ContainsFunc(driver.Status.ContainerStatuses, runs) {
			return "has no running " + container, nil
		}
	}
	return "", nil
}

func (r releaser) downFor(node string, down bool) time.Duration {
	if !down {
		r.outages.Delete(node)
		r.working.Set(node, nil, firstCheckDelay)
		return 0
	}
	noted, _ := r.outages.Get(node)
	since, known := noted.(time.Time)
	if !known {
		since = time.Now()
	}
	r.outages.Set(node, since, outageTTL)
	return time.Since(since)
}

// checkWanted gives ErrWaiting for a claim whose PV is about to bind, and for one that nothing would give another node.
// Someone may have picked that one's node by hand.
func (r releaser) checkWanted(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	if _, err := r.client.Volumes().Get(ctx, claims.VolumeName(claim)); !apierrors.IsNotFound(err) {
		return cmp.Or(err, kube.ErrWaiting)
	}
	class, err := r.client.Classes().Get(ctx, claims.ClassName(claim))
	if err != nil || ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingImmediate {
		return err
	}
	pods, err := r.client.Pods(claim.Namespace).List(ctx, metav1.ListOptions{FieldSelector: "status.phase=Pending"})
	if err != nil {
		return err
	}
	for i := range pods.Items {
		pod := &pods.Items[i]
		if pod.Spec.NodeName != claim.Annotations[pvinfo.SelectedNode] && slices.Contains(claims.Of(pod), claim.Name) {
			return nil
		}
	}
	return kube.ErrWaiting
}

// withdrawCapacity keeps the scheduler from picking the node again. Its provisioner publishes anew once it can.
func (r releaser) withdrawCapacity(ctx context.Context, node string) error {
	api := r.client.Capacities(r.namespace)
	published, err := api.List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for i := range published.Items {
		if capacity := &published.Items[i]; nodeOf(capacity) == volume.TopologyValue(node) {
			if err := api.Remove(ctx, capacity, nil); kube.IgnoreNotFound(err) != nil {
				return err
			}
		}
	}
	return nil
}

// nodeOf gives the topology value of the node whose room this is, or "".
func nodeOf(capacity *storagev1.CSIStorageCapacity) string {
	return ptr.Deref(capacity.NodeTopology, metav1.LabelSelector{}).MatchLabels[volume.TopologyKey]
}
