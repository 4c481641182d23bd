package harness

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// The names that deploy/install.yaml promises.
const (
	DriverName      = "localpath.csi"
	DriverNamespace = "localpath-system"
	DaemonSetName   = "localpath-csi-node"
	ControllerName  = "localpath-csi-controller"
	TopologyKey     = "localpath.csi/node"
	ShippedClass    = "localpath"
	SizedClass      = "localpath-sized"
	DefaultDisk     = "/var/lib/localpath"
)

const (
	manifestFile   = "deploy/install.yaml"
	imageFile      = "bin/image.tar"
	allPods        = "app.kubernetes.io/name=localpath-csi"
	controllerPods = allPods + ",app.kubernetes.io/component=controller"
	driverPods     = allPods + ",app.kubernetes.io/component=node"
)

// InstallDriver applies the shipped manifest and waits until every node can serve a claim.
// In the lab it first loads bin/image.tar, and replaces the pods of an earlier run.
func (c *Cluster) InstallDriver() error {
	if c.lab != nil {
		if _, err := os.Stat(c.Path(imageFile)); err != nil {
			return fmt.Errorf("%w: run 'make image'", err)
		}
		if err := c.LoadImages(c.Path(imageFile)); err != nil {
			return err
		}
		err := c.Client.CoreV1().Pods(DriverNamespace).DeleteCollection(context.Background(),
			metav1.DeleteOptions{}, metav1.ListOptions{LabelSelector: allPods})
		if err != nil {
			return err
		}
	}
	if _, err := c.Kubectl("apply", "--filename", c.manifestPath()); err != nil {
		return err
	}
	if err := poll("the driver on every node", c.driverRolledOut); err != nil {
		return fmt.Errorf("%w\n%s%s", err, c.describeEvents(DriverNamespace), c.describeDrivers(nil))
	}
	return nil
}

func (c *Cluster) driverRolledOut() error {
	set, err := c.Client.AppsV1().DaemonSets(DriverNamespace).Get(context.Background(), DaemonSetName,
		metav1.GetOptions{})
	if err != nil {
		return err
	}
	status := set.Status
	pods, err := c.listDrivers("")
	if err != nil {
		return err
	}
	want := status.DesiredNumberScheduled
	if status.ObservedGeneration < set.Generation || want == 0 || status.UpdatedNumberScheduled != want ||
		len(pods) != int(want) {
		return fmt.Errorf("%d pods of %d are up to date", status.UpdatedNumberScheduled, want)
	}
	for _, pod := range pods {
		if err := c.driverServes(pod.Spec.NodeName); err != nil {
			return err
		}
	}
	return c.controllerServes()
}

func (c *Cluster) controllerServes() error {
	pods, err := c.Client.CoreV1().Pods(DriverNamespace).List(context.Background(),
		metav1.ListOptions{LabelSelector: controllerPods})
	if err != nil {
		return err
	}
	if len(pods.Items) != 1 || pods.Items[0].DeletionTimestamp != nil {
		return fmt.Errorf("the controller has %d pods, want one that stays", len(pods.Items))
	}
	return podReady(&pods.Items[0])
}

