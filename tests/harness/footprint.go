package harness

import (
	"fmt"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Footprint is what one of the driver's processes holds, by its own metrics.
type Footprint struct {
	Goroutines, Descriptors int64
	Resident                int64
	// HeapGoal is twice the bytes that the last garbage collection found alive, and at least 4 MiB.
	HeapGoal int64
}

func (f Footprint) String() string {
	return fmt.Sprintf("%d goroutines, %d descriptors, %.1f MiB resident, a heap goal of %.1f MiB",
		f.Goroutines, f.Descriptors, float64(f.Resident)/(1<<20), float64(f.HeapGoal)/(1<<20))
}

// Footprint reads the footprint of a node plugin or the controller.
func (s *Scenario) Footprint(pod *corev1.Pod) (f Footprint, err error) {
	page, err := s.Client.CoreV1().Pods(pod.Namespace).ProxyGet("http", pod.Name, "9809", "metrics", nil).DoRaw(s.Ctx)
	if err != nil {
		return f, err
	}
	for name, into := range map[string]*int64{
		"go_goroutines": &f.Goroutines, "process_open_fds": &f.Descriptors,
		"process_resident_memory_bytes": &f.Resident, "go_memstats_next_gc_bytes": &f.HeapGoal,
	} {
		_, rest, _ := strings.Cut(string(page), "\n"+name+" ")
		text, _, _ := strings.Cut(rest, "\n")
		value, err := strconv.ParseFloat(text, 64)
		if err != nil {
			return f, fmt.Errorf("metric %s of %s: %w", name, pod.Name, err)
		}
		*into = int64(value)
	}
	return f, nil
}

// ControllerPod waits until the controller has one pod, which is ready.
func (s *Scenario) ControllerPod() *corev1.Pod {
	s.t.Helper()
	return s.onlyPod(DriverNamespace, controllerPods)
}

// SnapshotControllerPod is ControllerPod for the lab's snapshot-controller.
func (s *Scenario) SnapshotControllerPod() *corev1.Pod {
	s.t.Helper()
	return s.onlyPod(metav1.NamespaceSystem, "name=snapshot-controller")
}

func (s *Scenario) onlyPod(namespace, selector string) (pod *corev1.Pod) {
	s.t.Helper()
	s.Eventually("one ready pod with "+selector, func() error {
		pods, err := s.Client.CoreV1().Pods(namespace).List(s.Ctx, metav1.ListOptions{LabelSelector: selector})
		if err != nil {
			return err
		}
		if len(pods.Items) != 1 || pods.Items[0].DeletionTimestamp != nil {
			return fmt.Errorf("there are %d, or it is being deleted", len(pods.Items))
		}
		pod = &pods.Items[0]
		return podReady(pod)
	})
	return pod
}
