package records

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/node/lookup"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// The provisioner has had its answer, and has made the PV, well before this.
const abandonDelay = 20 * time.Second

// NewVolumes is the part of the engine that tracks volumes which were made and never used.
type NewVolumes interface {
	NewVolumes() []engine.Volume
	ClearNew(volume.ID) error
	DeleteIfNew(volume.ID) error
	SetMembership(string) error
}

// ClearAbandoned deletes, until ctx ends, each new volume that will never get a PV. The provisioner leaves such a one
// if it is restarted before it hears the answer, and the claim is deleted or goes to another node meanwhile.
func ClearAbandoned(ctx context.Context, c lookup.Cluster, volumes NewVolumes) {
	joined := false
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		joined = joined || setMembership(ctx, c, volumes) == nil
		for _, v := range volumes.NewVolumes() {
			if err := checkNew(ctx, c, volumes, v.Volume); err != nil {
				klog.V(1).InfoS("Cannot tell yet whether a volume has a PV", "volume", v.ID, "err", err)
			}
		}
	}, pollInterval)
}

func checkNew(ctx context.Context, c lookup.Cluster, volumes NewVolumes, v *volume.Volume) error {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	pv, err := c.Client.Volumes().Get(ctx, v.Name)
	if apierrors.IsNotFound(err) {
		if time.Since(v.Since) < abandonDelay {
			return nil
		}
		if wanted, err := c.ClaimWants(ctx, v); err != nil || wanted {
			return err
		}
		return abandon(ctx, c, volumes, v.ID)
	}
	if err != nil {
		return err
	}
	if id := pvinfo.ID(pv); id != "" && id != v.ID {
		return abandon(ctx, c, volumes, v.ID)
	}
	return volumes.ClearNew(v.ID)
}

func abandon(ctx context.Context, c lookup.Cluster, volumes NewVolumes, id volume.ID) error {
	if err := setMembership(ctx, c, volumes); err != nil {
		return err
	}
	return volumes.DeleteIfNew(id)
}

// setMembership spares the volumes from before a new cluster, a new node name or `forget`. Each of those leaves
// data that is wanted without its PV.
func setMembership(ctx context.Context, c lookup.Cluster, volumes NewVolumes) error {
	membership, err := c.Membership(ctx)
	if err != nil {
		return err
	}
	return volumes.SetMembership(membership)
}
