// Package peers tells node plugins of each other, through their pods in the API server.
package peers

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/transfer"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const keyAnnotation = volume.DriverName + "/transfer-key"

// How the manifest marks the node plugins and their port.
const (
	pluginLabels = "app.kubernetes.io/name=localpath-csi,app.kubernetes.io/component=node"
	daemonSet    = "localpath-csi-node"
	portName     = "transfer"
)

// ErrNoPlugin is for a node that has no pod of the DaemonSet.
var ErrNoPlugin = errors.New("no driver pod runs there")

// Directory is a transfer.Directory. It remembers nothing, so a restarted peer's new key counts at once and its old one
// no longer.
type Directory struct {
	Client    *kube.Client
	Namespace string // of the node plugins
}

// Find gives the address and key of a node's plugin.
func (d Directory) Find(ctx context.Context, node string) (transfer.Peer, error) {
	pod, err := d.Plugin(ctx, node)
	if err != nil {
		return transfer.Peer{}, err
	}
	key := pod.Annotations[keyAnnotation]
	if key == "" || pod.Status.PodIP == "" {
		return transfer.Peer{}, fmt.Errorf("its driver pod %s has not published a key and an address yet", pod.Name)
	}
	for _, container := range pod.Spec.Containers {
		for _, port := range container.Ports {
			if port.Name == portName {
				return transfer.Peer{
					Address:     net.JoinHostPort(pod.Status.PodIP, strconv.Itoa(int(port.ContainerPort))),
					Fingerprint: key,
				}, nil
			}
		}
	}
	return transfer.Peer{}, fmt.Errorf("its driver pod %s has no port named %s", pod.Name, portName)
}

// Plugin gives the newest pod of our DaemonSet on a node.
func (d Directory) Plugin(ctx context.Context, node string) (*corev1.Pod, error) {
	if len(validation.IsDNS1123Subdomain(node)) > 0 {
		return nil, errors.New("no node can have that name")
	}
	pods, err := d.plugins(ctx, fields.OneTermEqualSelector("spec.nodeName", node).String())
	if err != nil {
		return nil, err
	}
	if len(pods) == 0 {
		return nil, ErrNoPlugin
	}
	return new(slices.MaxFunc(pods, func(a, b corev1.Pod) int {
		return a.CreationTimestamp.Compare(b.CreationTimestamp.Time)
	})), nil
}

// NodeName undoes volume.TopologyValue. It gives the value itself if no plugin runs on such a node.
func (d Directory) NodeName(ctx context.Context, value string) (string, error) {
	if shortened := strings.Contains(value, "_"); !shortened {
		return value, nil
	}
	pods, err := d.plugins(ctx, "")
	for i := range pods {
		if name := pods[i].Spec.NodeName; volume.TopologyValue(name) == value {
			return name, nil
		}
	}
	return value, err
}

func (d Directory) plugins(ctx context.Context, fieldSelector string) ([]corev1.Pod, error) {
	pods, err := d.Client.Pods(d.Namespace).List(ctx,
		metav1.ListOptions{LabelSelector: pluginLabels, FieldSelector: fieldSelector})
	if err != nil {
		return nil, fmt.Errorf("cannot list the driver's pods: %w", err)
	}
	return slices.DeleteFunc(pods.Items, func(pod corev1.Pod) bool {
		owner := metav1.GetControllerOf(&pod)
		ended := pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
		return ended || owner == nil || owner.Kind != "DaemonSet" || owner.Name != daemonSet
	}), nil
}

// Publish keeps a key's fingerprint on this plugin's pod until ctx ends. It waits out an API server that is away.
func (d Directory) Publish(ctx context.Context, pod, fingerprint string) {
	d.Client.Pods(d.Namespace).Run(ctx, kube.Reconciler[*corev1.Pod]{
		Job:    "publish the transfer key",
		Fields: fields.OneTermEqualSelector("metadata.name", pod).String(),
		Reconcile: func(ctx context.Context, found *corev1.Pod) error {
			if found.Annotations[keyAnnotation] == fingerprint {
				return nil
			}
			return Annotate(ctx, d.Client, d.Namespace, pod, keyAnnotation, &fingerprint)
		},
	})
}

// Annotate sets an annotation of a plugin's own pod, or removes it if value is nil.
// It goes through pods/status, which cannot change what a pod runs.
func Annotate(ctx context.Context, client *kube.Client, namespace, pod, key string, value *string) error {
	return client.Pods(namespace).SetAnnotation(ctx, pod, key, value, "status")
}
