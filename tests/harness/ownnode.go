package harness

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/version"
)

// reservedTaint keeps other tests' pods off a node that AddNode made.
const reservedTaint = "e2e.localpath.csi/reserved"

// NodeConfig describes a node to add. The zero value is an ordinary node.
type NodeConfig struct {
	Name       string
	KubeletDir string
	// NoBackOff has the kubelet restart a container within a second, however often it has ended, from Kubernetes 1.32
	// on.
	NoBackOff bool
	// Guest runs it in QEMU, so Kill is a real power cut. It takes minutes to start, and has no File.
	Guest bool
}

// AddNode gives the test a node of its own to disrupt, with the driver serving on it.
// Only pods made with On or Tolerate run there.
func (s *Scenario) AddNode(config NodeConfig) *Node {
	s.t.Helper()
	node := s.NewNode(config)
	node.Boot()
	node.WaitDriver()
	return node
}

// NewNode is AddNode up to the first Boot, so that the test can prepare the node's files and disks.
func (s *Scenario) NewNode(config NodeConfig) *Node {
	s.t.Helper()
	s.NeedLab("it needs a node of its own")
	add := []string{"add"}
	if config.Guest {
		add = append(add, "guest")
	}
	id, err := s.lab.change(add...)
	s.Must(err)
	n := &Node{Name: cmp.Or(config.Name, id), Hostname: id, s: s, own: true}
	s.nodes[n.Name] = n
	s.Cleanup(n.remove)
	s.Must(appendLines(filepath.Join(s.lab.dir, id, "kubelet.flags"),
		"--hostname-override="+n.Name,
		"--node-labels="+corev1.LabelHostname+"="+id,
		"--register-with-taints="+reservedTaint+"="+id+":NoSchedule",
		"--root-dir="+cmp.Or(config.KubeletDir, "/var/lib/kubelet")))
	if config.NoBackOff && s.runsAtLeast("1.32") {
		s.Must(appendLines(filepath.Join(s.lab.dir, id, "kubelet.yaml"),
			"featureGates: {KubeletCrashLoopBackOffMax: true}", "crashLoopBackOff: {maxContainerRestartPeriod: 1s}"))
	}
	return n
}

// Borrow lets a subtest disrupt a node that its parent has made.
func (s *Scenario) Borrow(node *Node) *Node {
	s.t.Helper()
	borrowed := s.Node(node.Name)
	borrowed.own = node.own
	return borrowed
}

// File is where this machine keeps a path under the node's /var, /opt or /srv, whether or not the node
// is up. It leads beneath anything that the node has mounted there.
func (n *Node) File(path string) string {
	n.s.t.Helper()
	n.needOwn()
	top, _, _ := strings.Cut(strings.TrimPrefix(filepath.Clean(path), "/"), "/")
	if top != "var" && top != "opt" && top != "srv" {
		n.s.t.Fatalf("%s is not the node's own: use a path under /var, /opt or /srv", path)
	}
	return filepath.Join(n.s.lab.dir, n.Hostname, path)
}

// Boot starts the node. Its pods' statuses are stale until its kubelet has caught up.
func (n *Node) Boot() {
	n.s.t.Helper()
	n.change("boot")
}

// Kill crashes the node: its processes and mounts go at once, and all that they wrote stays.
func (n *Node) Kill() {
	n.s.t.Helper()
	n.change("kill")
}

// KillDuringCopies is Kill for a node whose driver may have frozen an image's filesystem. A real crash ends the
// freeze. Here the kernel lives on, and a process that waits to write there could not die.
func (n *Node) KillDuringCopies() {
	n.s.t.Helper()
	n.needOwn()
	n.Run(`PATH=$PATH:/usr/sbin:/sbin
		for driver in $(pgrep --exact localpath-csi); do
			kill -STOP "$driver" || continue
			while grep -qsv ') [TZ] ' /proc/"$driver"/task/*/stat; do sleep 0.01; done
		done
		findmnt --list --noheadings --output SOURCE,TARGET | while read -r source target; do
			case "$source $target" in
			/dev/loop*" /var/lib/kubelet/pods/"*) fsfreeze --unfreeze "$target" || true ;;
			esac
		done`)
	n.Kill()
}

// RestartKubelet restarts the node's kubelet and leaves its containers running.
func (n *Node) RestartKubelet() {
	n.s.t.Helper()
	n.change("restart-kubelet")
}

// SignalDriver sends a signal, such as "STOP", to the driver's process on the node.
func (n *Node) SignalDriver(signal string) {
	n.s.t.Helper()
	n.needOwn()
	id := strings.TrimPrefix(Container(n.DriverPod(), "driver").ContainerID, "containerd://")
	n.Run(`ctr -n k8s.io tasks kill --signal "SIG$1" "$2"`, signal, id)
}

// Container is the status of one of a pod's containers, or the zero value before it has any.
func Container(pod *corev1.Pod, name string) corev1.ContainerStatus {
	for _, status := range pod.Status.ContainerStatuses {
		if status.Name == name {
			return status
		}
	}
	return corev1.ContainerStatus{}
}

func (n *Node) change(verb string) {
	n.s.t.Helper()
	n.needOwn()
	_, err := n.s.lab.change(verb, n.Hostname)
	n.s.Must(err)
}

func (n *Node) needOwn() {
	n.s.t.Helper()
	if !n.own {
		n.s.t.Fatalf("other tests use %s: take a node from AddNode", n.Name)
	}
}

// remove erases the node, and then the objects that would wait for it for ever.
func (n *Node) remove() {
	s, core := n.s, n.s.Client.CoreV1()
	n.change("remove")
	node, err := core.Nodes().Get(s.Ctx, n.Name, metav1.GetOptions{})
	s.mustUnlessGone(err)
	s.mustUnlessGone(core.Nodes().Delete(s.Ctx, n.Name, metav1.DeleteOptions{}))
	for _, namespace := range []string{s.Namespace, DriverNamespace} {
		s.Must(core.Pods(namespace).DeleteCollection(s.Ctx, *metav1.NewDeleteOptions(0),
			metav1.ListOptions{FieldSelector: "spec.nodeName=" + n.Name}))
	}
	s.dropContents(node.Labels[TopologyKey])
	for _, pv := range s.PVs() {
		if value := pinnedTo(&pv); value == "" || value != node.Labels[TopologyKey] {
			continue
		}
		s.mustUnlessGone(core.PersistentVolumes().Delete(s.Ctx, pv.Name, metav1.DeleteOptions{}))
		_, err := core.PersistentVolumes().Patch(s.Ctx, pv.Name, types.MergePatchType,
			[]byte(`{"metadata": {"finalizers": null}}`), metav1.PatchOptions{})
		s.mustUnlessGone(err)
	}
}

func appendLines(path string, lines ...string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintln(file, strings.Join(lines, "\n"))
	return errors.Join(err, file.Close())
}

func (s *Scenario) runsAtLeast(kubernetes string) bool {
	s.t.Helper()
	server, err := s.Client.Discovery().ServerVersion()
	s.Must(err)
	return version.MustParseGeneric(server.GitVersion).AtLeast(version.MustParseGeneric(kubernetes))
}
