// Package peers finds the node plugin of a node, through the API server.
package peers

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/transfer"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// How the manifest names the node plugins and their ports.
const (
	daemonSet    = "localpath-csi-node"
	transferPort = "transfer"
	HTTPPort     = "http"
)

// ErrNoDriver is for a node that has no pod of the DaemonSet.
var ErrNoDriver = errors.New("no driver pod runs there")

// Directory is a transfer.Directory. It remembers nothing, so a restarted peer's new key counts at once and its old one
// no longer.
type Directory struct {
	Client    *kube.Client
	Namespace string // of the node plugins
}

// Find gives the address and key of a node's driver. A key counts only while the pod that has published it exists.
func (d Directory) Find(ctx context.Context, node string) (transfer.Peer, error) {
	pod, err := d.DriverPod(ctx, node)
	if err != nil {
		return transfer.Peer{}, err
	}
	published, err := d.Client.LocalPathNodes().Get(ctx, node)
	if kube.IgnoreNotFound(err) != nil {
		return transfer.Peer{}, err
	}
	if published.Status.Pod != pod.Name || published.Status.TransferKey == "" {
		return transfer.Peer{}, fmt.Errorf("its driver pod %s has not published a key yet, or is of an earlier release",
			pod.Name)
	}
	address, err := Address(pod, transferPort)
	return transfer.Peer{Address: address, Fingerprint: published.Status.TransferKey}, err
}

// Address is where a driver's pod serves the port of a name.
func Address(pod *corev1.Pod, portName string) (string, error) {
	if pod.Status.PodIP == "" {
		return "", fmt.Errorf("its driver pod %s has no address yet", pod.Name)
	}
	for _, container := range pod.Spec.Containers {
		for _, port := range container.Ports {
			if port.Name == portName {
				return net.JoinHostPort(pod.Status.PodIP, strconv.Itoa(int(port.ContainerPort))), nil
			}
		}
	}
	return "", fmt.Errorf("its driver pod %s has no port named %s", pod.Name, portName)
}

// Target is a node's transfer port. A call that does not reach it gives volume.ErrOffline.
func Target(endpoint *transfer.Endpoint, node string) noderpc.Target {
	return noderpc.Target{
		Peer: node, AnswerTimeout: 75 * time.Second,
		Dial: func(ctx context.Context) (*grpc.ClientConn, error) { return endpoint.Dial(ctx, node) },
		Unreachable: func(cause string) error {
			return volume.ErrOffline.Errorf("cannot reach node %s: %s", node, cause)
		},
	}
}

// DriverPod gives the newest pod of our DaemonSet on a node.
func (d Directory) DriverPod(ctx context.Context, node string) (*corev1.Pod, error) {
	if len(validation.IsDNS1123Subdomain(node)) > 0 {
		return nil, fmt.Errorf("%w: no node can have that name", ErrNoDriver)
	}
	pods, err := d.drivers(ctx, fields.OneTermEqualSelector("spec.nodeName", node).String())
	if err != nil {
		return nil, err
	}
	if len(pods) == 0 {
		return nil, ErrNoDriver
	}
	return new(slices.MaxFunc(pods, func(a, b corev1.Pod) int {
		return a.CreationTimestamp.Compare(b.CreationTimestamp.Time)
	})), nil
}

// NodeName undoes volume.TopologyValue. It gives the value itself if no driver runs on such a node.
func (d Directory) NodeName(ctx context.Context, value string) (string, error) {
	if shortened := strings.Contains(value, "_"); !shortened {
		return value, nil
	}
	pods, err := d.drivers(ctx, "")
	for i := range pods {
		if name := pods[i].Spec.NodeName; volume.TopologyValue(name) == value {
			return name, nil
		}
	}
	return value, err
}

func (d Directory) drivers(ctx context.Context, fieldSelector string) ([]corev1.Pod, error) {
	pods, err := d.Client.Pods(d.Namespace).List(ctx,
		metav1.ListOptions{LabelSelector: v1alpha1.NodePluginSelector, FieldSelector: fieldSelector})
	if err != nil {
		return nil, fmt.Errorf("cannot list the driver's pods: %w", err)
	}
	return slices.DeleteFunc(pods.Items, func(pod corev1.Pod) bool {
		owner := metav1.GetControllerOf(&pod)
		ended := pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
		return ended || owner == nil || owner.Kind != "DaemonSet" || owner.Name != daemonSet
	}), nil
}
