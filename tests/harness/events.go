package harness

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// WaitEvent waits for an event about the named object, with this reason and all these words in
// its message, and returns the message.
func (s *Scenario) WaitEvent(object, reason string, words ...string) (message string) {
	s.t.Helper()
	s.Eventually(fmt.Sprintf("a %s event on %s saying %q", reason, object, words), func() error {
		events, err := s.Client.CoreV1().Events(s.Namespace).List(s.Ctx,
			metav1.ListOptions{FieldSelector: "involvedObject.name=" + object + ",reason=" + reason})
		if err != nil {
			return err
		}
		for _, event := range events.Items {
			message = event.Message
			if !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(message, word) }) {
				return nil
			}
		}
		return fmt.Errorf("none of the %d with that reason does", len(events.Items))
	})
	return message
}

func (c *Cluster) describeEvents(namespace string) string {
	events, err := c.Client.CoreV1().Events(namespace).List(context.Background(), metav1.ListOptions{})
	if err != nil {
		return fmt.Sprintf("--- events in %s: %v\n", namespace, err)
	}
	slices.SortStableFunc(events.Items, func(a, b corev1.Event) int { return eventTime(a).Compare(eventTime(b)) })
	var text strings.Builder
	fmt.Fprintf(&text, "--- events in %s\n", namespace)
	for _, event := range events.Items {
		if event.Reason != "MissingClusterDNS" { // the lab has no DNS
			fmt.Fprintf(&text, "%s %s/%s %s: %s\n", eventTime(event).Format(time.TimeOnly),
				event.InvolvedObject.Kind, event.InvolvedObject.Name, event.Reason, event.Message)
		}
	}
	return text.String()
}

func eventTime(event corev1.Event) time.Time {
	if event.LastTimestamp.IsZero() {
		return event.EventTime.Time
	}
	return event.LastTimestamp.Time
}

// describeDrivers gives the state and the last log lines of the controller, and of the drivers on these nodes or on
// all.
func (c *Cluster) describeDrivers(nodes []string) string {
	pods, err := c.Client.CoreV1().Pods(DriverNamespace).List(context.Background(),
		metav1.ListOptions{LabelSelector: allPods})
	if err != nil {
		return fmt.Sprintf("--- the driver's pods: %v\n", err)
	}
	var text strings.Builder
	for _, pod := range pods.Items {
		if len(nodes) > 0 && pod.Spec.ServiceAccountName != ControllerName &&
			!slices.Contains(nodes, pod.Spec.NodeName) {
			continue
		}
		for _, container := range pod.Status.ContainerStatuses {
			fmt.Fprintf(&text, "--- %s of %s on %s: %d restarts%s\n%s\n", container.Name, pod.Name, pod.Spec.NodeName,
				container.RestartCount, describeWait(container), c.lastLogLines(&pod, container.Name))
		}
	}
	return text.String()
}

func (c *Cluster) lastLogLines(pod *corev1.Pod, container string) string {
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
	defer cancel()
	lines := int64(12)
	if container == "driver" {
		lines = 60
	}
	log, err := c.Client.CoreV1().Pods(pod.Namespace).
		GetLogs(pod.Name, &corev1.PodLogOptions{Container: container, TailLines: &lines}).DoRaw(ctx)
	if err != nil {
		return err.Error()
	}
	return strings.TrimSpace(string(log))
}

func describeWait(container corev1.ContainerStatus) string {
	if waiting := container.State.Waiting; waiting != nil {
		return strings.TrimRight(fmt.Sprintf(", %s: %s", waiting.Reason, waiting.Message), ": ")
	}
	return ""
}
