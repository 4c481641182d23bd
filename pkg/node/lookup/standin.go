package lookup

import (
	"cmp"
	"context"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// StandsFor names the claim for which `adopt --copy` has made this one, and is empty for any other. Only the driver's
// own namespace is believed, or a tenant could get a directory among those of another. Other claims cost no request.
func (c Cluster) StandsFor(ctx context.Context, name volume.Claim) (volume.Claim, error) {
	if !c.mayStandIn(name.Namespace) {
		return volume.Claim{}, nil
	}
	claim, err := c.Client.Claims(name.Namespace).Get(ctx, name.Name)
	switch {
	case apierrors.IsNotFound(err):
		return volume.Claim{}, nil
	case err != nil:
		return volume.Claim{}, volume.ErrOffline.Errorf("cannot read claim %s: %w", name, err)
	}
	return c.standsFor(claim)
}

func (c Cluster) mayStandIn(namespace string) bool {
	return namespace == cmp.Or(c.Namespace, v1alpha1.Namespace)
}

func (c Cluster) standsFor(claim *corev1.PersistentVolumeClaim) (user volume.Claim, _ error) {
	text := claim.Annotations[v1alpha1.StandsForAnnotation]
	if text == "" || !c.mayStandIn(claim.Namespace) {
		return user, nil
	}
	user.Namespace, user.Name, _ = strings.Cut(text, "/")
	if user.Namespace == "" || user.Name == "" || user.Check() != nil {
		return volume.Claim{}, volume.ErrInvalid.Errorf("annotation %s of claim %s is %q: use NAMESPACE/NAME",
			v1alpha1.StandsForAnnotation, claim.Name, text)
	}
	return user, nil
}
