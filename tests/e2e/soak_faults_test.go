//go:build e2e

package e2e

import (
	"fmt"
	"regexp"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// A fault is aimed before the operation begins, so that it can strike at once. It has passed when strike returns.
type fault struct {
	name   string
	during []operation // those that it can disturb
	aim    func(c *chaos, node *harness.Node) (strike func())
}

var (
	driverKill     = fault{"node plugin killed", allOperations, killOnNode("driver")}
	controllerKill = fault{
		"controller killed", []operation{growing, moving}, killIn((*harness.Scenario).ControllerPod, "controller"),
	}
	nodeCrash           = fault{"whole node killed", allOperations, (*chaos).aimCrash}
	outageAndDriverKill = fault{
		"API server away, and the node plugin killed meanwhile", allOperations, (*chaos).aimOutageAndDriverKill,
	}

	// Neighbours take different operations, so those that can disturb any stand together.
	allFaults = []fault{
		driverKill, nodeCrash, outageAndDriverKill,
		{"API server away", allOperations, (*chaos).aimOutage},
		{"driver upgraded", allOperations, (*chaos).aimUpgrade},
		controllerKill,
		{"csi-provisioner killed", []operation{restoring}, killOnNode("provisioner")},
		{"node-driver-registrar killed", []operation{moving, restoring}, killOnNode("registrar")},
		{"csi-snapshotter killed", []operation{snapshotting}, killOnNode("snapshotter")},
		{"csi-resizer killed", []operation{growing}, killIn((*harness.Scenario).ControllerPod, "resizer")},
		{
			"snapshot-controller killed", []operation{snapshotting},
			killIn((*harness.Scenario).SnapshotControllerPod, "main"),
		},
	}
)

func killOnNode(container string) func(*chaos, *harness.Node) func() {
	return func(_ *chaos, node *harness.Node) func() {
		return func() { node.WaitTask(harness.DriverNamespace, harness.DaemonSetName, container).Kill() }
	}
}

// killIn kills a container of a Deployment. A pod that was struck before is replaced first, or its kubelet would back
// off for minutes.
func killIn(find func(*harness.Scenario) *corev1.Pod, container string) func(*chaos, *harness.Node) func() {
	return func(c *chaos, _ *harness.Node) func() {
		pod := find(c.Scenario)
		if harness.Container(pod, container).RestartCount > 0 {
			c.Must(c.Client.CoreV1().Pods(pod.Namespace).Delete(c.Ctx, pod.Name, metav1.DeleteOptions{}))
			pod = find(c.Scenario)
		}
		return c.Node(pod.Spec.NodeName).WaitTask(pod.Namespace, pod.Name, container).Kill
	}
}

func (c *chaos) aimCrash(node *harness.Node) func() {
	return func() {
		node.KillDuringCopies()
		node.Boot()
		node.WaitTask(harness.DriverNamespace, harness.DaemonSetName, "driver")
	}
}

// aimOutage keeps the API server away for longer than the driver waits for a silent node.
func (c *chaos) aimOutage(*harness.Node) func() {
	return func() { c.WithoutAPIServer(func() { time.Sleep(15 * time.Second) }) }
}

var diskOnline = regexp.MustCompile(`(?m)^` + harness.DefaultDisk + ` +online `)

func (c *chaos) aimOutageAndDriverKill(node *harness.Node) func() {
	driver := func() harness.Task { return node.WaitTask(harness.DriverNamespace, harness.DaemonSetName, "driver") }
	return func() {
		c.WithoutAPIServer(func() {
			driver().Kill()
			c.Eventually("the new driver to serve its disk with no API server", func() error {
				disks, err := driver().TryExec("localpath-csi", "disks")
				if err == nil && !diskOnline.MatchString(disks) {
					err = fmt.Errorf("it lists:\n%s", disks)
				}
				return err
			})
		})
	}
}

// aimUpgrade rolls out the same program under a new image name.
func (c *chaos) aimUpgrade(*harness.Node) func() {
	c.upgrades++
	image, _, _ := strings.Cut(c.nodes[0].DriverPod().Spec.Containers[0].Image, "-upgrade")
	next := fmt.Sprintf("%s-upgrade%d", image, c.upgrades)
	for _, node := range append(c.SharedNodes(1), c.nodes...) {
		node.Run(`ctr -n k8s.io images tag --force "$1" "$2"`, image, next)
	}
	return func() {
		c.Must(c.Apply(strings.ReplaceAll(c.Manifest(), image, next)))
		c.WaitRollout()
		for _, node := range c.nodes {
			equal(c.t, "the image on "+node.Name, node.DriverPod().Spec.Containers[0].Image, next)
		}
	}
}
