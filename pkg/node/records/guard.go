package records

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	pluginLabels = "app.kubernetes.io/name=localpath-csi,app.kubernetes.io/component=node"
	// A call that comes just after the driver's start waits this long for the first lists.
	startTimeout  = 15 * time.Second
	startInterval = 200 * time.Millisecond
	joinInterval  = time.Second
)

// Holdings is the part of the engine that a Guard reports on.
type Holdings interface {
	NewVolumes
	Disks() []engine.Disk
	List() []engine.Volume
	Joining() bool
	Joined() error
	FormerPeers(cluster string) []volume.DiskID
	SetPeers(on volume.DiskID, peers disk.Peers) error
}

// Guard keeps a claim from starting empty while some node has its data. Each node reports such claims in an annotation
// of its own pod and follows the others' pods, so a claim that has no such data costs no request.
type Guard struct {
	cluster        Cluster
	namespace, pod string
	ready          chan struct{} // closed once this node's report and the others' are known

	mu      sync.Mutex
	own     *report
	plugins map[string]plugin // by node; nil until they have been listed
	waitFor string            // whom a new cluster has yet to hear from
}

// plugin is what is known of one node's driver.
type plugin struct {
	pod      string  // empty once it has been deleted
	upgraded bool    // its pod is not of the DaemonSet's first template
	text     string  // the annotation that its pod has now
	report   *report // the last one from that node, by whichever pod
}

// NewGuard makes the Guard of the plugin in a pod. It passes no claim until it runs.
func NewGuard(cluster Cluster, namespace, pod string) *Guard {
	return &Guard{cluster: cluster, namespace: namespace, pod: pod, ready: make(chan struct{}), own: &report{}}
}

// CheckNewClaim makes Cluster an engine.ClaimGuard.
func (c Cluster) CheckNewClaim(ctx context.Context, claim volume.Claim) error {
	if c.Guard == nil {
		return nil
	}
	return c.Guard.check(ctx, claim)
}

func (g *Guard) check(ctx context.Context, name volume.Claim) error {
	select {
	case <-g.ready:
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(startTimeout):
		return volume.ErrOffline.Errorf("node %s cannot tell yet whether claim %s has data on some node: "+
			"it has not been able to read its Node, the PVs and the driver's pods. See its driver's log",
			g.cluster.Node, name)
	}
	name, err := g.finalClaim(ctx, name)
	if err != nil {
		return err
	}
	holders, waitFor := g.lookUp(name)
	holders = slices.DeleteFunc(holders, func(node string) bool { return g.goneForGood(ctx, node) })
	if len(holders) == 0 && waitFor == "" {
		return nil
	}
	if claim, err := g.read(ctx, name); err != nil || claim.Annotations[volume.StartEmpty] == "true" {
		return err
	}
	target := name.Name + " -n " + name.Namespace
	orEmpty := "For a new volume, run `kubectl annotate pvc " + target + " " + volume.StartEmpty + "=true`"
	if len(holders) == 0 {
		return volume.ErrOffline.Errorf("the driver is new in this cluster, "+
			"and claim %s may have data from an earlier one. "+
			"It waits for %s. %s", name, waitFor, orEmpty)
	}
	return volume.ErrRefused.Errorf("node %s has the data of an earlier claim %s. To give it to this one, run "+
		"`kubectl localpath recover %s`. %s", strings.Join(holders, " and node "), name, target, orEmpty)
}

// finalClaim is the claim that will have the volume. CDI fills one called prime-UID, which the final one owns.
func (g *Guard) finalClaim(ctx context.Context, name volume.Claim) (volume.Claim, error) {
	if !strings.HasPrefix(name.Name, "prime-") {
		return name, nil
	}
	claim, err := g.read(ctx, name)
	if err != nil {
		return name, err
	}
	if owner := metav1.GetControllerOf(claim); owner != nil && owner.Kind == "PersistentVolumeClaim" {
		name.Name = owner.Name
	}
	return name, nil
}

func (g *Guard) read(ctx context.Context, name volume.Claim) (*corev1.PersistentVolumeClaim, error) {
	claim, err := g.cluster.Client.Claims(name.Namespace).Get(ctx, name.Name)
	if apierrors.IsNotFound(err) { // a final error, or the provisioner would go on trying for it
		return nil, volume.ErrRefused.Errorf("claim %s has been deleted", name)
	}
	if err != nil {
		return nil, volume.ErrOffline.Errorf("cannot read claim %s: %w", name, err)
	}
	return claim, nil
}

func (g *Guard) lookUp(claim volume.Claim) (holders []string, waitFor string) {
	wanted := digest(claim)
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.own.keeps(wanted) {
		holders = append(holders, g.cluster.Node)
	}
	for node, p := range g.plugins {
		if node != g.cluster.Node && p.report != nil && p.report.keeps(wanted) {
			holders = append(holders, node)
		}
	}
	slices.Sort(holders)
	return holders, g.waitFor
}

// goneForGood is true of a node that has been deleted or forgotten. One that is only down keeps its claims waiting.
func (g *Guard) goneForGood(ctx context.Context, name string) bool {
	node, err := g.cluster.Client.Nodes().Get(ctx, name)
	return apierrors.IsNotFound(err) || err == nil && node.Annotations[pvinfo.Forgotten] != "" && !schedule.Ready(node)
}

// Run reports on this node and follows the others until ctx ends. The keeper must run too.
func (g *Guard) Run(ctx context.Context, e Holdings, keeper *Keeper) {
	var following sync.WaitGroup
	defer following.Wait()
	following.Go(func() {
		g.cluster.Client.Pods(g.namespace).Follow(ctx, kube.Follower[*corev1.Pod]{
			Labels: pluginLabels, Listed: g.podsListed, Changed: g.podChanged,
		})
	})
	r := &reporter{Guard: g, engine: e, withPVs: keeper.watch.withPVs}
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(r.poll(ctx, time.Now())):
		}
	}
}

func (g *Guard) podsListed(pods []*corev1.Pod) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.plugins == nil {
		g.plugins = map[string]plugin{}
	}
	for node := range g.plugins {
		g.dropPod(node)
	}
	for _, pod := range pods {
		g.addPod(pod)
	}
}

func (g *Guard) podChanged(pod *corev1.Pod, deleted bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !deleted {
		g.addPod(pod)
	} else if g.plugins[pod.Spec.NodeName].pod == pod.Name {
		g.dropPod(pod.Spec.NodeName)
	}
}

// addPod is called with g.mu held.
func (g *Guard) addPod(pod *corev1.Pod) {
	node := pod.Spec.NodeName
	if node == "" {
		return
	}
	p, text := g.plugins[node], pod.Annotations[reportAnnotation]
	if text != "" && text != p.text {
		if parsed := new(report); json.Unmarshal([]byte(text), parsed) == nil {
			p.report = parsed
		} else {
			klog.InfoS("Cannot read a node's report of the data that it keeps", "node", node)
		}
	}
	generation := pod.Labels["pod-template-generation"]
	p.pod, p.text, p.upgraded = pod.Name, text, generation != "" && generation != "1"
	g.plugins[node] = p
}

// dropPod keeps a report that has claims, since the data outlasts the pod. It is called with g.mu held.
func (g *Guard) dropPod(node string) {
	if last := g.plugins[node].report; last != nil && len(last.Claims) > 0 {
		g.plugins[node] = plugin{report: last}
	} else {
		delete(g.plugins, node)
	}
}

func (g *Guard) view() map[string]plugin {
	g.mu.Lock()
	defer g.mu.Unlock()
	return maps.Clone(g.plugins)
}
