package records

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A tenant writes annotations, and the node holds every record in memory.
const maxAnnotationBytes, maxSettingBytes = 32 << 10, 256

// bindingDomains are those of the annotations by which controllers bind, provision and resize in one cluster.
var bindingDomains = []string{
	"pv.kubernetes.io", "volume.kubernetes.io", "volume.beta.kubernetes.io", "volume.alpha.kubernetes.io",
	"snapshot.storage.kubernetes.io", "local.path.provisioner", volume.DriverName,
}

// LastingAnnotations gives those of an object's annotations that hold in another cluster too, or nil.
// If they are too many, the longest are left out, and the driver's own settings last.
func LastingAnnotations(object metav1.Object) (lasting map[string]string) {
	all, room := object.GetAnnotations(), maxAnnotationBytes
	weight := func(key string) int {
		if volume.IsPolicyAnnotation(key) && len(all[key]) <= maxSettingBytes {
			return -1
		}
		return len(all[key])
	}
	shortestFirst := func(a, b string) int { return cmp.Or(weight(a)-weight(b), cmp.Compare(a, b)) }
	for _, key := range slices.SortedFunc(maps.Keys(all), shortestFirst) {
		if domain, _, _ := strings.Cut(key, "/"); slices.Contains(bindingDomains, domain) &&
			!volume.IsPolicyAnnotation(key) {
			continue
		}
		if room -= len(key) + len(all[key]); room < 0 {
			break
		}
		if lasting == nil {
			lasting = map[string]string{}
		}
		lasting[key] = all[key]
	}
	return lasting
}

// withVolume gives a binding what its PV says.
func withVolume(binding volume.Binding, pv *corev1.PersistentVolume) *volume.Binding {
	binding.Class, binding.MountOptions, binding.AccessModes = pv.Spec.StorageClassName, pv.Spec.MountOptions, nil
	for _, mode := range pv.Spec.AccessModes {
		binding.AccessModes = append(binding.AccessModes, string(mode))
	}
	binding.ReclaimPolicy, binding.Released = string(pv.Spec.PersistentVolumeReclaimPolicy), released(pv)
	binding.VolumeName, binding.VolumeLabels, binding.VolumeAnnotations = pv.Name, pv.Labels, LastingAnnotations(pv)
	return &binding
}

func bindingOf(pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) *volume.Binding {
	return withVolume(volume.Binding{
		Labels: claim.Labels, Annotations: LastingAnnotations(claim), Ephemeral: claims.IsEphemeral(claim),
	}, pv)
}

// released reports whether a PV says that its claim has been deleted.
func released(pv *corev1.PersistentVolume) bool {
	return pv.Status.Phase == corev1.VolumeReleased || pv.Status.Phase == corev1.VolumeFailed ||
		pv.Status.Phase == corev1.VolumeAvailable && pvinfo.Claim(pv) == volume.Claim{}
}
