// Package claims reads what a PersistentVolumeClaim asks for.
// It also has the phrases by which the events of a failed provisioning are recognised.
package claims

import (
	"encoding/json"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/component-helpers/storage/ephemeral"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// DroppedSource explains HasDroppedSource to a user, in a sentence about the claim.
const DroppedSource = "its dataSourceRef names a namespace, and the API server has dropped it because the " +
	"feature gate CrossNamespaceVolumeDataSource is off, so the volume would be empty"

// NoRoomTogether is in the message of a node that has no room for all the claims of a pod.
const NoRoomTogether = "do not fit together"

// Pending reports whether a claim waits for a new volume.
func Pending(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Spec.VolumeName == "" && claim.DeletionTimestamp == nil
}

// Key is the namespace and name of a claim.
func Key(claim *corev1.PersistentVolumeClaim) volume.Claim {
	return volume.Claim{Namespace: claim.Namespace, Name: claim.Name}
}

// Class is the name of a claim's class, or nil if the claim has yet to be given the default one.
func Class(claim *corev1.PersistentVolumeClaim) *string {
	if name, set := claim.Annotations[corev1.BetaStorageClassAnnotation]; set {
		return &name
	}
	return claim.Spec.StorageClassName
}

// ClassName is the name of a claim's class, or empty if it has none.
func ClassName(claim *corev1.PersistentVolumeClaim) string { return ptr.Deref(Class(claim), "") }

// IsEphemeral reports whether a claim is a pod's own, and goes with it.
func IsEphemeral(claim *corev1.PersistentVolumeClaim) bool {
	owner := metav1.GetControllerOf(claim)
	return owner != nil && owner.Kind == "Pod"
}

// Final names the claim that will have a claim's volume. A populator, such as CDI, fills one called prime-UID, which
// the final one owns.
func Final(claim *corev1.PersistentVolumeClaim) volume.Claim {
	name, owner := Key(claim), metav1.GetControllerOf(claim)
	if strings.HasPrefix(name.Name, PrimePrefix) && owner != nil && owner.Kind == "PersistentVolumeClaim" {
		name.Name = owner.Name
	}
	return name
}

// PrimePrefix begins the name of each claim that is not Final.
const PrimePrefix = "prime-"

// VolumeName is the name that csi-provisioner gives to a claim's volume and PV.
func VolumeName(claim *corev1.PersistentVolumeClaim) string { return "pvc-" + string(claim.UID) }

// Size is what a claim requests, in bytes.
func Size(claim *corev1.PersistentVolumeClaim) int64 {
	return claim.Spec.Resources.Requests.Storage().Value()
}

// AccessModes are a claim's, as they are stored outside the cluster.
func AccessModes(claim *corev1.PersistentVolumeClaim) (modes []string) {
	for _, mode := range claim.Spec.AccessModes {
		modes = append(modes, string(mode))
	}
	return modes
}

// IsBlock reports whether a claim asks for a raw device.
func IsBlock(claim *corev1.PersistentVolumeClaim) bool {
	return ptr.Deref(claim.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock
}

// HardClass gives what a claim asks of a disk, and whether this driver is to reserve room for it. The class may be nil.
func HardClass(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) (volume.Class, bool) {
	if class == nil || class.Provisioner != volume.DriverName || claim.Spec.Selector != nil {
		return volume.Class{}, false
	}
	parsed, err := volume.ParseClass(class.Parameters)
	if err == nil && IsBlock(claim) {
		parsed, err = parsed.WithAccess(true, "")
	}
	if err != nil {
		return volume.Class{}, false
	}
	return parsed, parsed.Hard
}

// Of names the claims of a pod.
func Of(pod *corev1.Pod) (names []string) {
	for i, v := range pod.Spec.Volumes {
		if v.PersistentVolumeClaim != nil {
			names = append(names, v.PersistentVolumeClaim.ClaimName)
		} else if v.Ephemeral != nil {
			names = append(names, ephemeral.VolumeClaimName(pod, &pod.Spec.Volumes[i]))
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// AllowedTerm reports whether a class's allowedTopologies allow a node. It also gives the node's labels that the
// first matching term names.
func AllowedTerm(class *storagev1.StorageClass, node *corev1.Node) (labels.Set, bool) {
	for _, term := range class.AllowedTopologies {
		matched := labels.Set{}
		for _, rule := range term.MatchLabelExpressions {
			if value, set := node.Labels[rule.Key]; set && slices.Contains(rule.Values, value) {
				matched[rule.Key] = value
			}
		}
		if len(matched) > 0 && len(matched) == len(term.MatchLabelExpressions) {
			return matched, true
		}
	}
	return nil, len(class.AllowedTopologies) == 0
}

// HasDroppedSource reports whether a claim was written with a source in a namespace, which the API server has dropped.
// The server notes who set which field before it drops any, and kubectl keeps what it has applied.
func HasDroppedSource(claim *corev1.PersistentVolumeClaim) bool {
	if claim.Spec.DataSourceRef != nil || claim.Spec.DataSource != nil {
		return false
	}
	lastApplied := []byte(claim.Annotations[corev1.LastAppliedConfigAnnotation])
	applied := field(lastApplied, "spec", "dataSourceRef", "namespace")
	return applied != nil && applied != "" || slices.ContainsFunc(claim.ManagedFields, ownsSourceNamespace)
}

func ownsSourceNamespace(entry metav1.ManagedFieldsEntry) bool {
	text, err := json.Marshal(entry.FieldsV1)
	return err == nil && field(text, "f:spec", "f:dataSourceRef", "f:namespace") != nil
}

// field gives nil unless a JSON text has a value at a path.
func field(text []byte, path ...string) any {
	var object map[string]any
	if json.Unmarshal(text, &object) != nil {
		return nil
	}
	value, _, _ := unstructured.NestedFieldNoCopy(object, path...)
	return value
}
