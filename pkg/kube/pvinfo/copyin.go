package pvinfo

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
)

// CheckNoCopy refuses a PV that `adopt --copy` holds, or writes to through a claim of its own. The copy's record names
// the volume and its node, so it could not be finished once those had changed. The claim may be nil.
func CheckNoCopy(pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) error {
	if pv.Annotations[v1alpha1.CopyingAnnotation] == "" &&
		(claim == nil || claim.Namespace != v1alpha1.Namespace || claim.Labels[v1alpha1.CopyLabel] == "") {
		return nil
	}
	return fmt.Errorf("PV %s is in an `adopt --copy` that has not finished: see `kubectl localpath explain pv/%[1]s`",
		pv.Name)
}
