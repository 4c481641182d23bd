// Package resize answers the controller's question whether a volume has the room to grow.
package resize

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/flowcontrol"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Whoever knows a volume's id can make its node read the API server, and so only this often.
const (
	lookupsPerSecond = 5
	lookupBurst      = 50
)

// Volumes is the part of the engine that grows volumes.
type Volumes interface {
	CheckGrowth(id volume.ID, size int64) error
	ReserveGrowth(id volume.ID, size int64) error
}

// Reserver handles noderpc.ReserveGrowth. Anyone may ask, so it reserves only a size that the volume's claim
// requests, and merely checks any other. With no client it reserves nothing.
func Reserver(client *kube.Client, volumes Volumes) func(context.Context, nodeapi.Growth) (noderpc.None, error) {
	lookups := flowcontrol.NewTokenBucketRateLimiter(lookupsPerSecond, lookupBurst)
	return func(ctx context.Context, growth nodeapi.Growth) (none noderpc.None, _ error) {
		if growth.Size < 0 {
			return none, volume.ErrInvalid.Errorf("the size is negative: give the volume's new size in bytes")
		}
		if err := volumes.CheckGrowth(growth.ID, growth.Size); err != nil || client == nil {
			return none, err
		}
		if !lookups.TryAccept() {
			return none, volume.ErrOffline.Errorf("the node is asked about growth too often: try again")
		}
		requested, err := requestedSize(ctx, client, growth.ID)
		if err != nil {
			return none, volume.ErrOffline.Errorf("the node cannot read the volume's claim: %w", err)
		}
		if growth.Size > requested {
			return none, nil
		}
		return none, volumes.ReserveGrowth(growth.ID, growth.Size)
	}
}

// requestedSize is 0 for a volume that is bound to no claim.
func requestedSize(ctx context.Context, client *kube.Client, id volume.ID) (int64, error) {
	pv, err := pvinfo.Find(ctx, client.Volumes(), id)
	if pv == nil || pv.Spec.ClaimRef == nil {
		return 0, err
	}
	claim, err := client.Claims(pv.Spec.ClaimRef.Namespace).Get(ctx, pv.Spec.ClaimRef.Name)
	if err != nil || claim.Spec.VolumeName != pv.Name {
		return 0, kube.IgnoreNotFound(err)
	}
	// The resizer finishes a growth that it has begun, even if the request is lowered meanwhile.
	begun := claim.Status.AllocatedResources[corev1.ResourceStorage]
	return max(claim.Spec.Resources.Requests.Storage().Value(), begun.Value()), nil
}
