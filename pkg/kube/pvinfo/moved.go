package pvinfo

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const maxPredecessors = 8

// Succeeds reports whether committed moves have led from a volume to this PV. A node that was away goes by that.
func Succeeds(pv *corev1.PersistentVolume, id volume.ID) bool {
	return slices.Contains(strings.Fields(pv.Annotations[v1alpha1.MovedFromAnnotation]), string(id))
}

// MarkSuccessor makes Succeeds true.
func MarkSuccessor(pv *corev1.PersistentVolume, id volume.ID) {
	ids := append(strings.Fields(pv.Annotations[v1alpha1.MovedFromAnnotation]), string(id))
	latest := ids[max(0, len(ids)-maxPredecessors):]
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, v1alpha1.MovedFromAnnotation, strings.Join(latest, " "))
}
