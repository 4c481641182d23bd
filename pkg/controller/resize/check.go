package resize

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// How the manifest marks the node plugins and their HTTP endpoint.
const (
	pluginLabels = "app.kubernetes.io/name=localpath-csi,app.kubernetes.io/component=node"
	pluginPort   = "http"
)

// Checker finds a volume's node and asks it.
type Checker struct {
	Client    *kube.Client
	Namespace string // of the node plugins
}

// Check gives nil if a volume has the room to grow to size, volume.ErrOutOfRange with the node's reason if it cannot,
// and volume.ErrOffline if there is no telling.
func (c Checker) Check(ctx context.Context, id volume.ID, size int64) error {
	pv, err := c.find(ctx, id)
	switch {
	case err != nil:
		return volume.ErrOffline.Errorf("cannot read the volume's PV: %w", err)
	case pv == nil:
		return volume.ErrNotFound.Errorf("no PV has the volume %.140q", id)
	case pv.Spec.CSI.VolumeAttributes["backend"] == string(volume.Dir):
		return nil // a soft size takes no room
	}
	node := pvinfo.PinnedTo(pv)
	if node == "" {
		return volume.ErrInvalid.Errorf("PV %s does not name its node: make it again with a node affinity on %s",
			pv.Name, volume.TopologyKey)
	}
	var reply answer
	address, err := c.pluginAddress(ctx, node)
	if err == nil {
		reply, err = ask(ctx, address, id, size)
	}
	switch {
	case err != nil:
		return volume.ErrOffline.Errorf("growth waits until node %s can be asked for room: %w", node, err)
	case !reply.Fits && reply.Kind == volume.ErrOutOfRange && c.cannotLower(ctx, pv):
		return reply.Kind.Errorf("%s. %s", reply.Reason, wayBack(pv))
	case !reply.Fits:
		return reply.Kind.Errorf("%s", reply.Reason)
	default:
		return nil
	}
}

// cannotLower reports whether the API server would refuse a lower request, as it does by default before Kubernetes
// 1.32. Such a server also drops the allocatedResources that csi-resizer has just written.
func (c Checker) cannotLower(ctx context.Context, pv *corev1.PersistentVolume) bool {
	ref := pv.Spec.ClaimRef
	if ref == nil {
		return false
	}
	claim, err := c.Client.Claims(ref.Namespace).Get(ctx, ref.Name)
	return err == nil && len(claim.Status.AllocatedResources) == 0
}

// wayBack joins its commands with &&, since deleting the claim without the first would erase the data.
// The pods stop only after that one, as a StatefulSet that is scaled down may delete its claims.
func wayBack(pv *corev1.PersistentVolume) string {
	claim := pv.Spec.ClaimRef.Name + " -n " + pv.Spec.ClaimRef.Namespace
	commands := []string{"kubectl delete pvc " + claim, "kubectl localpath rebind " + pv.Name + " " + claim + " --yes"}
	if policy := pv.Spec.PersistentVolumeReclaimPolicy; policy != corev1.PersistentVolumeReclaimRetain {
		const patch = `kubectl patch pv %s -p '{"spec":{"persistentVolumeReclaimPolicy":"%s"}}'`
		commands = slices.Concat([]string{fmt.Sprintf(patch, pv.Name, corev1.PersistentVolumeReclaimRetain)},
			commands, []string{fmt.Sprintf(patch, pv.Name, policy)})
	}
	return "But this cluster lets no request be lowered (Kubernetes 1.32 does). " +
		"The volume keeps working at its old size. " +
		"To give up the growth and keep the data, run `" + strings.Join(commands, " && ") + "`, " +
		"and when it waits for the claim's pods, scale their workload to 0 until it has ended: " +
		"a pod that is only deleted may come back on a new, empty claim"
}

// find gives nil if no PV has the volume. Only a PV that was written by hand is not named for its volume.
func (c Checker) find(ctx context.Context, id volume.ID) (*corev1.PersistentVolume, error) {
	if !id.Valid() {
		return nil, nil
	}
	pv, err := c.Client.Volumes().Get(ctx, id.Key())
	if err != nil && !apierrors.IsNotFound(err) {
		return nil, err
	}
	if pvinfo.ID(pv) == id {
		return pv, nil
	}
	all, err := c.Client.Volumes().List(ctx, metav1.ListOptions{})
	for i := range all.Items {
		if pvinfo.ID(&all.Items[i]) == id {
			return &all.Items[i], nil
		}
	}
	return nil, err
}

func (c Checker) pluginAddress(ctx context.Context, node string) (string, error) {
	options := metav1.ListOptions{LabelSelector: pluginLabels}
	if shortened := strings.Contains(node, "_"); !shortened {
		options.FieldSelector = fields.OneTermEqualSelector("spec.nodeName", node).String()
	}
	pods, err := c.Client.Pods(c.Namespace).List(ctx, options)
	if err != nil {
		return "", err
	}
	for _, pod := range pods.Items {
		if volume.TopologyValue(pod.Spec.NodeName) != node || pod.Status.Phase != corev1.PodRunning ||
			pod.Status.PodIP == "" {
			continue
		}
		for _, container := range pod.Spec.Containers {
			for _, port := range container.Ports {
				if port.Name == pluginPort {
					return net.JoinHostPort(pod.Status.PodIP, strconv.Itoa(int(port.ContainerPort))), nil
				}
			}
		}
		return "", errors.New("its driver pod has no port named " + pluginPort)
	}
	return "", errors.New("no driver pod runs there")
}
