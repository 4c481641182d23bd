package lookup

import (
	"cmp"
	"context"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Cluster answers what the engine of one node asks. It implements engine.Cluster.
type Cluster struct {
	Client *kube.Client
	Node   string
}

// Claim reads a claim and its class.
func (c Cluster) Claim(ctx context.Context, name volume.Claim) (volume.ClaimDetails, error) {
	claim, err := c.Client.Claims(name.Namespace).Get(ctx, name.Name)
	if apierrors.IsNotFound(err) {
		return volume.ClaimDetails{}, volume.ErrNotFound.Errorf("claim %s has been deleted", name)
	}
	if err != nil {
		return volume.ClaimDetails{}, err
	}
	details := volume.ClaimDetails{
		UID: string(claim.UID), Labels: claim.Labels, Annotations: claim.Annotations,
		Class: className(claim),
	}
	class, err := c.Client.Classes().Get(ctx, details.Class)
	details.ClassAnnotations = class.Annotations
	return details, err
}

func className(claim *corev1.PersistentVolumeClaim) string {
	return cmp.Or(claim.Annotations[corev1.BetaStorageClassAnnotation], ptr.Deref(claim.Spec.StorageClassName, ""))
}

// Owner names a claim or PV that still has a directory of this node, or the volume recorded there.
func (c Cluster) Owner(ctx context.Context, hostPath string, recorded *volume.Volume) (string, error) {
	// The claim comes first: it exists before its PV does, and also while its PV is being replaced.
	if recorded != nil {
		if wanted, err := c.claimWants(ctx, recorded); err != nil || wanted {
			return "claim " + recorded.Claim.String(), err
		}
	}
	node, err := c.Client.Nodes().Get(ctx, c.Node)
	if err != nil {
		return "", err
	}
	for options := (metav1.ListOptions{Limit: 200}); ; {
		page, err := c.Client.Volumes().List(ctx, options)
		if err != nil {
			return "", err
		}
		for i := range page.Items {
			pv := &page.Items[i]
			foreign := pvinfo.ID(pv) == ""
			if (recorded != nil && pvinfo.ID(pv) == recorded.ID) ||
				(foreign && pvinfo.Overlap(pvinfo.Path(pv), hostPath) && pvinfo.MayBeOn(pv, node)) {
				return "PV " + pv.Name, nil
			}
		}
		if options.Continue = page.Continue; options.Continue == "" {
			return "", nil
		}
	}
}

// claimWants reports whether the claim that a volume was made for still exists, and waits for or has that volume.
func (c Cluster) claimWants(ctx context.Context, v *volume.Volume) (bool, error) {
	if v.Claim == (volume.Claim{}) {
		return false, nil
	}
	claim, err := c.Client.Claims(v.Claim.Namespace).Get(ctx, v.Claim.Name)
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	return claim.Spec.VolumeName == v.Name || strings.HasSuffix(v.Name, "-"+string(claim.UID)), err
}
