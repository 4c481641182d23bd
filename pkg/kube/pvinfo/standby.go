package pvinfo

import (
	"encoding/json"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Assignment reads where a PV's standby is. current is false if there is none, or it is of an earlier volume.
func Assignment(pv *corev1.PersistentVolume) (a v1alpha1.Assignment, current bool) {
	text := pv.Annotations[v1alpha1.StandbyAnnotation]
	if text == "" || json.Unmarshal([]byte(text), &a) != nil {
		return v1alpha1.Assignment{}, false
	}
	return a, a.Volume.Valid() && a.Volume == ID(pv)
}

// FailedOverFrom lists the volumes whose place a failover has given to this PV's.
func FailedOverFrom(pv *corev1.PersistentVolume) (ids []volume.ID) {
	for field := range strings.FieldsSeq(pv.Annotations[v1alpha1.FailedOverFromAnnotation]) {
		ids = append(ids, volume.ID(field))
	}
	return slices.DeleteFunc(ids, func(id volume.ID) bool { return !id.Valid() || id == ID(pv) })
}

// MarkFailedOver adds to FailedOverFrom.
func MarkFailedOver(pv *corev1.PersistentVolume, id volume.ID) {
	remember(&pv.ObjectMeta, v1alpha1.FailedOverFromAnnotation, id)
}

func remember(pv *metav1.ObjectMeta, key string, id volume.ID) {
	ids := append(strings.Fields(pv.Annotations[key]), string(id))
	metav1.SetMetaDataAnnotation(pv, key, strings.Join(ids[max(0, len(ids)-maxPredecessors):], " "))
}
