// Package leftover unmounts what a kubelet forgets after the adoption of a `local` PV.
//
// A pod from before the adoption has two mounts of one PV name, the old one and the driver's. A kubelet that
// restarts remembers only the driver's, and the other then keeps the pod Terminating for ever.
package leftover

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/cluster/kube"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	sweepInterval = 3 * time.Second
	listPatience  = 30 * time.Second
)

var localMount = regexp.MustCompile(`^(.*/pods/([^/]+)/volumes)/kubernetes\.io~local-volume/([^/]+)$`)

// Sweeper serves one node.
type Sweeper struct {
	Client   *kube.Client
	Engine   *engine.Engine
	Node     string
	HostRoot string // mounts under it are copies, and unmounting one would not reach the host
}

// oldMount is the kubelet's own mount of a `local` PV for one pod.
type oldMount struct {
	point, pv string
	pod       types.UID
}

// Run sweeps until ctx ends. It asks the API server only while an adopted volume has such a mount and no other in that pod.
func (s Sweeper) Run(ctx context.Context) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if err := s.sweep(ctx); err != nil && ctx.Err() == nil {
			klog.ErrorS(err, "Cannot clear the mounts from before an adoption")
		}
	}, sweepInterval)
}

func (s Sweeper) sweep(ctx context.Context) error {
	adopted := map[string]volume.ID{}
	for _, v := range s.Engine.List() {
		if v.Adopted {
			adopted[v.Name] = v.ID
		}
	}
	if len(adopted) == 0 {
		return nil
	}
	table, err := mountinfo.GetMounts(nil)
	if err != nil {
		return err
	}
	mounts := slices.DeleteFunc(unpaired(table, s.HostRoot), func(m oldMount) bool { return adopted[m.pv] == "" })
	if len(mounts) == 0 {
		return nil
	}
	// The pods are read after the mounts, and past any cache, so a pod that is not listed is gone and not new.
	ctx, cancel := context.WithTimeout(ctx, listPatience)
	defer cancel()
	pods, err := s.Client.Pods(kube.AllNamespaces).List(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=" + s.Node})
	if err != nil {
		return err
	}
	for _, m := range mounts {
		if !slices.ContainsFunc(pods.Items, func(pod corev1.Pod) bool { return pod.UID == m.pod && mayRun(&pod) }) {
			err = errors.Join(err, s.Engine.Unpublish(adopted[m.pv], m.point))
		}
	}
	return err
}

// unpaired lists the old mounts with none of the driver's beside them. While a pod has the driver's, its kubelet
// is not done with it, whatever the API server says.
func unpaired(table []*mountinfo.Info, hostRoot string) (mounts []oldMount) {
	mounted := map[string]bool{}
	for _, m := range table {
		mounted[m.Mountpoint] = true
	}
	for point := range mounted {
		parts := localMount.FindStringSubmatch(point)
		if parts == nil || hostRoot != "/" && strings.HasPrefix(point, hostRoot+"/") {
			continue
		}
		if !mounted[parts[1]+"/kubernetes.io~csi/"+parts[3]+"/mount"] {
			mounts = append(mounts, oldMount{point: point, pod: types.UID(parts[2]), pv: parts[3]})
		}
	}
	return mounts
}

// mayRun is false only once no container of the pod runs or can start again: one that restarted without the old
// mount would find an empty directory. A pod that is merely being deleted may run through its grace period.
func mayRun(pod *corev1.Pod) bool {
	if pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed {
		return true
	}
	containers := slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses)
	return slices.ContainsFunc(containers, func(c corev1.ContainerStatus) bool { return c.State.Running != nil })
}
