package inventory

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"

	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Objects are the cluster's objects that bear on its volumes, as they were read.
type Objects struct {
	Nodes    []corev1.Node
	Classes  []storagev1.StorageClass
	PVs      []corev1.PersistentVolume
	PVByName map[string]*corev1.PersistentVolume
	Claims   map[volume.Claim]*corev1.PersistentVolumeClaim
	Users    map[volume.Claim][]*corev1.Pod // the pods that name a claim, finished ones too
}

// ReadObjects lists the Objects of all namespaces.
func ReadObjects(ctx context.Context, client kubernetes.Interface) (o Objects, err error) {
	core := client.CoreV1()
	// Claims come before PVs, so that a volume which is being provisioned shows in one or the other.
	pvcs := listNext[corev1.PersistentVolumeClaim](ctx, &err, core.PersistentVolumeClaims(metav1.NamespaceAll).List)
	o.PVs = listNext[corev1.PersistentVolume](ctx, &err, core.PersistentVolumes().List)
	pods := listNext[corev1.Pod](ctx, &err, core.Pods(metav1.NamespaceAll).List)
	o.Nodes = listNext[corev1.Node](ctx, &err, core.Nodes().List)
	o.Classes = listNext[storagev1.StorageClass](ctx, &err, client.StorageV1().StorageClasses().List)

	o.PVByName = map[string]*corev1.PersistentVolume{}
	o.Claims, o.Users = map[volume.Claim]*corev1.PersistentVolumeClaim{}, map[volume.Claim][]*corev1.Pod{}
	for i, pv := range o.PVs {
		o.PVByName[pv.Name] = &o.PVs[i]
	}
	for _, claim := range pvcs {
		o.Claims[volume.Claim{Namespace: claim.Namespace, Name: claim.Name}] = &claim
	}
	for _, pod := range pods {
		for _, name := range claims.Of(&pod) {
			claim := volume.Claim{Namespace: pod.Namespace, Name: name}
			o.Users[claim] = append(o.Users[claim], &pod)
		}
	}
	return o, err
}

// listNext is one of a series of lists, of which the first to fail sets *failure and skips the rest.
func listNext[Item any, List runtime.Object](
	ctx context.Context, failure *error, list func(context.Context, metav1.ListOptions) (List, error),
) []Item {
	if *failure != nil {
		return nil
	}
	all, err := list(ctx, metav1.ListOptions{})
	if err != nil {
		*failure = err
		return nil
	}
	items, _ := meta.GetItemsPtr(all) // every List has them
	return *items.(*[]Item)           //nolint:errcheck // each call names the list's own type
}

// FindNode gives the node of a name, or nil.
func FindNode(nodes []corev1.Node, name string) *corev1.Node {
	if i := slices.IndexFunc(nodes, func(node corev1.Node) bool { return node.Name == name }); i >= 0 {
		return &nodes[i]
	}
	return nil
}
