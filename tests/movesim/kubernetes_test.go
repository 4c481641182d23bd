package movesim

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	podName    = "db-0"
	protection = "kubernetes.io/pv-protection"
)

// Each claim, its PV and its volume have one name.
var claimNames = []string{"data", "log"}

func (w *world) provision(name string) {
	size := corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name},
		Spec: corev1.PersistentVolumeClaimSpec{
			VolumeName: name, Resources: corev1.VolumeResourceRequirements{Requests: size},
		},
		Status: corev1.PersistentVolumeClaimStatus{Capacity: size},
	}
	w.claims.put(w, claim)
	w.pvs.put(w, &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name: name, Annotations: map[string]string{pvinfo.LocalPathNode: "a", "team": "shop"},
		},
		Spec: corev1.PersistentVolumeSpec{
			Capacity:                      size,
			ClaimRef:                      &corev1.ObjectReference{Namespace: "shop", Name: name, UID: claim.UID},
			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete,
			NodeAffinity:                  pvinfo.Affinity("a"),
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
				Driver: volume.DriverName, VolumeHandle: string(w.store("a", name).ID),
				VolumeAttributes: map[string]string{"path": "/disk-a/" + name},
			}},
		},
	})
}

// tick does what Kubernetes and the pod would.
func (w *world) tick() {
	for _, name := range claimNames {
		w.syncBinding(name)
	}
	w.syncPod()
	for _, ids := range w.mounts {
		for _, id := range ids {
			if v := w.data[id]; v != nil {
				v.records++
				w.acknowledged[v.Name]++
			}
		}
	}
	w.checkData()
}

func (w *world) syncBinding(name string) {
	pv, claim := w.pvs[name], w.claims[name]
	if pv != nil {
		phase := corev1.VolumeBound
		if claim == nil {
			phase = corev1.VolumeReleased
		}
		if protect := pv.DeletionTimestamp == nil && len(pv.Finalizers) == 0; protect || pv.Status.Phase != phase {
			pv.Status.Phase, pv.Finalizers = phase, []string{protection}
			w.pvs.put(w, pv)
		}
	}
	phase := corev1.ClaimLost
	if pv != nil {
		phase = corev1.ClaimBound
	}
	if claim != nil && claim.Status.Phase != phase {
		claim.Status.Phase = phase
		w.claims.put(w, claim)
	}
}

// syncPod is a StatefulSet of one pod, the scheduler, and the kubelets.
func (w *world) syncPod() {
	pod := w.pods[podName]
	switch {
	case pod == nil:
		w.createPod()
	case pod.Spec.NodeName == "":
		w.schedule(pod)
	case w.poweredOff[pod.Spec.NodeName]:
	case pod.DeletionTimestamp != nil:
		if _, mounted := w.mounts[pod.UID]; !mounted {
			delete(w.pods, podName)
		} else if w.running[pod.Spec.NodeName] != nil && time.Since(pod.DeletionTimestamp.Time) > w.stopTime {
			delete(w.mounts, pod.UID)
		}
	case w.mounts[pod.UID] == nil && w.running[pod.Spec.NodeName] != nil:
		w.mount(pod)
	}
}

func (w *world) createPod() {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: "shop", Name: podName,
		}, Status: corev1.PodStatus{Phase: corev1.PodPending},
	}
	pod.OwnerReferences = []metav1.OwnerReference{{Kind: "StatefulSet", Controller: new(true)}}
	for _, name := range claimNames {
		source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name}}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{VolumeSource: source})
	}
	w.pods.put(w, pod)
}

func (w *world) schedule(pod *corev1.Pod) {
	var nodes []string
	for _, name := range claimNames {
		if w.pvs[name] == nil || w.claims[name] == nil {
			return
		}
		nodes = append(nodes, pvinfo.PinnedTo(w.pvs[name]))
	}
	if len(slices.Compact(nodes)) == 1 {
		pod.Spec.NodeName = nodes[0]
		pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodScheduled, LastTransitionTime: metav1.Now()}}
	}
}

// mount goes by the PVs as the kubelet first saw them, so a pod that lost the race with a move stays stuck.
func (w *world) mount(pod *corev1.Pod) {
	for _, name := range claimNames[len(w.wanted[pod.UID]):] {
		if w.pvs[name] == nil {
			return
		}
		w.wanted[pod.UID] = append(w.wanted[pod.UID], pvinfo.ID(w.pvs[name]))
	}
	for _, id := range w.wanted[pod.UID] {
		if v := w.data[id]; v == nil || v.node != pod.Spec.NodeName || v.State != volume.Ready {
			return
		}
	}
	w.mounts[pod.UID], pod.Status.Phase = w.wanted[pod.UID], corev1.PodRunning
}

func (w *world) mounted(id volume.ID) bool {
	for _, ids := range w.mounts {
		if slices.Contains(ids, id) {
			return true
		}
	}
	return false
}

// named is the volume that a claim's PV leads to, or nil.
func (w *world) named(claim string) *stored {
	if pv := w.pvs[claim]; pv != nil {
		return w.data[pvinfo.ID(pv)]
	}
	return nil
}

// forfeit lets a volume go on without the writes of a dead node, if a user has asked for that.
func (w *world) forfeit(heir *stored) {
	for _, v := range w.data {
		if w.forced && heir != nil && v.Source == heir.ID && w.poweredOff[v.node] && v.records > heir.records {
			w.forfeited[v.ID], w.acknowledged[v.Name] = v.records, heir.records
		}
	}
}

// checkData holds at every instant: some whole copy has each acknowledged record, and no other can be mounted.
func (w *world) checkData() {
	for id, records := range w.forfeited {
		trashed := slices.ContainsFunc(w.trash, func(v *stored) bool { return v.ID == id && !v.Spare })
		if w.data[id] == nil && !trashed {
			w.fail("the only copy of %d records, %s, is gone", records, id)
		}
	}
	for _, name := range claimNames {
		named := w.named(name)
		w.forfeit(named)
		whole, usable := 0, 0
		for _, v := range w.data {
			if v.Name != name {
				continue
			}
			current := v.State != volume.Incoming && v.records == w.acknowledged[name]
			if current {
				whole++
			}
			// Only a user can cause a second copy to be ready, and no PV leads to that.
			if v.State == volume.Ready && (v == named || !w.forced && !w.tampered) || w.mounted(v.ID) {
				if usable++; !current {
					w.fail("a copy of %s on %s is in service with %d of %d records", name, v.node, v.records,
						w.acknowledged[name])
				}
			}
		}
		if whole == 0 || usable > 1 {
			w.fail("%s has %d whole copies, and %d in service", name, whole, usable)
		}
	}
}
