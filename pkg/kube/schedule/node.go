package schedule

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	scheduling "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"
)

// NodeObstacle is the part of Obstacle that does not depend on other pods.
func NodeObstacle(pod *corev1.Pod, node *corev1.Node) string {
	rule, taints := ExcludingRule(pod, node), BarringTaints(pod, node)
	switch {
	case pod.Spec.NodeName != "" && pod.Spec.NodeName != node.Name:
		return "its nodeName is " + pod.Spec.NodeName
	case !Ready(node):
		return "the node is not ready"
	case rule != "":
		return "its " + rule + " excludes the node"
	case CordonBars(pod, node):
		return "the node is cordoned"
	case len(taints) > 0:
		return "it does not tolerate the taint " + taints[0].ToString()
	}
	return ""
}

// Ready reports whether a node, which may be nil, says that it is.
func Ready(node *corev1.Node) bool {
	return node != nil && slices.ContainsFunc(node.Status.Conditions, func(condition corev1.NodeCondition) bool {
		return condition.Type == corev1.NodeReady && condition.Status == corev1.ConditionTrue
	})
}

// ExcludingRule names, for the middle of a sentence, the pod's own rule that excludes a node. It gives "" if none does.
func ExcludingRule(pod *corev1.Pod, node *corev1.Node) string {
	if selector := labels.SelectorFromSet(pod.Spec.NodeSelector); !selector.Matches(labels.Set(node.Labels)) {
		return "nodeSelector, " + selector.String() + ","
	}
	if !affinityAllows(pod, node) {
		return "node affinity"
	}
	return ""
}

// CordonBars reports whether a cordon keeps a pod off a node.
func CordonBars(pod *corev1.Pod, node *corev1.Node) bool {
	return pod.Spec.NodeName == "" && node.Spec.Unschedulable &&
		!tolerates(pod, corev1.Taint{Key: corev1.TaintNodeUnschedulable, Effect: corev1.TaintEffectNoSchedule})
}

// BarringTaints lists the taints that keep a pod off a node.
func BarringTaints(pod *corev1.Pod, node *corev1.Node) (taints []corev1.Taint) {
	for _, taint := range node.Spec.Taints {
		bars := taint.Effect == corev1.TaintEffectNoExecute ||
			pod.Spec.NodeName == "" && taint.Effect == corev1.TaintEffectNoSchedule
		if bars && !tolerates(pod, taint) {
			taints = append(taints, taint)
		}
	}
	return taints
}

func affinityAllows(pod *corev1.Pod, node *corev1.Node) bool {
	matches, _ := nodeaffinity.GetRequiredNodeAffinity(pod).Match(node) // a bad term matches nothing
	return matches
}

func tolerates(pod *corev1.Pod, taint corev1.Taint) bool {
	return scheduling.TolerationsTolerateTaint(klog.Background(), pod.Spec.Tolerations, &taint, true)
}

// OutOfService reports whether someone has stated, by a taint, that a node is off. The node may be nil.
func OutOfService(node *corev1.Node) bool {
	return node != nil && slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool {
		return taint.Key == corev1.TaintNodeOutOfService
	})
}

// Gone reports whether a person has said that a node runs nothing: it is nil, having been deleted, or OutOfService.
func Gone(node *corev1.Node) bool { return node == nil || OutOfService(node) }

// InService reports whether a node, which may be nil, is Ready and not OutOfService.
func InService(node *corev1.Node) bool { return Ready(node) && !OutOfService(node) }
