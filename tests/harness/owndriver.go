package harness

import (
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
)

// SetDiskFlags is ChangeDriverPod for the flags that name the disks.
func (n *Node) SetDiskFlags(flags ...string) {
	n.s.t.Helper()
	n.ChangeDriverPod(func(pod *corev1.Pod) {
		driver := &pod.Spec.Containers[0]
		driver.Args = append(slices.DeleteFunc(driver.Args, func(arg string) bool {
			return strings.HasPrefix(arg, "--data-dir=") || strings.HasPrefix(arg, "--config")
		}), flags...)
	})
}

// ChangeDriverPod changes the driver on a node that has not yet booted, and leaves the other nodes alone.
// It makes the node's driver pod ahead of the DaemonSet, which then adopts it.
func (n *Node) ChangeDriverPod(change PodOption) {
	s := n.s
	s.t.Helper()
	n.needOwn()
	set, err := s.Client.AppsV1().DaemonSets(DriverNamespace).Get(s.Ctx, DaemonSetName, metav1.GetOptions{})
	s.Must(err)
	pod := &corev1.Pod{ObjectMeta: set.Spec.Template.ObjectMeta, Spec: set.Spec.Template.Spec}
	pod.Name, pod.Spec.NodeName = DaemonSetName+"-"+n.Hostname, n.Name
	pod.Labels[appsv1.ControllerRevisionHashLabelKey] = s.SharedNodes(1)[0].DriverPod().
		Labels[appsv1.ControllerRevisionHashLabelKey]
	change(pod)
	// Pods that are made at once race for the namespace's quota.
	s.Must(retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		_, err := s.Client.CoreV1().Pods(DriverNamespace).Create(s.Ctx, pod, metav1.CreateOptions{})
		return err
	}))

	// A pod whose Node does not exist is soon collected. The kubelet may admit it before it has reported its own room.
	room := corev1.ResourceList{
		"pods": resource.MustParse("10"), "cpu": resource.MustParse("1"), "memory": resource.MustParse("1Gi"),
	}
	_, err = s.Client.CoreV1().Nodes().Create(s.Ctx, &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{
			Name: n.Name, Labels: map[string]string{corev1.LabelHostname: n.Hostname, corev1.LabelOSStable: "linux"},
		},
		Spec: corev1.NodeSpec{
			Taints: []corev1.Taint{{Key: reservedTaint, Value: n.Hostname, Effect: corev1.TaintEffectNoSchedule}},
		},
		Status: corev1.NodeStatus{Capacity: room, Allocatable: room},
	}, metav1.CreateOptions{})
	s.Must(err)
}

// HideLoopDevices removes the loop devices from the /dev of the node's driver container. That is how a
// container sees those that the kernel makes after it has started.
func (n *Node) HideLoopDevices() {
	n.s.t.Helper()
	n.needOwn()
	id := strings.TrimPrefix(Container(n.DriverPod(), "driver").ContainerID, "containerd://")
	n.Run(`dev=/proc/$(ctr -n k8s.io tasks list | awk -v id="$1" '$1 == id {print $2}')/root/dev
		test -c "$dev/null"
		[ "$(stat -c %d "$dev")" != "$(stat -c %d /dev)" ] || { echo "the container has this machine's /dev"; exit 1; }
		rm -f "$dev"/loop[0-9]*`, id)
}
