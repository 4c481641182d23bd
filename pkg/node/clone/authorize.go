package clone

import (
	"cmp"
	"context"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// authorize fails unless the cluster's objects ask for this copy on this node.
// It gives the volume.TopologyValue of the source's node, or "" if they name none.
func authorize(ctx context.Context, client *kube.Client, r request, node string) (string, error) {
	if !r.ID.Valid() || len(validation.IsDNS1123Label(r.Claim.Namespace)) > 0 ||
		len(validation.IsDNS1123Subdomain(r.Claim.Name)) > 0 {
		return "", volume.ErrInvalid.Errorf("a copy from another node needs its source's id and its claim's name: " +
			"run csi-provisioner with --extra-create-metadata")
	}
	claim, err := client.Claims(r.Claim.Namespace).Get(ctx, r.Claim.Name)
	if err != nil {
		return "", unreadable("claim "+r.Claim.String(), err)
	}
	ref := claim.Spec.DataSourceRef // the API server fills it in from dataSource
	switch {
	case claim.Spec.VolumeName != "":
		return "", volume.ErrRefused.Errorf("claim %s has a volume already", r.Claim)
	case claim.Annotations[pvinfo.SelectedNode] != node:
		return "", volume.ErrRefused.Errorf("claim %s is not to be made on node %s", r.Claim, node)
	case ref == nil || cmp.Or(ptr.Deref(ref.Namespace, ""), claim.Namespace) != claim.Namespace:
		return "", notItsSource(r)
	}
	switch group := ptr.Deref(ref.APIGroup, ""); {
	case !r.Snapshot && group == "" && ref.Kind == "PersistentVolumeClaim":
		return nodeOfClaim(ctx, client, r, ref.Name)
	case r.Snapshot && group == "snapshot.storage.k8s.io" && ref.Kind == "VolumeSnapshot":
		return nodeOfSnapshot(ctx, client, r, ref.Name)
	}
	return "", notItsSource(r)
}

func nodeOfClaim(ctx context.Context, client *kube.Client, r request, name string) (string, error) {
	claim, err := client.Claims(r.Claim.Namespace).Get(ctx, name)
	if err != nil {
		return "", unreadable("the source claim "+name, err)
	}
	if claim.Spec.VolumeName == "" {
		return "", notItsSource(r)
	}
	pv, err := client.Volumes().Get(ctx, claim.Spec.VolumeName)
	if err != nil {
		return "", unreadable("the source's PV "+claim.Spec.VolumeName, err)
	}
	// A tenant can name any PV in a claim, so it is the PV's word that counts.
	if ptr.Deref(pv.Spec.ClaimRef, corev1.ObjectReference{}).UID != claim.UID || pvinfo.ID(pv) != r.ID {
		return "", notItsSource(r)
	}
	return pvinfo.PinnedTo(pv), nil
}

func nodeOfSnapshot(ctx context.Context, client *kube.Client, r request, name string) (string, error) {
	snapshot, err := client.Snapshots(r.Claim.Namespace).Get(ctx, name)
	if err != nil {
		return "", unreadable("snapshot "+name, err)
	}
	if kube.ContentName(snapshot) == "" {
		return "", notItsSource(r)
	}
	content, err := client.SnapshotContents().Get(ctx, kube.ContentName(snapshot))
	if err != nil {
		return "", unreadable("the content of snapshot "+name, err)
	}
	if content.Spec.VolumeSnapshotRef.UID != snapshot.UID || content.Spec.Driver != volume.DriverName ||
		kube.StatusHandle(content) != r.ID {
		return "", notItsSource(r)
	}
	return content.Labels[volume.TopologyKey], nil
}

func notItsSource(r request) error {
	return volume.ErrRefused.Errorf("the dataSource of claim %s is not %s", r.Claim, r.ID)
}

// unreadable makes a missing object final. After any other answer the provisioner would go on trying for a deleted
// claim.
func unreadable(what string, err error) error {
	if apierrors.IsNotFound(err) {
		return volume.ErrNotFound.Errorf("%s does not exist", what)
	}
	return volume.ErrOffline.Errorf("cannot read %s: %w", what, err)
}
