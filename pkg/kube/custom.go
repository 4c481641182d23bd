package kube

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
)

// ErrNoCRD is what listing the driver's own resources gives in a cluster that lacks their definitions.
var ErrNoCRD = errors.New("the cluster lacks the driver's CRDs: install the driver, " +
	"or upgrade it to the version of this program")

// ErrNotImported says that an operation of v0.1.0 is still only a ConfigMap.
var ErrNotImported = errors.New("the driver's controller has yet to take over an operation of an earlier release")

// Objects is the part of a Resource that changes single objects. Simulators stand in for it.
type Objects[Object any] interface {
	Get(ctx context.Context, name string) (Object, error)
	Create(ctx context.Context, object Object) error
	Update(ctx context.Context, object Object) error
	Delete(ctx context.Context, object Object) error
}

// Operations is Objects for moves and replacements.
type Operations[Object, List any] interface {
	Objects[Object]
	UpdateStatus(ctx context.Context, object Object) error
	List(ctx context.Context, options metav1.ListOptions) (List, error)
}

// Moves are the cluster's VolumeMoves.
func (c *Client) Moves() Resource[*v1alpha1.VolumeMove, *v1alpha1.VolumeMoveList] {
	return resource[v1alpha1.VolumeMove, v1alpha1.VolumeMoveList](c.own, "volumemoves", "")
}

// Replacements are the cluster's VolumeReplacements.
func (c *Client) Replacements() Resource[*v1alpha1.VolumeReplacement, *v1alpha1.VolumeReplacementList] {
	return resource[v1alpha1.VolumeReplacement, v1alpha1.VolumeReplacementList](c.own, "volumereplacements", "")
}

// LocalPathNodes are the statuses of the cluster's node plugins.
func (c *Client) LocalPathNodes() Resource[*v1alpha1.LocalPathNode, *v1alpha1.LocalPathNodeList] {
	return resource[v1alpha1.LocalPathNode, v1alpha1.LocalPathNodeList](c.own, "localpathnodes", "")
}

// ListAll lists the operations of a kind.
func ListAll[Object, List any](ctx context.Context, operations Operations[Object, List]) (List, error) {
	list, err := operations.List(ctx, metav1.ListOptions{})
	if apierrors.IsNotFound(err) {
		err = ErrNoCRD
	}
	return list, err
}

// CheckImported gives ErrNotImported if a ConfigMap with the label holds an operation that no resource has yet.
// Call it before listing the resources, so that an operation which is imported meanwhile is not missed.
func CheckImported(
	ctx context.Context, configMaps Operations[*corev1.ConfigMap, *corev1.ConfigMapList], label string,
) error {
	list, err := configMaps.List(ctx, metav1.ListOptions{LabelSelector: label})
	if err != nil {
		return err
	}
	for i := range list.Items {
		if configMap := &list.Items[i]; !v1alpha1.Imported(configMap) {
			return fmt.Errorf("%w, in ConfigMap %s: upgrade the driver, or see the controller's log",
				ErrNotImported, klog.KObj(configMap))
		}
	}
	return nil
}

// Importing reports whether the ConfigMap that an object was imported from exists. If not, an object with no status
// will get none from there: it has been restored from a backup.
func Importing(
	ctx context.Context, configMaps Operations[*corev1.ConfigMap, *corev1.ConfigMapList], label string,
	object metav1.Object,
) (bool, error) {
	if !v1alpha1.Imported(object) {
		return false, nil
	}
	list, err := configMaps.List(ctx, metav1.ListOptions{LabelSelector: label})
	return err == nil && slices.ContainsFunc(list.Items, func(configMap corev1.ConfigMap) bool {
		return string(configMap.UID) == object.GetAnnotations()[v1alpha1.ImportedAnnotation]
	}), err
}

// SetInProgress adds or removes v1alpha1.InProgressFinalizer in memory, and reports whether that is a change.
func SetInProgress(object metav1.Object, wanted bool) bool {
	finalizers := object.GetFinalizers()
	at := slices.Index(finalizers, v1alpha1.InProgressFinalizer)
	switch {
	case wanted == (at >= 0):
		return false
	case wanted:
		object.SetFinalizers(append(finalizers, v1alpha1.InProgressFinalizer))
	default:
		object.SetFinalizers(slices.Delete(finalizers, at, at+1))
	}
	return true
}
