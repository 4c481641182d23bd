package pvinfo

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// PageSize is how many PVs a node usually reads at a time, so that it never holds them all.
const PageSize = 200

// Reader reads the cluster's PVs.
type Reader interface {
	Get(ctx context.Context, name string) (*corev1.PersistentVolume, error)
	List(ctx context.Context, options metav1.ListOptions) (*corev1.PersistentVolumeList, error)
}

// First gives the first PV that matches, or nil. It reads no page beyond that PV's.
func First(
	ctx context.Context, pvs Reader, pageSize int64, matches func(*corev1.PersistentVolume) bool,
) (*corev1.PersistentVolume, error) {
	for options := (metav1.ListOptions{Limit: pageSize}); ; {
		page, err := pvs.List(ctx, options)
		if err != nil {
			return nil, err
		}
		for _, pv := range page.Items {
			if matches(&pv) { // a copy, which does not keep its page in memory
				return &pv, nil
			}
		}
		if page.Continue == "" {
			return nil, nil
		}
		options.Continue = page.Continue
	}
}

// Filter gives all PVs that match.
func Filter(
	ctx context.Context, pvs Reader, matches func(*corev1.PersistentVolume) bool,
) (found []*corev1.PersistentVolume, _ error) {
	if _, err := First(ctx, pvs, PageSize, func(pv *corev1.PersistentVolume) bool {
		if matches(pv) {
			found = append(found, pv)
		}
		return false
	}); err != nil {
		return nil, err
	}
	return found, nil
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
	if kube.IgnoreNotFound(err) != nil {
		return nil, err
	}
	return First(ctx, pvs, PageSize, func(pv *corev1.PersistentVolume) bool { return ID(pv) == id })
}
