package harness

import (
	"fmt"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Block makes a claim ask for a raw device.
func Block(claim *corev1.PersistentVolumeClaim) {
	claim.Spec.VolumeMode = new(corev1.PersistentVolumeBlock)
}

// Device gives a pod a Block claim at /dev/CLAIM.
func Device(claim string) PodOption {
	return func(pod *corev1.Pod) {
		Mount(claim)(pod)
		container := &pod.Spec.Containers[0]
		container.VolumeMounts = container.VolumeMounts[:len(container.VolumeMounts)-1]
		container.VolumeDevices = append(container.VolumeDevices,
			corev1.VolumeDevice{Name: claim, DevicePath: "/dev/" + claim})
	}
}

// Request changes the size that a claim asks for.
func (s *Scenario) Request(claim, size string) {
	s.t.Helper()
	_, err := s.Client.CoreV1().PersistentVolumeClaims(s.Namespace).Patch(s.Ctx, claim, types.MergePatchType,
		fmt.Appendf(nil, `{"spec": {"resources": {"requests": {"storage": %q}}}}`, size), metav1.PatchOptions{})
	s.Must(err)
}

// WaitSize waits until a claim's status shows a size.
func (s *Scenario) WaitSize(claim, size string) {
	s.t.Helper()
	s.Eventually("claim "+claim+" to have "+size, func() error {
		if status := s.Claim(claim).Status; !status.Capacity.Storage().Equal(resource.MustParse(size)) {
			return fmt.Errorf("it has %s, and the conditions %v", status.Capacity.Storage(), status.Conditions)
		}
		return nil
	})
}

// WaitCapacity waits until wanted accepts the largest claim of a class that the scheduler would send to the node.
func (n *Node) WaitCapacity(class string, wanted func(bytes int64) bool) {
	n.s.t.Helper()
	n.s.Eventually("the capacity of "+n.Name+" for "+class, func() error {
		capacity, err := n.s.publishedCapacity(n.DriverPod(), class)
		if err != nil {
			return err
		}
		if size := capacity.MaximumVolumeSize; size == nil || !wanted(size.Value()) {
			return fmt.Errorf("it is %v", size)
		}
		return nil
	})
}

// Loops counts the loop devices whose files are on the filesystem that the node has mounted at a path.
func (n *Node) Loops(mountPoint string) int {
	n.s.t.Helper()
	count, err := strconv.Atoi(n.Run(`PATH=$PATH:/usr/sbin:/sbin; disk=$(mountpoint --fs-devno "$1")
		devices=$(losetup --list --noheadings --output BACK-MAJ:MIN)
		echo "$devices" | awk -v disk="$disk" '$1 == disk {n++} END {print n + 0}'`, mountPoint))
	n.s.Must(err)
	return count
}

// DriverMetric reads the one sample of the node's driver that has a name and these labels, each as in `claim="data"`.
func (n *Node) DriverMetric(name string, labels ...string) (float64, error) {
	page, err := n.scrapeDriver()
	if err != nil {
		return 0, err
	}
	return findSample(page, name, labels)
}

// KubeletMetric is DriverMetric for the node's kubelet.
func (n *Node) KubeletMetric(name string, labels ...string) (float64, error) {
	page, err := n.s.Client.CoreV1().RESTClient().Get().Resource("nodes").Name(n.Name).SubResource("proxy", "metrics").
		DoRaw(n.s.Ctx)
	if err != nil {
		return 0, err
	}
	return findSample(string(page), name, labels)
}

func findSample(page, name string, labels []string) (float64, error) {
	var values []string
	for line := range strings.Lines(page) {
		matches := strings.HasPrefix(line, name+"{")
		for _, label := range labels {
			matches = matches && (strings.Contains(line, "{"+label) || strings.Contains(line, ","+label))
		}
		if matches {
			values = append(values, strings.TrimSpace(line[strings.LastIndex(line, "}")+1:]))
		}
	}
	if len(values) != 1 {
		return 0, fmt.Errorf("%s%v has %d samples", name, labels, len(values))
	}
	return strconv.ParseFloat(values[0], 64)
}
