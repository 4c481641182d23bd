// Package oldmounts unmounts what a kubelet forgets after the adoption of a `local` or an `nfs` PV.
//
// A pod from before the adoption has two mounts of one PV name, the old one and the driver's. A kubelet that
// restarts remembers only the driver's, and the other then keeps the pod Terminating for ever.
// That holds after an undo too, when the volume has no record. So each such pod gets a mark in its own folder,
// which the kubelet removes with the pod.
package oldmounts

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"path"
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

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	sweepInterval = 3 * time.Second
	// With no adopted volume left, a marked pod may still run for months, and each sweep asks the API server.
	undoneSweepInterval = 15 * time.Second
	listTimeout         = 30 * time.Second
)

// podMount matches the kubelet's own mount of such a PV, and a CSI driver's.
var podMount = regexp.MustCompile(`^(.*/pods/([^/]+))/volumes/` +
	`kubernetes\.io~(?:(local-volume|nfs)/([^/]+)|csi/([^/]+)/mount)$`)

// Sweeper serves one node.
type Sweeper struct {
	Client   *kube.Client
	Engine   *engine.Engine
	Node     string
	HostRoot string // mounts under it are copies
	// HasShares reports whether the node may have an adopted volume that its Engine lacks.
	HasShares func() bool
}

// podVolume is one PV as one pod has it mounted.
type podVolume struct {
	folder, pv string // folder is the pod's
	pod        types.UID
	plugin     string // the kubelet's, of the old mount; empty if that has gone
	csi        bool   // else it has only the old mount
}

func (v podVolume) oldPoint() string {
	return v.folder + "/volumes/kubernetes.io~" + v.plugin + "/" + v.pv
}

func (v podVolume) mark() string {
	return path.Join(v.folder, "plugins", volume.DriverName, "adopted-"+v.pv)
}

// Run sweeps until ctx ends. It reads the mount table only while there is an adopted volume, a share or a marked pod.
func (s Sweeper) Run(ctx context.Context) {
	marked, swept := true, time.Time{}
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		adopted := s.adopted()
		if len(adopted) == 0 && !s.HasShares() && (!marked || time.Since(swept) < undoneSweepInterval) {
			return
		}
		volumes, err := s.markedVolumes(adopted)
		marked, swept = len(volumes) > 0 || err != nil, time.Now()
		if err := errors.Join(err, s.sweep(ctx, volumes)); err != nil && ctx.Err() == nil {
			klog.ErrorS(err, "Cannot clear the mounts from before an adoption")
		}
	}, sweepInterval)
}

func (s Sweeper) adopted() map[string]bool {
	names := map[string]bool{}
	for _, v := range s.Engine.List() {
		if v.Adopted {
			names[v.Name] = true
		}
	}
	return names
}

// markedVolumes marks the mounts of adopted volumes, and gives all that have a mark.
func (s Sweeper) markedVolumes(adopted map[string]bool) (marked []podVolume, err error) {
	table, err := mountinfo.GetMounts(nil)
	for _, v := range podVolumes(table, s.HostRoot) {
		if _, missing := os.Lstat(v.mark()); missing == nil {
			marked = append(marked, v)
		} else if adopted[v.pv] || v.plugin == "nfs" && v.csi { // only a replaced PV is mounted in both ways
			marked, err = append(marked, v), errors.Join(err, os.MkdirAll(v.mark(), 0o750))
		}
	}
	return marked, err
}

func podVolumes(table []*mountinfo.Info, hostRoot string) []podVolume {
	found := map[string]podVolume{}
	for _, m := range table {
		parts := podMount.FindStringSubmatch(m.Mountpoint)
		if parts == nil || hostRoot != "/" && strings.HasPrefix(m.Mountpoint, hostRoot+"/") {
			continue
		}
		v := podVolume{folder: parts[1], pod: types.UID(parts[2]), pv: parts[4] + parts[5]}
		v.plugin, v.csi = cmp.Or(parts[3], found[v.mark()].plugin), parts[5] != "" || found[v.mark()].csi
		found[v.mark()] = v
	}
	return slices.Collect(maps.Values(found))
}

// sweep unmounts the old mounts of pods that have ended. While a pod has the driver's mount, its kubelet is not done
// with it, whatever the API server says.
func (s Sweeper) sweep(ctx context.Context, volumes []podVolume) error {
	volumes = slices.DeleteFunc(volumes, func(v podVolume) bool { return v.csi })
	if len(volumes) == 0 {
		return nil
	}
	// The pods are read after the mounts, and past any cache, so a pod that is not listed is gone and not new.
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	pods, err := s.Client.Pods(kube.AllNamespaces).List(ctx,
		metav1.ListOptions{FieldSelector: "spec.nodeName=" + s.Node})
	if err != nil {
		return err
	}
	for _, v := range volumes {
		if !slices.ContainsFunc(pods.Items, func(pod corev1.Pod) bool { return pod.UID == v.pod && mayRun(&pod) }) {
			klog.InfoS("Removing a mount from before an adoption", "target", v.oldPoint())
			err = errors.Join(err, linux.IgnoreMissing(linux.RemoveMountPoint(v.oldPoint())))
		}
	}
	return err
}

// mayRun is false only once no container of the pod runs or can start again: one that restarted without the old
// mount would find an empty directory. A pod that is merely being deleted may run through its grace period.
func mayRun(pod *corev1.Pod) bool {
	if !schedule.Finished(pod) {
		return true
	}
	containers := slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses,
		pod.Status.EphemeralContainerStatuses)
	return slices.ContainsFunc(containers, func(c corev1.ContainerStatus) bool { return c.State.Running != nil })
}
