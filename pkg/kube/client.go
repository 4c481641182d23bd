// Package kube is a small client for the Kubernetes API.
//
// The node daemon shares its binary with the controller, and pays in resident memory for all that the binary
// links. So this package stands in for client-go's clientset, and knows only the kinds that the driver uses.
//
// A Resource reads and writes the objects of one kind. It watches them in one of three ways: a Follower hears of each
// change, a Cache holds the objects, and a Reconciler does a job for each, with retries.
package kube

import (
	"cmp"
	"context"
	"errors"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
)

// AllNamespaces stands for a namespace in a list or a watch.
const AllNamespaces = metav1.NamespaceAll

// Client reaches one API server.
type Client struct {
	core, apps, batch, coordination, storage, snapshot, own rest.Interface
}

// InCluster makes a client from the pod's service account. Outside a pod it fails with rest.ErrNotInCluster.
func InCluster() (*Client, error) {
	config, err := rest.InClusterConfig()
	if err != nil {
		return nil, err
	}
	return New(*config)
}

// New makes a client. It sends nothing, so it succeeds while the API server is away.
func New(config rest.Config) (*Client, error) {
	scheme := runtime.NewScheme()
	if err := errors.Join(
		corev1.AddToScheme(scheme), storagev1.AddToScheme(scheme), v1alpha1.AddToScheme(scheme),
		snapshotv1.AddToScheme(scheme),
	); err != nil {
		return nil, err
	}
	scheme.AddKnownTypes(appsv1.SchemeGroupVersion, &appsv1.StatefulSetList{}, &appsv1.DeploymentList{})
	scheme.AddKnownTypes(batchv1.SchemeGroupVersion, &batchv1.CronJobList{})
	scheme.AddKnownTypes(coordinationv1.SchemeGroupVersion, &coordinationv1.Lease{})
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.UserAgent = cmp.Or(config.UserAgent, "localpath-csi")
	config.QPS, config.Burst = cmp.Or(config.QPS, 50), 100
	var failures error
	group := func(path string, version schema.GroupVersion) rest.Interface {
		config.APIPath, config.GroupVersion = path, &version
		client, err := rest.RESTClientFor(&config)
		failures = errors.Join(failures, err)
		return client
	}
	c := &Client{
		core: group("/api", corev1.SchemeGroupVersion), storage: group("/apis", storagev1.SchemeGroupVersion),
		apps: group("/apis", appsv1.SchemeGroupVersion), batch: group("/apis", batchv1.SchemeGroupVersion),
		coordination: group("/apis", coordinationv1.SchemeGroupVersion),
	}
	// Custom resources have no protobuf form.
	config.ContentType, config.AcceptContentTypes = runtime.ContentTypeJSON, runtime.ContentTypeJSON
	c.snapshot, c.own = group("/apis", snapshotv1.SchemeGroupVersion), group("/apis", v1alpha1.GroupVersion)
	if failures != nil {
		return nil, failures
	}
	return c, nil
}

// Capacities are a namespace's CSIStorageCapacities.
func (c *Client) Capacities(
	namespace string,
) Resource[*storagev1.CSIStorageCapacity, *storagev1.CSIStorageCapacityList] {
	return resource[storagev1.CSIStorageCapacity, storagev1.CSIStorageCapacityList](c.storage,
		"csistoragecapacities", namespace)
}

// Claims are a namespace's PersistentVolumeClaims.
func (c *Client) Claims(namespace string) Resource[*corev1.PersistentVolumeClaim, *corev1.PersistentVolumeClaimList] {
	return resource[corev1.PersistentVolumeClaim, corev1.PersistentVolumeClaimList](c.core,
		"persistentvolumeclaims", namespace)
}

// Classes are the cluster's StorageClasses.
func (c *Client) Classes() Resource[*storagev1.StorageClass, *storagev1.StorageClassList] {
	return resource[storagev1.StorageClass, storagev1.StorageClassList](c.storage, "storageclasses", "")
}

// ConfigMaps are a namespace's ConfigMaps.
func (c *Client) ConfigMaps(namespace string) Resource[*corev1.ConfigMap, *corev1.ConfigMapList] {
	return resource[corev1.ConfigMap, corev1.ConfigMapList](c.core, "configmaps", namespace)
}

// Drivers are the cluster's CSIDrivers.
func (c *Client) Drivers() Resource[*storagev1.CSIDriver, *storagev1.CSIDriverList] {
	return resource[storagev1.CSIDriver, storagev1.CSIDriverList](c.storage, "csidrivers", "")
}

// Events are a namespace's Events.
func (c *Client) Events(namespace string) Resource[*corev1.Event, *corev1.EventList] {
	return resource[corev1.Event, corev1.EventList](c.core, "events", namespace)
}

// Nodes are the cluster's Nodes.
func (c *Client) Nodes() Resource[*corev1.Node, *corev1.NodeList] {
	return resource[corev1.Node, corev1.NodeList](c.core, "nodes", "")
}

// NodeLeases are the kubelets' heartbeats. They can only be read one by one.
func (c *Client) NodeLeases() Resource[*coordinationv1.Lease, *coordinationv1.LeaseList] {
	return resource[coordinationv1.Lease, coordinationv1.LeaseList](c.coordination, "leases", corev1.NamespaceNodeLease)
}

// Pods are a namespace's Pods.
func (c *Client) Pods(namespace string) Resource[*corev1.Pod, *corev1.PodList] {
	return resource[corev1.Pod, corev1.PodList](c.core, "pods", namespace)
}

// Secrets are a namespace's Secrets.
func (c *Client) Secrets(namespace string) Resource[*corev1.Secret, *corev1.SecretList] {
	return resource[corev1.Secret, corev1.SecretList](c.core, "secrets", namespace)
}

// Volumes are the cluster's PersistentVolumes.
func (c *Client) Volumes() Resource[*corev1.PersistentVolume, *corev1.PersistentVolumeList] {
	return resource[corev1.PersistentVolume, corev1.PersistentVolumeList](c.core, "persistentvolumes", "")
}

// Namespaces are the cluster's Namespaces.
func (c *Client) Namespaces() Resource[*corev1.Namespace, *corev1.NamespaceList] {
	return resource[corev1.Namespace, corev1.NamespaceList](c.core, "namespaces", "")
}

// ClusterID tells one cluster from another. It is the UID of the namespace kube-system.
func (c *Client) ClusterID(ctx context.Context) (string, error) {
	system, err := c.Namespaces().Get(ctx, metav1.NamespaceSystem)
	return string(system.UID), err
}

// StatefulSets are those of all namespaces. Like Deployments and CronJobs, they can only be listed.
func (c *Client) StatefulSets() Resource[*appsv1.StatefulSet, *appsv1.StatefulSetList] {
	return resource[appsv1.StatefulSet, appsv1.StatefulSetList](c.apps, "statefulsets", AllNamespaces)
}

// Deployments are those of all namespaces.
func (c *Client) Deployments() Resource[*appsv1.Deployment, *appsv1.DeploymentList] {
	return resource[appsv1.Deployment, appsv1.DeploymentList](c.apps, "deployments", AllNamespaces)
}

// CronJobs are those of all namespaces.
func (c *Client) CronJobs() Resource[*batchv1.CronJob, *batchv1.CronJobList] {
	return resource[batchv1.CronJob, batchv1.CronJobList](c.batch, "cronjobs", AllNamespaces)
}
