// Package schedule says whether a pod could run on a node, by the rules that the default scheduler must keep.
// It knows nothing of volumes, of devices, or of preemption.
package schedule

import (
	"cmp"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// Cluster is which pods run where. It is a value: With and Without leave it as it was.
type Cluster struct {
	nodes      map[string]*corev1.Node
	namespaces map[string]labels.Set
	pods       map[string][]*corev1.Pod // by node
}

// New takes a cluster's objects, and keeps pointers into them.
func New(nodes []corev1.Node, namespaces []corev1.Namespace, pods []corev1.Pod) Cluster {
	c := Cluster{
		nodes: map[string]*corev1.Node{}, namespaces: map[string]labels.Set{}, pods: map[string][]*corev1.Pod{},
	}
	for i := range nodes {
		c.nodes[nodes[i].Name] = &nodes[i]
	}
	for _, namespace := range namespaces {
		c.namespaces[namespace.Name] = namespace.Labels
	}
	for i := range pods {
		if pod := &pods[i]; c.nodes[pod.Spec.NodeName] != nil && !Finished(pod) {
			c.pods[pod.Spec.NodeName] = append(c.pods[pod.Spec.NodeName], pod)
		}
	}
	return c
}

// Finished reports whether a pod has ended for good.
func Finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// Evicted reports whether a pod is ending because of an eviction.
func Evicted(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp != nil && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.DisruptionTarget && c.Status == corev1.ConditionTrue
	})
}

// LongRunning gives a pod's sidecars and its ordinary containers.
func LongRunning(pod *corev1.PodSpec) []corev1.Container {
	sidecars := slices.DeleteFunc(slices.Clone(pod.InitContainers), func(c corev1.Container) bool {
		return orZero(c.RestartPolicy) != corev1.ContainerRestartPolicyAlways
	})
	return append(sidecars, pod.Containers...)
}

// With is the cluster once a pod runs on a node.
func (c Cluster) With(pod *corev1.Pod, node string) Cluster {
	c.pods = maps.Clone(c.pods)
	c.pods[node] = append(slices.Clip(c.pods[node]), pod)
	return c
}

// Without is the cluster once a pod has left the node that it names.
func (c Cluster) Without(pod *corev1.Pod) Cluster {
	c.pods = maps.Clone(c.pods)
	same := func(other *corev1.Pod) bool { return other.Namespace == pod.Namespace && other.Name == pod.Name }
	c.pods[pod.Spec.NodeName] = slices.DeleteFunc(slices.Clone(c.pods[pod.Spec.NodeName]), same)
	return c
}

// Obstacle says in a clause what keeps a new pod off a node, or gives "". The pod has a nodeName only if its author set
// one.
func (c Cluster) Obstacle(pod *corev1.Pod, node *corev1.Node) string {
	checks := []func(*corev1.Pod, *corev1.Node) string{NodeObstacle, c.resourceObstacle, c.portObstacle}
	if pod.Spec.NodeName == "" { // the kubelet's own admission stops short of these
		checks = append(checks, c.antiAffinityObstacle, c.affinityObstacle, c.spreadObstacle)
	}
	for _, check := range checks {
		if obstacle := check(pod, node); obstacle != "" {
			return obstacle
		}
	}
	return ""
}

// relativeName names another pod, and leaves out the namespace if that is the same.
func relativeName(pod, other *corev1.Pod) string {
	if pod.Namespace == other.Namespace {
		return other.Name
	}
	return other.Namespace + "/" + other.Name
}

func orZero[T any](pointer *T) T { return *cmp.Or(pointer, new(T)) }

// PodReady reports whether a pod serves and is not being deleted.
func PodReady(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}
