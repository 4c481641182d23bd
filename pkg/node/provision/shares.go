package provision

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Shares says which shares a node should have, and which it has.
type Shares interface {
	Config() *config.Config
	Disks() []engine.Disk
}

// checkShares keeps a local volume from tying its pod to a node that lacks one of the pod's shares. The scheduler
// cannot tell, since a shared PV has no affinity. A node that has all its shares asks nothing.
func (g *Gate) checkShares(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	online := slices.DeleteFunc(g.shares.Disks(), func(d engine.Disk) bool { return d.Offline != nil })
	offline := slices.DeleteFunc(g.shares.Config().Shares(), func(path string) bool {
		return slices.ContainsFunc(online, func(d engine.Disk) bool { return d.Path == path })
	})
	name := claims.Key(claim)
	if len(offline) == 0 || g.shareOf(claim) != "" ||
		slices.ContainsFunc(g.disks.List(), func(v engine.Volume) bool { return v.Claim == name }) { // its data is here
		return nil
	}
	pods, err := g.unscheduledPods(ctx, claim.Namespace, nil)
	if err != nil {
		return status.Errorf(codes.Unavailable, "cannot list the pods that wait for a node: %v", err)
	}
	for _, pod := range pods {
		if !slices.Contains(pod, name) {
			continue
		}
		for _, other := range pod {
			switch lacks, err := g.lacksShareOf(ctx, other, online, offline); {
			case err != nil:
				return status.Errorf(codes.Unavailable, "cannot read claim %s or its PV: %v", other, err)
			case lacks:
				return status.Errorf(codes.ResourceExhausted, "node %s cannot take the volume: its pod also has claim "+
					"%s, whose share is not online there. Mount it, and see `kubectl localpath disks`",
					g.node, other.Name)
			}
		}
	}
	return nil
}

// shareOf is the path of the share that a claim's class has, or empty.
func (g *Gate) shareOf(claim *corev1.PersistentVolumeClaim) string {
	class := g.classes.Get("", claims.ClassName(claim))
	if class == nil {
		return ""
	}
	return g.shares.Config().ClassShare(cmp.Or(class.Parameters["storageClassConfig"], class.Name))
}

func (g *Gate) lacksShareOf(
	ctx context.Context, name volume.Claim, online []engine.Disk, offline []string,
) (bool, error) {
	claim, err := g.client.Claims(name.Namespace).Get(ctx, name.Name)
	if err != nil {
		return false, kube.IgnoreNotFound(err)
	}
	if claim.Spec.VolumeName == "" {
		return slices.Contains(offline, g.shareOf(claim)), nil
	}
	pv, err := g.client.Volumes().Get(ctx, claim.Spec.VolumeName)
	if err != nil {
		return false, kube.IgnoreNotFound(err)
	}
	return pvinfo.Shared(pv) &&
		!slices.ContainsFunc(online, func(d engine.Disk) bool { return d.ID == pvinfo.ID(pv).Disk() }), nil
}
