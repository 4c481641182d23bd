package failover

import (
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

type object interface {
	runtime.Object
	metav1.Object
}

// table is a cache that any watch can fill, and that tells only of changes to what it keeps.
type table[Object object] struct {
	trim    func(Object) Object
	keep    func(Object) bool // nil keeps all
	changed func()

	mu      sync.Mutex
	objects map[string]Object // nil until the first list
}

func newTable[Object object](trim func(Object) Object, keep func(Object) bool, changed func()) *table[Object] {
	if keep == nil {
		keep = func(Object) bool { return true }
	}
	return &table[Object]{trim: trim, keep: keep, changed: changed}
}

func (t *table[Object]) follower() kube.Follower[Object] {
	return kube.Follower[Object]{Listed: t.replace, Changed: t.change}
}

func keyOf(o metav1.Object) string { return o.GetNamespace() + "/" + o.GetName() }

func (t *table[Object]) replace(all []Object) {
	objects := map[string]Object{}
	for _, o := range all {
		if t.keep(o) {
			objects[keyOf(o)] = t.trim(o)
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.objects = objects
	t.changed()
}

func (t *table[Object]) change(o Object, deleted bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	before, known := t.objects[keyOf(o)]
	switch o = t.trim(o); {
	case t.objects == nil:
	case !deleted && t.keep(o):
		if !reflect.DeepEqual(before, o) {
			t.objects[keyOf(o)] = o
			t.changed()
		}
	case known:
		delete(t.objects, keyOf(o))
		t.changed()
	}
}

// list clears synced if the first list has yet to arrive.
func (t *table[Object]) list(synced *bool) []Object {
	t.mu.Lock()
	defer t.mu.Unlock()
	*synced = *synced && t.objects != nil
	return slices.Collect(maps.Values(t.objects))
}

func isOurs(pv *corev1.PersistentVolume) bool { return pvinfo.ID(pv).Valid() }

func trimMeta(m metav1.ObjectMeta) metav1.ObjectMeta {
	trimmed := metav1.ObjectMeta{
		Namespace: m.Namespace, Name: m.Name, UID: m.UID, DeletionTimestamp: m.DeletionTimestamp,
	}
	for key, value := range m.Annotations {
		if strings.HasPrefix(key, volume.DriverName+"/") || key == scaleDownDisabled {
			metav1.SetMetaDataAnnotation(&trimmed, key, value)
		}
	}
	return trimmed
}

func trimVolume(pv *corev1.PersistentVolume) *corev1.PersistentVolume {
	trimmed := &corev1.PersistentVolume{ObjectMeta: trimMeta(pv.ObjectMeta)}
	if isOurs(pv) {
		trimmed.Status.Phase = pv.Status.Phase
		trimmed.Spec = corev1.PersistentVolumeSpec{
			ClaimRef: pv.Spec.ClaimRef, NodeAffinity: pv.Spec.NodeAffinity, StorageClassName: pv.Spec.StorageClassName,
			PersistentVolumeReclaimPolicy: pv.Spec.PersistentVolumeReclaimPolicy,
		}
		trimmed.Spec.CSI = &corev1.CSIPersistentVolumeSource{
			Driver: volume.DriverName, VolumeHandle: pv.Spec.CSI.VolumeHandle,
		}
	}
	return trimmed
}

func trimClaim(claim *corev1.PersistentVolumeClaim) *corev1.PersistentVolumeClaim {
	trimmed := &corev1.PersistentVolumeClaim{ObjectMeta: trimMeta(claim.ObjectMeta)}
	trimmed.OwnerReferences, trimmed.Spec.VolumeName = claim.OwnerReferences, claim.Spec.VolumeName
	return trimmed
}

func trimClass(class *storagev1.StorageClass) *storagev1.StorageClass {
	return &storagev1.StorageClass{ObjectMeta: trimMeta(class.ObjectMeta), Parameters: class.Parameters}
}

func trimNode(node *corev1.Node) *corev1.Node {
	trimmed := &corev1.Node{ObjectMeta: trimMeta(node.ObjectMeta)}
	trimmed.Labels = node.Labels
	trimmed.Spec = corev1.NodeSpec{Unschedulable: node.Spec.Unschedulable, Taints: node.Spec.Taints}
	for _, c := range node.Status.Conditions {
		if c.Type == corev1.NodeReady {
			trimmed.Status.Conditions = []corev1.NodeCondition{{Type: c.Type, Status: c.Status}}
		}
	}
	return trimmed
}

func trimDriver(driver *v1alpha1.LocalPathNode) *v1alpha1.LocalPathNode {
	status := driver.Status
	trimmed := &v1alpha1.LocalPathNode{ObjectMeta: trimMeta(driver.ObjectMeta), Status: v1alpha1.LocalPathNodeStatus{
		Conditions: status.Conditions, Disks: status.Disks, Standbys: status.Standbys, Moves: status.Moves,
		MoveHeartbeat: status.MoveHeartbeat, Shares: status.Shares,
	}}
	if status.KeptData != nil {
		trimmed.Status.KeptData = &v1alpha1.KeptData{Unaccepted: status.KeptData.Unaccepted}
	}
	return trimmed
}

func trimMove(m *v1alpha1.VolumeMove) *v1alpha1.VolumeMove {
	status := m.Status
	if status.Phase == "" && m.Spec.Plan != nil {
		status.From, status.Volumes = m.Spec.Plan.From, m.Spec.Plan.Volumes
	}
	return &v1alpha1.VolumeMove{ObjectMeta: trimMeta(m.ObjectMeta), Spec: m.Spec, Status: v1alpha1.VolumeMoveStatus{
		Phase: status.Phase, Since: status.Since, Reason: status.Reason, From: status.From, Volumes: status.Volumes,
	}}
}

func trimPod(pod *corev1.Pod) *corev1.Pod {
	trimmed := &corev1.Pod{ObjectMeta: trimMeta(pod.ObjectMeta)}
	trimmed.Spec.NodeName, trimmed.Status.Phase = pod.Spec.NodeName, pod.Status.Phase
	for _, v := range pod.Spec.Volumes {
		if v.PersistentVolumeClaim != nil {
			trimmed.Spec.Volumes = append(trimmed.Spec.Volumes, v)
		}
	}
	for _, c := range pod.Status.Conditions {
		if c.Type == corev1.DisruptionTarget {
			trimmed.Status.Conditions = []corev1.PodCondition{{Type: c.Type, Status: c.Status}}
		}
	}
	return trimmed
}
