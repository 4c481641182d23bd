package guard

import (
	"context"
	"maps"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Run reports on this node and follows the others until ctx ends. withPVs is records.Keeper.WithPVs.
func (g *Guard) Run(ctx context.Context, e Engine, withPVs func() map[volume.ID]bool) {
	var following sync.WaitGroup
	defer following.Wait()
	following.Go(func() {
		g.cluster.Client.Pods(g.namespace).Follow(ctx, kube.Follower[*corev1.Pod]{
			Labels: v1alpha1.NodePluginSelector, Listed: g.podsListed, Changed: g.podChanged,
		})
	})
	following.Go(func() {
		g.cluster.Client.LocalPathNodes().Follow(ctx, kube.Follower[*v1alpha1.LocalPathNode]{
			Listed: g.nodesListed, Changed: g.nodeChanged,
		})
	})
	r := &reporter{Guard: g, engine: e, withPVs: withPVs}
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(r.poll(ctx, time.Now())):
		}
	}
}

func (g *Guard) podsListed(pods []*corev1.Pod) {
	byNode := map[string]driverPod{}
	for _, pod := range pods {
		addPod(byNode, pod)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.pods = byNode
}

func (g *Guard) podChanged(pod *corev1.Pod, deleted bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !deleted {
		addPod(g.pods, pod)
	} else if g.pods[pod.Spec.NodeName].name == pod.Name {
		delete(g.pods, pod.Spec.NodeName)
	}
}

func addPod(byNode map[string]driverPod, pod *corev1.Pod) {
	if generation := pod.Labels["pod-template-generation"]; pod.Spec.NodeName != "" {
		byNode[pod.Spec.NodeName] = driverPod{name: pod.Name, upgraded: generation != "" && generation != "1"}
	}
}

// nodesListed keeps a missing report that has claims, as nodeChanged does.
func (g *Guard) nodesListed(nodes []*v1alpha1.LocalPathNode) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.reports == nil {
		g.reports = map[string]*report{}
	}
	maps.DeleteFunc(g.reports, func(_ string, r *report) bool { return len(r.Claims) == 0 })
	for _, node := range nodes {
		if node.Status.KeptData != nil {
			g.reports[node.Name] = node.Status.KeptData
		}
	}
}

// nodeChanged keeps a deleted report that has claims, since the data outlasts the object.
func (g *Guard) nodeChanged(node *v1alpha1.LocalPathNode, deleted bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if r := node.Status.KeptData; r != nil && deleted && len(r.Claims) == 0 {
		delete(g.reports, node.Name)
	} else if r != nil {
		g.reports[node.Name] = r
	}
}

// drivers gives the nodes that have a driver's pod or keep some claim's data, or nil if that is not known yet.
func (g *Guard) drivers() map[string]driver {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.pods == nil || g.reports == nil {
		return nil
	}
	found := map[string]driver{}
	for node, r := range g.reports {
		if len(r.Claims) > 0 {
			found[node] = driver{report: r}
		}
	}
	for node, pod := range g.pods {
		found[node] = driver{upgraded: pod.upgraded, report: g.reports[node]}
	}
	return found
}
