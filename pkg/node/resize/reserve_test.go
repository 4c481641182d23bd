package resize

import (
	"errors"
	"net/http"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

type diskWithRoom struct {
	room     int64
	reserved []int64
}

func (d *diskWithRoom) CheckGrowth(_ volume.ID, size int64) error {
	if size > d.room {
		return volume.ErrNoSpace
	}
	return nil
}

func (d *diskWithRoom) ReserveGrowth(_ volume.ID, size int64) error {
	d.reserved = append(d.reserved, size)
	return nil
}

func TestOnlyWhatTheClaimRequestsIsReserved(t *testing.T) {
	const id volume.ID = "0123456789abcdef-01234567-pv"
	pv, claim := &corev1.PersistentVolume{}, &corev1.PersistentVolumeClaim{}
	pv.Name, pv.Spec.ClaimRef = "pv", &corev1.ObjectReference{Namespace: "shop", Name: "data"}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: volume.DriverName, VolumeHandle: string(id)}
	claim.Spec.VolumeName = "pv"
	claim.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("42")}
	api := http.NewServeMux()
	api.Handle("GET /api/v1/persistentvolumes/pv", kubetest.Object(pv))
	api.Handle("GET /api/v1/namespaces/shop/persistentvolumeclaims/data", kubetest.Object(claim))
	disk := &diskWithRoom{room: 100}
	answer := Reserver(kubetest.Client(t, api), disk)
	for size, want := range map[int64]error{42: nil, 43: nil, 101: volume.ErrNoSpace, -1: volume.ErrInvalid} {
		if _, err := answer(t.Context(), nodeapi.Growth{ID: id, Size: size}); !errors.Is(err, want) {
			t.Errorf("%d: got %v, want %v", size, err, want)
		}
	}
	claim.Spec.VolumeName = "another"
	if _, err := answer(t.Context(), nodeapi.Growth{ID: id, Size: 42}); err != nil ||
		!slices.Equal(disk.reserved, []int64{42}) {
		t.Errorf("reserved %v (error: %v), want 42 once", disk.reserved, err)
	}
}
