// Package resize is the controller's part in growing a volume: asking its node for the room first, and waking its
// kubelet after.
package resize

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/peers"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const askTimeout = 5 * time.Second // the resizer waits 10 s for the whole call

// Checker finds a volume's node and asks it.
type Checker struct {
	Client    *kube.Client
	Namespace string // of the node plugins
}

// Check gives nil if a volume has the room to grow to size, volume.ErrOutOfRange with the node's reason if it cannot,
// and volume.ErrOffline if there is no telling.
func (c Checker) Check(ctx context.Context, id volume.ID, size int64) error {
	pv, err := pvinfo.Find(ctx, c.Client.Volumes(), id)
	switch {
	case err != nil:
		return volume.ErrOffline.Errorf("cannot read the volume's PV: %w", err)
	case pv == nil:
		return volume.ErrNotFound.Errorf("no PV has the volume %.140q", id)
	case pv.Spec.CSI.VolumeAttributes["backend"] == string(volume.Dir) || id.Shared():
		return nil // a soft size takes no room
	}
	node := pvinfo.PinnedTo(pv)
	if node == "" {
		return volume.ErrInvalid.Errorf("PV %s does not name its node: make it again with a node affinity on %s",
			pv.Name, volume.TopologyKey)
	}
	// The kind tells the resizer what to do: give up on this size, give up on the volume, or ask again.
	switch err := c.ask(ctx, node, nodeapi.Growth{ID: id, Size: size}); {
	case err == nil || errors.Is(err, volume.ErrNotFound):
		return err
	case !errors.Is(err, volume.ErrNoSpace) && !errors.Is(err, volume.ErrRefused) &&
		!errors.Is(err, volume.ErrOutOfRange):
		return volume.ErrOffline.Errorf("%s", err.Error())
	case c.cannotLower(ctx, pv):
		return volume.ErrOutOfRange.Errorf("%s. %s", err.Error(), howToGiveUp(pv))
	default:
		return volume.ErrOutOfRange.Errorf("%s", err.Error())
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

// howToGiveUp joins its commands with &&, since deleting the claim without the first would erase the data.
// The pods stop only after that one, as a StatefulSet that is scaled down may delete its claims.
func howToGiveUp(pv *corev1.PersistentVolume) string {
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

// ask goes to the node's HTTP port, which needs no key.
func (c Checker) ask(ctx context.Context, topologyValue string, growth nodeapi.Growth) error {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	unreachable := func(cause string) error {
		return volume.ErrOffline.Errorf("growth waits until node %s can be asked for room: %s", topologyValue, cause)
	}
	address, err := c.driverAddress(ctx, topologyValue)
	if err != nil {
		return unreachable(err.Error())
	}
	hint := ": check that no NetworkPolicy keeps the controller from " + address
	_, err = noderpc.ReserveGrowth.Call(ctx, noderpc.Target{
		Dial: func(context.Context) (*grpc.ClientConn, error) {
			return grpc.NewClient(address, grpc.WithNoProxy(), grpc.WithTransportCredentials(insecure.NewCredentials()))
		},
		Unreachable: func(cause string) error { return unreachable(cause + hint) },
	}, growth)
	if errors.Is(err, context.DeadlineExceeded) {
		return unreachable("no answer" + hint)
	}
	return err
}

func (c Checker) driverAddress(ctx context.Context, topologyValue string) (string, error) {
	directory := peers.Directory(c)
	node, err := directory.NodeName(ctx, topologyValue)
	if err != nil {
		return "", err
	}
	pod, err := directory.DriverPod(ctx, node)
	if err != nil {
		return "", err
	}
	return peers.Address(pod, peers.HTTPPort)
}
