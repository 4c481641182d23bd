package node

import (
	"context"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/cluster/kube"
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
		Class: claim.Annotations[corev1.BetaStorageClassAnnotation],
	}
	if details.Class == "" && claim.Spec.StorageClassName != nil {
		details.Class = *claim.Spec.StorageClassName
	}
	class, err := c.Client.Classes().Get(ctx, details.Class)
	details.ClassAnnotations = class.Annotations
	return details, err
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
			if (recorded != nil && kube.VolumeID(pv) == recorded.ID) || (overlap(hostPathOf(pv), hostPath) && mayBeOn(pv, node)) {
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

func hostPathOf(pv *corev1.PersistentVolume) string {
	switch {
	case pv.Spec.HostPath != nil:
		return path.Clean(pv.Spec.HostPath.Path)
	case pv.Spec.Local != nil:
		return path.Clean(pv.Spec.Local.Path)
	}
	return ""
}

func overlap(a, b string) bool {
	return a != "" && (strings.HasPrefix(a+"/", b+"/") || strings.HasPrefix(b+"/", a+"/"))
}

// mayBeOn errs towards yes: only a PV whose every term names other nodes is surely elsewhere.
func mayBeOn(pv *corev1.PersistentVolume, node *corev1.Node) bool {
	if pv.Spec.NodeAffinity == nil || pv.Spec.NodeAffinity.Required == nil {
		return true
	}
	excludes := func(rule corev1.NodeSelectorRequirement) bool {
		return rule.Operator == corev1.NodeSelectorOpIn && !slices.Contains(rule.Values, node.Name) && !slices.Contains(rule.Values, node.Labels[rule.Key])
	}
	return slices.ContainsFunc(pv.Spec.NodeAffinity.Required.NodeSelectorTerms, func(term corev1.NodeSelectorTerm) bool {
		return !slices.ContainsFunc(slices.Concat(term.MatchExpressions, term.MatchFields), excludes)
	})
}
