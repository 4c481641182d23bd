package resize

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/flowcontrol"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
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

// Reserver answers a node's questions, for Handler. Anyone may ask, so it reserves only a size that the volume's claim
// requests, and merely checks any other. With no client it reserves nothing.
func Reserver(client *kube.Client, volumes Volumes) func(volume.ID, int64) error {
	lookups := flowcontrol.NewTokenBucketRateLimiter(lookupsPerSecond, lookupBurst)
	return func(id volume.ID, size int64) error {
		if err := volumes.CheckGrowth(id, size); err != nil || client == nil {
			return err
		}
		if !lookups.TryAccept() {
			return volume.ErrOffline.Errorf("the node is asked about growth too often: try again")
		}
		ctx, cancel := context.WithTimeout(context.Background(), askTimeout)
		defer cancel()
		requested, err := requestedSize(ctx, client, id)
		if err != nil {
			return volume.ErrOffline.Errorf("the node cannot read the volume's claim: %w", err)
		}
		if size > requested {
			return nil
		}
		return volumes.ReserveGrowth(id, size)
	}
}

// requestedSize is 0 for a volume that is bound to no claim.
func requestedSize(ctx context.Context, client *kube.Client, id volume.ID) (int64, error) {
	pv, err := Checker{Client: client}.find(ctx, id)
	if pv == nil || pv.Spec.ClaimRef == nil {
		return 0, err
	}
	claim, err := client.Claims(pv.Spec.ClaimRef.Namespace).Get(ctx, pv.Spec.ClaimRef.Name)
	if err != nil || claim.Spec.VolumeName != pv.Name {
		return 0, unlessGone(err)
	}
	// The resizer finishes a growth that it has begun, even if the request is lowered meanwhile.
	begun := claim.Status.AllocatedResources[corev1.ResourceStorage]
	return max(claim.Spec.Resources.Requests.Storage().Value(), begun.Value()), nil
}
