package movesim

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// The defaults of Kubernetes.
const (
	leaseEvery    = 10 * time.Second
	notReadyAfter = 50 * time.Second
	toleration    = 5 * time.Minute
	podGCAfter    = 40 * time.Second
	restartAfter  = 10 * time.Second
	csiTimeout    = 2 * time.Minute
)

// machine is under the world's lock, but for its clock, which is set at the start.
type machine struct {
	name    string
	offset  time.Duration // of its wall clock
	overrun time.Duration // of a permit, since its clock runs slow

	driver      *driver
	pods        map[types.UID]*container
	permits     map[string]time.Time // by pod; they outlast the driver
	movesLag    time.Duration        // before a new driver looks at the moves
	full        bool
	kubeletDead bool
	registered  bool // since its kubelet started
	renewed     time.Time
}

// container is a pod as its kubelet has it.
type container struct {
	volumes  []volume.ID
	calling  bool // the driver
	stopping time.Time
	killed   time.Time
	stopped  bool
	released bool // by the driver
}

func (w *world) evict(pod *corev1.Pod) {
	if pod.DeletionTimestamp == nil {
		pod.DeletionTimestamp, pod.Finalizers = new(metav1.Now()), []string{"kubelet"}
		pod.Status.Conditions = append(pod.Status.Conditions,
			corev1.PodCondition{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue})
		w.pods.put(w, pod)
	}
}

func (w *world) removePod() {
	delete(w.pods, podName)
	w.changed.send()
}

// controlPlane is all of Kubernetes but the kubelets.
func (f *fleet) controlPlane() {
	if f.poweredOff[apiServer] {
		f.apiBack = time.Now()
		return
	}
	for _, name := range claimNames {
		f.syncBinding(name)
		f.reclaim(name)
	}
	for name, node := range f.nodes {
		silent := time.Since(f.machines[name].renewed) > notReadyAfter
		if ready := schedule.Ready(node); ready == silent && (!ready || time.Since(f.apiBack) > notReadyAfter) {
			f.setReady(node, !silent)
		}
	}
	switch pod := f.pods[podName]; {
	case pod == nil && len(f.claims) > 0 && !f.scaledDown:
		f.createPod()
		f.pods[podName].Spec.NodeSelector = f.selector
	case pod == nil:
	case pod.Spec.NodeName == "" && pod.DeletionTimestamp != nil:
		f.removePod()
	case pod.Spec.NodeName == "":
		if f.schedule(pod); !f.takesPods(pod.Spec.NodeName) {
			pod.Spec.NodeName, pod.Status.Conditions = "", nil
		} else {
			f.pods.put(f.world, pod)
		}
	default:
		f.collect(pod, f.nodes[pod.Spec.NodeName])
	}
}

func (f *fleet) takesPods(name string) bool {
	return schedule.InService(f.nodes[name]) && !f.nodes[name].Spec.Unschedulable
}

func (f *fleet) setReady(node *corev1.Node, ready bool) {
	status := map[bool]corev1.ConditionStatus{true: corev1.ConditionTrue, false: corev1.ConditionUnknown}[ready]
	node.Status.Conditions = []corev1.NodeCondition{
		{Type: corev1.NodeReady, Status: status, LastTransitionTime: metav1.Now()},
	}
	f.nodes.put(f.world, node)
}

// collect evicts and deletes the pod of a node that is away.
func (f *fleet) collect(pod *corev1.Pod, node *corev1.Node) {
	switch {
	case node == nil || schedule.OutOfService(node):
		if f.evict(pod); time.Since(pod.DeletionTimestamp.Time) > podGCAfter && !schedule.Ready(node) {
			f.removePod()
		}
	case !schedule.Ready(node) && time.Since(node.Status.Conditions[0].LastTransitionTime.Time) > toleration:
		f.evict(pod)
	}
}

// reclaim is the provisioner.
func (f *fleet) reclaim(name string) {
	if pv, v := f.pvs[name], f.named(name); v != nil && pv.Status.Phase == corev1.VolumeReleased && f.up(v.node) {
		delete(f.data, v.ID)
		delete(f.pvs, name)
		f.changed.send()
	}
}

func (f *fleet) up(name string) bool {
	return f.running[name] != nil && f.running[name].ctx.Err() == nil
}

func (f *fleet) renews(m *machine) bool { return !m.kubeletDead && f.reachesAPI(m.name) }

