package schedule

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/resource"
)

func (c Cluster) resourceObstacle(pod *corev1.Pod, node *corev1.Node) string {
	others := c.pods[node.Name]
	if most := node.Status.Allocatable.Pods().Value(); int64(len(others)) >= most {
		return fmt.Sprintf("the node has its limit of %d pods", most)
	}
	wanted := resource.PodRequests(pod, resource.PodResourcesOptions{})
	if len(wanted) == 0 {
		return ""
	}
	left := node.Status.Allocatable.DeepCopy()
	for _, other := range others {
		for name, taken := range resource.PodRequests(other, resource.PodResourcesOptions{UseStatusResources: true}) {
			amount := left[name]
			amount.Sub(taken)
			left[name] = amount
		}
	}
	for _, name := range slices.Sorted(maps.Keys(wanted)) {
		if want, have := wanted[name], left[name]; !want.IsZero() && want.Cmp(have) > 0 {
			if have.Sign() < 0 {
				have.Set(0)
			}
			return fmt.Sprintf("it requests %s of %s, and the node has %s left", &want, name, &have)
		}
	}
	return ""
}

func (c Cluster) portObstacle(pod *corev1.Pod, node *corev1.Node) string {
	for _, wanted := range hostPorts(pod) {
		for _, other := range c.pods[node.Name] {
			if slices.ContainsFunc(hostPorts(other), wanted.collides) {
				return fmt.Sprintf("pod %s has host port %d there", relativeName(pod, other), wanted.number)
			}
		}
	}
	return ""
}

const anyAddress = "0.0.0.0"

type hostPort struct {
	address  string
	protocol corev1.Protocol
	number   int32
}

func (p hostPort) collides(other hostPort) bool {
	return p.number == other.number && p.protocol == other.protocol &&
		(p.address == other.address || p.address == anyAddress || other.address == anyAddress)
}

func hostPorts(pod *corev1.Pod) (ports []hostPort) {
	for _, container := range LongRunning(&pod.Spec) {
		for _, port := range container.Ports {
			if port.HostPort > 0 {
				address, protocol := cmp.Or(port.HostIP, anyAddress), cmp.Or(port.Protocol, corev1.ProtocolTCP)
				ports = append(ports, hostPort{address, protocol, port.HostPort})
			}
		}
	}
	return ports
}
