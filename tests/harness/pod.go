package harness

import (
	"bytes"
	"fmt"
	"io"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// PodOption changes a pod before it is created.
type PodOption func(*corev1.Pod)

// Mount mounts a claim at /CLAIM.
func Mount(claim string) PodOption {
	return MountSource(claim, corev1.VolumeSource{
		PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim},
	})
}

// MountSource mounts any volume at /NAME.
func MountSource(name string, source corev1.VolumeSource) PodOption {
	return func(pod *corev1.Pod) {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: name, VolumeSource: source})
		container := &pod.Spec.Containers[0]
		container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: name, MountPath: "/" + name})
	}
}

// On has the scheduler put a pod on a node.
func On(node *Node) PodOption {
	return func(pod *corev1.Pod) {
		pod.Spec.NodeSelector = map[string]string{corev1.LabelHostname: node.Hostname}
		Tolerate(node)(pod)
	}
}

// OnAny keeps a pod to some nodes.
func OnAny(nodes ...*Node) PodOption {
	return func(pod *corev1.Pod) {
		rule := corev1.NodeSelectorRequirement{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn}
		for _, node := range nodes {
			rule.Values = append(rule.Values, node.Hostname)
			Tolerate(node)(pod)
		}
		terms := []corev1.NodeSelectorTerm{{MatchExpressions: []corev1.NodeSelectorRequirement{rule}}}
		pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: terms},
		}}
	}
}

// Tolerate lets a pod run on a node that AddNode made, without sending it there.
func Tolerate(node *Node) PodOption {
	return func(pod *corev1.Pod) {
		pod.Spec.Tolerations = append(pod.Spec.Tolerations, corev1.Toleration{Key: reservedTaint, Value: node.Hostname})
	}
}

// Script has a pod run a shell script in place of sleeping. The pod's container ends when it does.
func Script(script string) PodOption {
	return func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Command = []string{"sh", "-ec", "trap exit TERM; (" + script + "\n) & wait $!"}
	}
}

// NewPod describes a busybox pod that sleeps, and stops as soon as it is told to.
func NewPod(name string, options ...PodOption) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"name": name}},
		Spec: corev1.PodSpec{
			// With 0 the pod's object would go before its container and mounts do.
			TerminationGracePeriodSeconds: new(int64(1)),
			AutomountServiceAccountToken:  new(false),
			Containers: []corev1.Container{
				{Name: "main", Image: "busybox", ImagePullPolicy: corev1.PullIfNotPresent},
			},
		},
	}
	for _, option := range append([]PodOption{Script("exec sleep 2147483647")}, options...) {
		option(pod)
	}
	return pod
}

// CreatePod creates a NewPod.
func (s *Scenario) CreatePod(name string, options ...PodOption) {
	s.t.Helper()
	_, err := s.Client.CoreV1().Pods(s.Namespace).Create(s.Ctx, NewPod(name, options...), metav1.CreateOptions{})
	s.Must(err)
}

// RunPod creates a NewPod and waits until it runs.
func (s *Scenario) RunPod(name string, options ...PodOption) *corev1.Pod {
	s.t.Helper()
	s.CreatePod(name, options...)
	return s.WaitRunning(name)
}

// Pod reads a pod.
func (s *Scenario) Pod(name string) *corev1.Pod {
	s.t.Helper()
	pod, err := s.Client.CoreV1().Pods(s.Namespace).Get(s.Ctx, name, metav1.GetOptions{})
	s.Must(err)
	return pod
}

// WaitRunning waits until a pod exists and all its containers are ready.
func (s *Scenario) WaitRunning(name string) (pod *corev1.Pod) {
	s.t.Helper()
	s.Eventually("pod "+name+" to run", func() (err error) {
		if pod, err = s.Client.CoreV1().Pods(s.Namespace).Get(s.Ctx, name, metav1.GetOptions{}); err != nil {
			return err
		}
		return podReady(pod)
	})
	s.Node(pod.Spec.NodeName)
	return pod
}

func podReady(pod *corev1.Pod) error {
	if pod.Status.Phase != corev1.PodRunning {
		return fmt.Errorf("%s is %s", pod.Name, pod.Status.Phase)
	}
	for _, container := range pod.Status.ContainerStatuses {
		if !container.Ready {
			return fmt.Errorf("container %s of %s is not ready%s", container.Name, pod.Name, describeWait(container))
		}
	}
	return nil
}

// DeletePod deletes a pod and waits until it is gone, and so its volumes are unmounted.
func (s *Scenario) DeletePod(name string) {
	s.t.Helper()
	s.deletePod(s.Namespace, name)
}

func (s *Scenario) deletePod(namespace, name string) {
	s.t.Helper()
	pods := s.Client.CoreV1().Pods(namespace)
	s.Must(pods.Delete(s.Ctx, name, metav1.DeleteOptions{}))
	s.Eventually("pod "+name+" to go", func() error { return Gone(pods.Get(s.Ctx, name, metav1.GetOptions{})) })
}

// Exec runs a script with sh -e in a pod, with args as $1 and so on, and returns its trimmed output.
func (s *Scenario) Exec(pod, script string, args ...string) string {
	s.t.Helper()
	out, err := s.TryExec(pod, script, args...)
	if err != nil {
		s.t.Fatalf("in pod %s: %s: %v", pod, strings.Join(append([]string{script}, args...), " "), err)
	}
	return out
}

// TryExec is Exec for a script that may fail. The error holds what the script printed.
func (s *Scenario) TryExec(pod, script string, args ...string) (string, error) {
	return s.Kubectl(append([]string{"--namespace", s.Namespace, "exec", pod, "--", "sh", "-ec", script, "sh"},
		args...)...)
}

// FollowLog gives a function that waits until a pod's container has ended, and returns the whole lines of its log.
func (s *Scenario) FollowLog(pod string) func() string {
	s.t.Helper()
	log, err := s.Client.CoreV1().Pods(s.Namespace).GetLogs(pod, &corev1.PodLogOptions{Follow: true}).Stream(s.Ctx)
	s.Must(err)
	read := make(chan string, 1)
	go func() {
		defer log.Close()
		text, _ := io.ReadAll(log) // it does not always end cleanly
		read <- string(text[:max(bytes.LastIndexByte(text, '\n'), 0)])
	}()
	return func() string { return <-read }
}