// driverServes passes once the node's driver is ready, known to its kubelet and visible to the scheduler.
func (c *Cluster) driverServes(node string) error {
	pod, err := c.driverPod(node)
	if err != nil {
		return err
	}
	if err := podReady(pod); err != nil {
		return err
	}
	csiNode, err := c.Client.StorageV1().CSINodes().Get(context.Background(), node, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(csiNode.Spec.Drivers, func(d storagev1.CSINodeDriver) bool {
		return d.Name == DriverName
	}) {
		return fmt.Errorf("the driver is not registered on %s", node)
	}
	_, softErr := c.publishedCapacity(pod, ShippedClass)
	_, hardErr := c.publishedCapacity(pod, SizedClass)
	return errors.Join(softErr, hardErr)
}

func (c *Cluster) publishedCapacity(driver *corev1.Pod, class string) (*storagev1.CSIStorageCapacity, error) {
	list, err := c.Client.StorageV1().CSIStorageCapacities(DriverNamespace).List(context.Background(),
		metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	for _, capacity := range list.Items {
		if capacity.StorageClassName == class && metav1.IsControlledBy(&capacity, driver) {
			return &capacity, nil
		}
	}
	return nil, fmt.Errorf("%s has published no capacity for class %s", driver.Name, class)
}

// listDrivers lists the driver's pods on a node, or with no node given, on all of them.
func (c *Cluster) listDrivers(node string) ([]corev1.Pod, error) {
	options := metav1.ListOptions{LabelSelector: driverPods}
	if node != "" {
		options.FieldSelector = "spec.nodeName=" + node
	}
	list, err := c.Client.CoreV1().Pods(DriverNamespace).List(context.Background(), options)
	if err != nil {
		return nil, err
	}
	return list.Items, nil
}

func (c *Cluster) driverPod(node string) (*corev1.Pod, error) {
	pods, err := c.listDrivers(node)
	if err != nil {
		return nil, err
	}
	if len(pods) != 1 {
		return nil, fmt.Errorf("%s has %d driver pods", node, len(pods))
	}
	if pods[0].DeletionTimestamp != nil {
		return nil, errors.New("the driver's pod is terminating")
	}
	return &pods[0], nil
}

func (c *Cluster) manifestPath() string {
	if c.snapshots {
		return c.Path(snapshotsManifestFile)
	}
	return c.Path(manifestFile)
}

// Manifest is the text of the manifest that InstallDriver applied.
func (s *Scenario) Manifest() string {
	s.t.Helper()
	text, err := os.ReadFile(s.manifestPath())
	s.Must(err)
	return string(text)
}

// Reinstall applies a changed manifest to the whole lab until the test ends. Such a test cannot be parallel.
func (s *Scenario) Reinstall(manifest string) {
	s.t.Helper()
	s.NeedLab("it changes the driver on every node")
	s.Cleanup(func() {
		s.Must(s.Apply(s.Manifest()))
		s.WaitRollout()
	})
	s.Must(s.Apply(manifest))
}

// WaitRollout waits until the DaemonSet's current pods serve on every node.
func (s *Scenario) WaitRollout() {
	s.t.Helper()
	s.Eventually("the driver on every node", s.driverRolledOut)
}

// DriverPod waits for the node to have a driver pod, ready or not.
func (n *Node) DriverPod() (pod *corev1.Pod) {
	n.s.t.Helper()
	n.s.Eventually("a driver pod on "+n.Name, func() (err error) {
		pod, err = n.s.driverPod(n.Name)
		return err
	})
	return pod
}

// WaitDriver waits until the node's driver serves.
func (n *Node) WaitDriver() {
	n.s.t.Helper()
	n.s.Eventually("the driver on "+n.Name, func() error { return n.s.driverServes(n.Name) })
}

// DeleteDriverPod deletes the node's driver pod and waits until it is gone.
func (n *Node) DeleteDriverPod() {
	n.s.t.Helper()
	n.s.deletePod(DriverNamespace, n.DriverPod().Name)
}

// RestartDriver replaces the node's driver pod and waits until the new one serves.
func (n *Node) RestartDriver() {
	n.s.t.Helper()
	n.DeleteDriverPod()
	n.WaitDriver()
}

// DriverCommand runs a localpath-csi subcommand in the node's driver container.
func (n *Node) DriverCommand(args ...string) string {
	n.s.t.Helper()
	command := []string{
		"--namespace", DriverNamespace, "exec", n.DriverPod().Name, "--container=driver", "--", "localpath-csi",
	}
	out, err := n.s.Kubectl(append(command, args...)...)
	n.s.Must(err)
	return out
}
