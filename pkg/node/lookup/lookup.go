// Package lookup answers the questions that a node's engine has for the cluster. It reads from the API server when
// it is asked, and keeps no watch.
package lookup

import (
	"context"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	membershipTimeout = 10 * time.Second
	// The engine asks about a node each time it looks at a refused disk, and calls wait meanwhile.
	nodeTimeout = 2 * time.Second
	nodeTTL     = 10 * time.Second
)

// Cluster is an engine.Cluster for one node.
type Cluster struct {
	Client    *kube.Client
	Node      string
	Namespace string // of the driver; empty is the usual one
}

// Claim reads a claim and its class. Of one that StandsFor another, only the class is its own.
func (c Cluster) Claim(ctx context.Context, name volume.Claim) (volume.ClaimDetails, error) {
	claim, err := c.existingClaim(ctx, name)
	if err != nil {
		return volume.ClaimDetails{}, err
	}
	details := volume.ClaimDetails{Class: claims.ClassName(claim)}
	user, err := c.standsFor(claim)
	if user != (volume.Claim{}) {
		claim, err = c.existingClaim(ctx, user)
	}
	if err != nil {
		return volume.ClaimDetails{}, err
	}
	details.UID, details.Labels, details.Annotations = string(claim.UID), claim.Labels, claim.Annotations
	class, err := c.Client.Classes().Get(ctx, details.Class)
	details.ClassAnnotations = class.Annotations
	return details, err
}

func (c Cluster) existingClaim(ctx context.Context, name volume.Claim) (*corev1.PersistentVolumeClaim, error) {
	claim, err := c.Client.Claims(name.Namespace).Get(ctx, name.Name)
	if apierrors.IsNotFound(err) {
		return nil, volume.ErrNotFound.Errorf("claim %s has been deleted", name)
	}
	return claim, err
}

// Owner names a claim or PV that still has a directory of this node, or the volume recorded there.
func (c Cluster) Owner(ctx context.Context, hostPath string, recorded *volume.Volume) (string, error) {
	node, err := c.Client.Nodes().Get(ctx, c.Node)
	if err != nil {
		return "", err
	}
	return c.owner(ctx, recorded, func(pv *corev1.PersistentVolume) bool {
		return pvinfo.Overlap(pvinfo.Path(pv), hostPath) && pvinfo.MayBeOn(pv, node)
	})
}

// owner asks hasDirectory about the PVs that are not this driver's.
func (c Cluster) owner(
	ctx context.Context, recorded *volume.Volume, hasDirectory func(*corev1.PersistentVolume) bool,
) (string, error) {
	// The claim comes first: it exists before its PV does, and also while its PV is being replaced.
	if recorded != nil {
		if wanted, err := c.ClaimWants(ctx, recorded); err != nil || wanted {
			return "claim " + recorded.Claim.String(), err
		}
	}
	pv, err := pvinfo.First(ctx, c.Client.Volumes(), pvinfo.PageSize, func(pv *corev1.PersistentVolume) bool {
		if id := pvinfo.ID(pv); id != "" {
			return recorded != nil && id == recorded.ID
		}
		return hasDirectory(pv)
	})
	if pv == nil {
		return "", err
	}
	return "PV " + pv.Name, nil
}

// ClaimWants reports whether the claim that a volume was made for still exists, and waits for or has that volume.
func (c Cluster) ClaimWants(ctx context.Context, v *volume.Volume) (bool, error) {
	if v.Claim == (volume.Claim{}) {
		return false, nil
	}
	claim, err := c.Client.Claims(v.Claim.Namespace).Get(ctx, v.Claim.Name)
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	return claim.Spec.VolumeName == v.Name || strings.HasSuffix(v.Name, "-"+string(claim.UID)), err
}

// Membership changes when the node enters another cluster, or is forgotten by this one.
func (c Cluster) Membership(ctx context.Context) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, membershipTimeout)
	defer cancel()
	node, err := c.Client.Nodes().Get(ctx, c.Node)
	return string(node.UID) + node.Annotations[v1alpha1.ForgottenAnnotation], err
}

// Running gives a function that reports whether a node may still have its disks: its Node exists, Ready or not, or a PV
// names it. Nothing on a disk tells one that has moved from its copy, so only a person can give it to another node.
// If the API server cannot say, the answer is yes: that leaves the other node's disk alone.
func Running(client *kube.Client) func(name string) bool {
	type answer struct {
		running bool
		at      time.Time
	}
	var mu sync.Mutex
	answers := map[string]answer{}
	return func(name string) bool {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(answers[name].at) > nodeTTL {
			answers[name] = answer{running: running(client, name), at: time.Now()}
		}
		return answers[name].running
	}
}

func running(client *kube.Client, name string) bool {
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		return false // the disk was used without Kubernetes: no Node has such a name
	}
	ctx, cancel := context.WithTimeout(context.Background(), nodeTimeout)
	defer cancel()
	_, err := client.Nodes().Get(ctx, name)
	known := err == nil
	if apierrors.IsNotFound(err) {
		var pv *corev1.PersistentVolume
		const pageSize = 500 // large, since time is short
		pv, err = pvinfo.First(ctx, client.Volumes(), pageSize, func(pv *corev1.PersistentVolume) bool {
			return pvinfo.PinnedTo(pv) == volume.TopologyValue(name)
		})
		known = pv != nil
	}
	if err != nil {
		klog.ErrorS(err, "Cannot tell whether a disk's last node is in the cluster, and assuming that it is",
			"node", name)
	}
	return known || err != nil
}
