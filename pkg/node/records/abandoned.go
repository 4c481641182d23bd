package records

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// The provisioner has had its answer, and has made the PV, well before this.
const settleTime = 20 * time.Second

// NewVolumes is the part of the engine that tracks volumes which were made and never used.
type NewVolumes interface {
	NewVolumes() []engine.Volume
	ClearNew(volume.ID) error
	DeleteIfNew(volume.ID) error
	SetMembership(string) error
}

// ClearAbandoned deletes, until ctx ends, each new volume that will never get a PV. The provisioner leaves such a one
// if it is restarted before it hears the answer, and the claim is deleted or goes to another node meanwhile.
func (c Cluster) ClearAbandoned(ctx context.Context, volumes NewVolumes) {
	joined := false
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		joined = joined || c.join(ctx, volumes) == nil
		for _, v := range volumes.NewVolumes() {
			if err := c.settle(ctx, volumes, v.Volume); err != nil {
				klog.V(1).InfoS("Cannot tell yet whether a volume has a PV", "volume", v.ID, "err", err)
			}
		}
	}, pollInterval)
}

func (c Cluster) settle(ctx context.Context, volumes NewVolumes, v *volume.Volume) error {
	ctx, cancel := context.WithTimeout(ctx, sendPatience)
	defer cancel()
	pv, err := c.Client.Volumes().Get(ctx, v.Name)
	if apierrors.IsNotFound(err) {
		if time.Since(v.Since) < settleTime {
			return nil
		}
		if wanted, err := c.claimWants(ctx, v); err != nil || wanted {
			return err
		}
		return c.abandon(ctx, volumes, v.ID)
	}
	if err != nil {
		return err
	}
	if id := pvinfo.ID(pv); id != "" && id != v.ID {
		return c.abandon(ctx, volumes, v.ID)
	}
	return volumes.ClearNew(v.ID)
}

func (c Cluster) abandon(ctx context.Context, volumes NewVolumes, id volume.ID) error {
	if err := c.join(ctx, volumes); err != nil {
		return err
	}
	return volumes.DeleteIfNew(id)
}

// join spares the volumes from before a new cluster, a new name or `forget`, all of which take PVs from data that is
// wanted.
func (c Cluster) join(ctx context.Context, volumes NewVolumes) error {
	membership, err := c.Membership(ctx)
	if err != nil {
		return err
	}
	return volumes.SetMembership(membership)
}

// Membership changes when the node enters another cluster, or is forgotten by this one.
func (c Cluster) Membership(ctx context.Context) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, sendPatience)
	defer cancel()
	node, err := c.Client.Nodes().Get(ctx, c.Node)
	return string(node.UID) + node.Annotations[pvinfo.Forgotten], err
}
