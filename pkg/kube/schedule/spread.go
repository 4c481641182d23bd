package schedule

import (
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
)

func (c Cluster) spreadObstacle(pod *corev1.Pod, node *corev1.Node) string {
	soft := func(rule corev1.TopologySpreadConstraint) bool { return rule.WhenUnsatisfiable != corev1.DoNotSchedule }
	rules := slices.DeleteFunc(slices.Clone(pod.Spec.TopologySpreadConstraints), soft)
	if key := missingKey(rules, node); key != "" {
		return fmt.Sprintf("it is spread over %s, and the node has no such label", key)
	}
	for _, rule := range rules {
		selector := spreadSelector(pod, rule)
		counts := map[string]int32{}
		for _, other := range c.nodes {
			if missingKey(rules, other) == "" && inSpread(pod, rule, other) {
				counts[other.Labels[rule.TopologyKey]] += c.count(other.Name, pod.Namespace, selector)
			}
		}
		skew := counts[node.Labels[rule.TopologyKey]]
		if len(counts) >= max(1, int(orZero(rule.MinDomains))) {
			skew -= slices.Min(slices.Collect(maps.Values(counts)))
		}
		if selector.Matches(labels.Set(pod.Labels)) {
			skew++
		}
		if skew > rule.MaxSkew {
			return fmt.Sprintf("its spread over %s would have a skew of %d, and allows %d", rule.TopologyKey, skew,
				rule.MaxSkew)
		}
	}
	return ""
}

func missingKey(rules []corev1.TopologySpreadConstraint, node *corev1.Node) string {
	for _, rule := range rules {
		if !labels.Set(node.Labels).Has(rule.TopologyKey) {
			return rule.TopologyKey
		}
	}
	return ""
}

// spreadSelector merges matchLabelKeys, which only newer API servers do.
func spreadSelector(pod *corev1.Pod, rule corev1.TopologySpreadConstraint) labels.Selector {
	own := labels.Set{}
	for _, key := range rule.MatchLabelKeys {
		if value, set := pod.Labels[key]; set {
			own[key] = value
		}
	}
	more, _ := labels.SelectorFromSet(own).Requirements()
	return selectorOf(rule.LabelSelector).Add(more...)
}

// inSpread reports whether a node's domain counts. By default a cordoned or tainted one does.
func inSpread(pod *corev1.Pod, rule corev1.TopologySpreadConstraint, node *corev1.Node) bool {
	barred := func(taint corev1.Taint) bool {
		return taint.Effect != corev1.TaintEffectPreferNoSchedule && !tolerates(pod, taint)
	}
	return (orZero(rule.NodeAffinityPolicy) == corev1.NodeInclusionPolicyIgnore || affinityAllows(pod, node)) &&
		(orZero(rule.NodeTaintsPolicy) != corev1.NodeInclusionPolicyHonor ||
			!slices.ContainsFunc(node.Spec.Taints, barred))
}

func (c Cluster) count(node, namespace string, selector labels.Selector) (count int32) {
	for _, pod := range c.pods[node] {
		if pod.Namespace == namespace && pod.DeletionTimestamp == nil && !selector.Empty() &&
			selector.Matches(labels.Set(pod.Labels)) {
			count++
		}
	}
	return count
}
