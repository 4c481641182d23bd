package harness

import (
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// RunStatefulPod is RunPod for the one pod, NAME-0, of a StatefulSet, which makes it again once it has gone.
func (s *Scenario) RunStatefulPod(name string, options ...PodOption) *corev1.Pod {
	s.t.Helper()
	pod := NewPod(name, options...)
	_, err := s.Client.AppsV1().StatefulSets(s.Namespace).Create(s.Ctx, &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: appsv1.StatefulSetSpec{
			Selector: &metav1.LabelSelector{MatchLabels: pod.Labels},
			Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: pod.Labels}, Spec: pod.Spec},
		},
	}, metav1.CreateOptions{})
	s.Must(err)
	return s.WaitRunning(name + "-0")
}