// kubelet leaves its pods running while it does not reach the API server.
func (f *fleet) kubelet(m *machine) {
	if m.kubeletDead || f.poweredOff[m.name] {
		return
	}
	informed, pod := f.renews(m), f.pods[podName]
	if informed {
		f.heartbeat(m)
		if pod != nil && pod.Spec.NodeName == m.name && m.pods[pod.UID] == nil {
			m.pods[pod.UID] = &container{}
		}
	}
	for uid, c := range m.pods {
		current := pod != nil && pod.UID == uid
		if informed && c.stopping.IsZero() && (!current || pod.DeletionTimestamp != nil) {
			c.stopping = time.Now()
		}
		if time.Since(c.killed) > restartAfter && c.stopping.IsZero() {
			c.killed = time.Time{}
		}
		c.stopped = !c.stopping.IsZero() && time.Since(c.stopping) > f.stopTime
		switch {
		case c.calling:
		case c.stopped && (c.released || c.volumes == nil):
			if delete(m.pods, uid); current && informed {
				f.removePod()
			}
		case !f.up(m.name):
		case c.stopped:
			f.unpublish(m, uid, c)
		case informed && c.stopping.IsZero() && f.mounts[uid] == nil:
			f.publish(m, pod, c)
		}
	}
}

func (f *fleet) heartbeat(m *machine) {
	if !m.registered && f.nodes[m.name] == nil {
		node := &corev1.Node{}
		node.Name, node.Labels = m.name, map[string]string{volume.TopologyKey: m.name, "rack": m.name}
		node.Status.Allocatable = corev1.ResourceList{corev1.ResourcePods: resource.MustParse("10")}
		f.setReady(node, true)
		m.renewed = time.Time{}
	}
	if m.registered = true; time.Since(m.renewed) >= leaseEvery {
		m.renewed = time.Now()
	}
}

// call runs a call to the driver for each volume at once, and then done with the world's lock.
func (f *fleet) call(d *driver, c *container, call func(context.Context, volume.ID) error, done func()) {
	c.calling = true
	ids := c.volumes
	f.goroutines.Go(func() {
		ctx, cancel := context.WithTimeout(d.ctx, csiTimeout)
		defer cancel()
		var calls errgroup.Group
		for _, id := range ids {
			calls.Go(func() error { return call(ctx, id) })
		}
		err := calls.Wait()
		f.do(func() {
			if c.calling = false; err == nil && ctx.Err() == nil {
				done()
			}
		})
	})
}

// publish goes by the PVs as the kubelet first saw them.
func (f *fleet) publish(m *machine, pod *corev1.Pod, c *container) {
	if c.volumes == nil && len(f.pvs) == len(claimNames) {
		for _, pv := range f.pvs.sorted() {
			c.volumes = append(c.volumes, pvinfo.ID(pv))
		}
	}
	mountable := func() bool {
		return c.volumes != nil && !slices.ContainsFunc(c.volumes, func(id volume.ID) bool {
			v := f.data[id]
			return v == nil || v.node != m.name || v.State != volume.Ready || !f.online(v)
		})
	}
	if !mountable() {
		return
	}
	d := m.driver
	f.call(d, c, func(ctx context.Context, id volume.ID) error {
		done, err := d.standbys.Admit(ctx, id, string(pod.UID))
		if err == nil {
			context.AfterFunc(ctx, done)
		}
		return err
	}, func() {
		if mountable() && c.stopping.IsZero() {
			f.mounts[pod.UID], pod.Status.Phase = c.volumes, corev1.PodRunning
		}
	})
}

func (f *fleet) unpublish(m *machine, uid types.UID, c *container) {
	delete(f.mounts, uid)
	d, node, claim, v := m.driver, f.nodes[m.name], f.claims[claimNames[0]], f.data[c.volumes[0]]
	if c.released = node == nil || !node.Spec.Unschedulable || claim == nil || v == nil || v.Diverged ||
		f.pods[podName] == nil || f.pods[podName].UID != uid || !slices.ContainsFunc(f.names, f.takesPods) ||
		volume.ProtectionOf(nil, claim.Annotations).OnDrain != volume.Move; c.released {
		return
	}
	f.call(d, c, func(ctx context.Context, id volume.ID) error {
		return d.agent.HoldDrain(ctx, id, func(volume.ID) int64 { return 0 })
	}, func() { c.released = true })
}
