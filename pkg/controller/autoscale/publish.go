package autoscale

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
)

const (
	syncInterval = 2 * time.Second
	syncTimeout  = 30 * time.Second
)

// Publisher keeps the capacity of template nodes up to date.
type Publisher struct {
	Client    *kube.Client
	Namespace string
	// The controller's pod owns the objects. With no controller they would come to match real nodes.
	PodName string
	PodUID  types.UID
}

// Run publishes until ctx ends.
func (p Publisher) Run(ctx context.Context) {
	// A node that joins must be left out before it is ready for pods.
	joined := make(chan struct{}, 1)
	nodes := p.Client.Nodes().Cache(kube.CacheOptions[*corev1.Node]{Trim: trimNode, Added: func() {
		select {
		case joined <- struct{}{}:
		default:
		}
	}})
	classes := p.Client.Classes().Cache(trimmedBy(dropManagedFields[*storagev1.StorageClass]))
	claims := p.Client.Claims(kube.AllNamespaces).Cache(trimmedBy(trimClaim))
	volumes := p.Client.Volumes().Cache(trimmedBy(trimVolume))
	capacities := p.Client.Capacities(p.Namespace).Cache(trimmedBy(dropManagedFields[*storagev1.CSIStorageCapacity]))

	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { nodes.Run(ctx) })
	running.Go(func() { classes.Run(ctx) })
	running.Go(func() { claims.Run(ctx) })
	running.Go(func() { volumes.Run(ctx) })
	running.Go(func() { capacities.Run(ctx) })
	cache.WaitForCacheSync(ctx.Done(),
		nodes.HasSynced, classes.HasSynced, claims.HasSynced, volumes.HasSynced, capacities.HasSynced)
	for ctx.Err() == nil {
		state := clusterState{
			time.Now(), nodes.List(), classes.List(), claims.List(), volumes.List(), capacities.List(),
		}
		if err := p.sync(ctx, state); err != nil {
			klog.ErrorS(err, "Will try again", "job", "publish capacity for the autoscaler")
		}
		select {
		case <-ctx.Done():
		case <-joined:
		case <-time.After(syncInterval):
		}
	}
}

// sync replaces objects, since their topology cannot be changed. Each is named for its content.
func (p Publisher) sync(ctx context.Context, state clusterState) (failed error) {
	ctx, cancel := context.WithTimeout(ctx, syncTimeout)
	defer cancel()
	missing := map[string]*storagev1.CSIStorageCapacity{}
	for _, c := range state.templateCapacities() {
		sum := sha256.Sum256(fmt.Appendln(nil, p.PodUID, c.StorageClassName, c.NodeTopology, c.Capacity))
		c.Name = fmt.Sprintf("template-%x", sum[:8])
		c.Labels = map[string]string{v1alpha1.TemplateLabel: "true"}
		c.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Name: p.PodName, UID: p.PodUID}}
		missing[c.Name] = c
	}
	api := p.Client.Capacities(p.Namespace)
	for _, c := range state.capacities {
		if missing[c.Name] != nil {
			delete(missing, c.Name)
		} else if c.Labels[v1alpha1.TemplateLabel] != "" {
			failed = errors.Join(failed, kube.IgnoreNotFound(api.Remove(ctx, c, nil)))
		}
	}
	for _, c := range missing {
		failed = errors.Join(failed, kube.IgnoreExists(api.Create(ctx, c)))
	}
	return failed
}

func trimmedBy[Object runtime.Object](trim func(Object) Object) kube.CacheOptions[Object] {
	return kube.CacheOptions[Object]{Trim: trim}
}

func dropManagedFields[Object metav1.Object](object Object) Object {
	object.SetManagedFields(nil)
	return object
}

func identity(object metav1.ObjectMeta) metav1.ObjectMeta {
	return metav1.ObjectMeta{
		Name: object.Name, Namespace: object.Namespace,
		ResourceVersion: object.ResourceVersion, CreationTimestamp: object.CreationTimestamp,
	}
}

func trimNode(node *corev1.Node) *corev1.Node {
	trimmed := &corev1.Node{ObjectMeta: identity(node.ObjectMeta)}
	trimmed.Labels = node.Labels
	return trimmed
}

// trimClaim leaves a class only to a claim that has neither a volume nor a node.
func trimClaim(claim *corev1.PersistentVolumeClaim) *corev1.PersistentVolumeClaim {
	trimmed := &corev1.PersistentVolumeClaim{ObjectMeta: identity(claim.ObjectMeta)}
	if claim.Spec.VolumeName == "" && claim.Annotations[pvinfo.SelectedNode] == "" {
		trimmed.Spec.StorageClassName = claims.Class(claim)
	}
	return trimmed
}

func trimVolume(pv *corev1.PersistentVolume) *corev1.PersistentVolume {
	trimmed := &corev1.PersistentVolume{ObjectMeta: identity(pv.ObjectMeta)}
	trimmed.Spec.NodeAffinity = pv.Spec.NodeAffinity
	return trimmed
}
