package schedule

import (
	"fmt"
	"maps"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// term is one required rule of pod affinity or anti-affinity. The API server has merged its matchLabelKeys into its
// selector.
type term struct {
	key     string
	matches func(*corev1.Pod) bool
}

func selectorOf(written *metav1.LabelSelector) labels.Selector {
	selector, err := metav1.LabelSelectorAsSelector(written)
	if err != nil {
		return labels.Nothing()
	}
	return selector
}

func (c Cluster) terms(owner *corev1.Pod, written []corev1.PodAffinityTerm) (terms []term) {
	for _, w := range written {
		// Most terms are ruled out by their domain, and never need their selectors.
		selectors := sync.OnceValues(func() (_, _ labels.Selector) {
			return selectorOf(w.LabelSelector), selectorOf(w.NamespaceSelector)
		})
		named := w.Namespaces
		if len(named) == 0 && w.NamespaceSelector == nil {
			named = []string{owner.Namespace}
		}
		terms = append(terms, term{w.TopologyKey, func(pod *corev1.Pod) bool {
			pods, namespaces := selectors()
			return (slices.Contains(named, pod.Namespace) || namespaces.Matches(c.namespaces[pod.Namespace])) &&
				pods.Matches(labels.Set(pod.Labels))
		}})
	}
	return terms
}

func (c Cluster) antiAffinity(pod *corev1.Pod) []term {
	if pod.Spec.Affinity == nil || pod.Spec.Affinity.PodAntiAffinity == nil {
		return nil
	}
	return c.terms(pod, pod.Spec.Affinity.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution)
}

func sameDomain(key string, a, b *corev1.Node) bool {
	value, inA := a.Labels[key]
	other, inB := b.Labels[key]
	return inA && inB && value == other
}

// antiAffinityObstacle looks at anti-affinity both ways.
func (c Cluster) antiAffinityObstacle(pod *corev1.Pod, node *corev1.Node) string {
	own := c.antiAffinity(pod)
	for _, name := range slices.Sorted(maps.Keys(c.pods)) {
		for _, other := range c.pods[name] {
			for _, t := range own {
				if sameDomain(t.key, node, c.nodes[name]) && t.matches(other) {
					return fmt.Sprintf("its anti-affinity keeps it from pod %s, on %s", relativeName(pod, other), name)
				}
			}
			for _, t := range c.antiAffinity(other) {
				if sameDomain(t.key, node, c.nodes[name]) && t.matches(pod) {
					return fmt.Sprintf("the anti-affinity of pod %s, on %s, keeps it away",
						relativeName(pod, other), name)
				}
			}
		}
	}
	return ""
}

// affinityObstacle looks at affinity. As in the scheduler, only a pod that matches all the terms counts for any.
func (c Cluster) affinityObstacle(pod *corev1.Pod, node *corev1.Node) string {
	terms := c.terms(pod, orZero(orZero(pod.Spec.Affinity).PodAffinity).RequiredDuringSchedulingIgnoredDuringExecution)
	if len(terms) == 0 {
		return ""
	}
	matchesAll := func(other *corev1.Pod) bool {
		return !slices.ContainsFunc(terms, func(t term) bool { return !t.matches(other) })
	}
	var hosts []*corev1.Node
	for name, pods := range c.pods {
		labelled := func(t term) bool { return labels.Set(c.nodes[name].Labels).Has(t.key) }
		if slices.ContainsFunc(terms, labelled) && slices.ContainsFunc(pods, matchesAll) {
			hosts = append(hosts, c.nodes[name])
		}
	}
	if len(hosts) == 0 && matchesAll(pod) { // the first of its kind may start anywhere
		hosts = append(hosts, node)
	}
	for _, t := range terms {
		if !slices.ContainsFunc(hosts, func(host *corev1.Node) bool { return sameDomain(t.key, node, host) }) {
			return "its pod affinity finds no companion in the node's " + t.key
		}
	}
	return ""
}
