package pvinfo

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const pageSize = 200

// Reader reads the cluster's PVs.
type Reader interface {
	Get(ctx context.Context, name string) (*corev1.PersistentVolume, error)
	List(ctx context.Context, options metav1.ListOptions) (*corev1.PersistentVolumeList, error)
}

// Filter gives the PVs that match. It reads them in pages, so that a node never holds them all.
func Filter(
	ctx context.Context, pvs Reader, matches func(*corev1.PersistentVolume) bool,
) (found []*corev1.PersistentVolume, _ error) {
	for options := (metav1.ListOptions{Limit: pageSize}); ; {
		page, err := pvs.List(ctx, options)
		if err != nil {
			return nil, err
		}
		for _, pv := range page.Items {
			if matches(&pv) {
				found = append(found, &pv)
			}
		}
		if page.Continue == "" {
			return found, nil
		}
		options.Continue = page.Continue
	}
}

// Find gives the PV of a volume, or nil. Only a PV that was written by hand is not named for its volume.
func Find(ctx context.Context, pvs Reader, id volume.ID) (*corev1.PersistentVolume, error) {
	if !id.Valid() {
		return nil, nil
	}
	pv, err := pvs.Get(ctx, id.Key())
	if err == nil && ID(pv) == id {
		return pv, nil
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return nil, err
	}
	found, err := Filter(ctx, pvs, func(pv *corev1.PersistentVolume) bool { return ID(pv) == id })
	if len(found) == 0 {
		return nil, err
	}
	return found[0], nil
}
