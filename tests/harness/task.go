package harness

import (
	"errors"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/rand"
)

// Task is one run of a container in the lab. It is reached through containerd, so also while the API server is away.
type Task struct {
	ID string

	node                      *Node
	namespace, pod, container string
}

// FindTask finds a running container of a pod whose name begins with pod.
func (n *Node) FindTask(namespace, pod, container string) (Task, error) {
	const label = `labels."io.kubernetes.`
	filter := fmt.Sprintf(`%[1]spod.namespace"==%q,%[1]spod.name"~=%[3]q,%[1]scontainer.name"==%[4]q`, label, namespace,
		"^"+pod, container)
	id, err := n.TryRun(`ids=$(ctr -n k8s.io containers list --quiet "$1")
		[ -z "$ids" ] || ctr -n k8s.io tasks list | grep -F "$ids" | awk '$3 == "RUNNING" {print $1; exit}'`, filter)
	if err == nil && id == "" {
		err = fmt.Errorf("%s runs no container %s of %s", n.Name, container, pod)
	}
	return Task{ID: id, node: n, namespace: namespace, pod: pod, container: container}, err
}

// WaitTask waits until FindTask succeeds.
func (n *Node) WaitTask(namespace, pod, container string) (task Task) {
	n.s.t.Helper()
	n.s.Eventually("container "+container+" to run", func() (err error) {
		task, err = n.FindTask(namespace, pod, container)
		return err
	})
	return task
}

// Kill sends SIGKILL, and waits until the kubelet has started the container again.
func (t Task) Kill() {
	s := t.node.s
	s.t.Helper()
	// It may have ended by itself just now, as a sidecar does when it has lost its driver.
	_, killErr := t.node.TryRun(`ctr -n k8s.io tasks kill --signal SIGKILL "$1"`, t.ID)
	s.Eventually("container "+t.container+" to start again", func() error {
		next, err := t.node.FindTask(t.namespace, t.pod, t.container)
		if next.ID == t.ID {
			return errors.Join(errors.New("it has not ended"), killErr)
		}
		return err
	})
}

// TryExec runs a program in the container, and returns its trimmed output.
func (t Task) TryExec(command ...string) (string, error) {
	return t.node.TryRun(`exec "$@"`, append(t.exec(), command...)...)
}

func (t Task) exec() []string {
	return append(strings.Fields("ctr -n k8s.io tasks exec --exec-id"), rand.String(10), t.ID)
}

// Signal sends a signal, such as "STOP". A task that has ended is no failure.
func (t Task) Signal(signal string) {
	t.node.s.t.Helper()
	if _, err := t.node.TryRun(`ctr -n k8s.io tasks kill --signal "SIG$1" "$2"`, signal, t.ID); err != nil {
		now, _ := t.node.FindTask(t.namespace, t.pod, t.container)
		if now.ID == t.ID {
			t.node.s.Must(err)
		}
	}
}
