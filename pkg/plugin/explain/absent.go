package explain

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const classQuota = ".storageclass.storage.k8s.io/"

func (in *inquiry) statefulSets() []*appsv1.StatefulSet {
	sets, _ := list[*appsv1.StatefulSet](in, "StatefulSets", in.Kube.AppsV1().StatefulSets(in.namespace).List)
	return sets
}

func replicas(set *appsv1.StatefulSet) int32 { return ptr.Deref(set.Spec.Replicas, 1) }

// replicaNames lists the pods that a set should have.
func replicaNames(set *appsv1.StatefulSet) (names []string) {
	start := ptr.Deref(set.Spec.Ordinals, appsv1.StatefulSetOrdinals{}).Start
	for i := range replicas(set) {
		names = append(names, fmt.Sprintf("%s-%d", set.Name, start+i))
	}
	return names
}

func (in *inquiry) statefulSet(set *appsv1.StatefulSet) {
	pods, known := in.pods()
	for _, name := range replicaNames(set) {
		if pod := named(pods, name); pod != nil {
			in.pod(pod)
		} else if known {
			if !in.blocked() || set.Spec.PodManagementPolicy == appsv1.ParallelPodManagement {
				in.missingReplica(set, name)
			}
			return // the rest wait for this one, or share its fate
		}
	}
}

// missingReplica says why a set has not made a pod. It makes the pod's claims first.
func (in *inquiry) missingReplica(set *appsv1.StatefulSet, pod string) {
	claims, known := in.claims()
	message := in.event(set, "FailedCreate")
	if !strings.Contains(message, pod+" ") {
		message = ""
	}
	for _, template := range set.Spec.VolumeClaimTemplates {
		name := template.Name + "-" + pod
		if known && named(claims, name) == nil && in.overQuota(name, template.Spec, message) {
			return
		}
	}
	if message == "" {
		in.waiting("StatefulSet %s has not made pod %s yet. It may wait for an earlier replica to be ready.",
			set.Name, pod)
		return
	}
	in.add(Finding{
		Reason: PodMissing, Cause: fmt.Sprintf("StatefulSet %s could not make pod %s.", set.Name, pod),
		Details: quoted("Its controller", message),
		Remedy:  "Mend what that names. It is tried again by itself.",
	})
}

func (in *inquiry) absentPod(name string) bool {
	for _, set := range in.statefulSets() {
		if slices.Contains(replicaNames(set), name) {
			in.statefulSet(set)
			return true
		}
	}
	return false
}

// absentClaim looks for whatever wants a claim of this name, or was left by one.
func (in *inquiry) absentClaim(name string) bool {
	for _, pod := range in.users(name) {
		in.claimMissingFor(pod, name)
	}
	for _, set := range in.statefulSets() {
		for _, template := range set.Spec.VolumeClaimTemplates {
			if pod, fits := strings.CutPrefix(name, template.Name+"-"); fits &&
				slices.Contains(replicaNames(set), pod) {
				in.missingReplica(set, pod)
			}
		}
	}
	pvs, _ := in.pvs()
	for _, pv := range pvs {
		if pvinfo.Claim(pv) == (volume.Claim{Namespace: in.namespace, Name: name}) && pv.Spec.ClaimRef.UID != "" {
			in.unboundPV(pv)
		}
	}
	if in.blocked() || in.recoverable(name) {
		return true
	}
	// A claim that was refused when someone applied it leaves no trace but the quota.
	limits := in.quotaLimits(nil)
	return len(limits) > 0 && in.add(Finding{
		Reason: ClaimMissing, Cause: fmt.Sprintf("There is no claim %s. If it was applied, "+
			"a ResourceQuota may have refused it.", name), Details: limits,
		Remedy: "Apply it again, and read the answer. Ask for less, delete claims that are not needed, " +
			"or have the quota raised.",
	})
}

func (in *inquiry) claimMissingFor(pod *corev1.Pod, name string) {
	for i, v := range pod.Spec.Volumes {
		if v.Ephemeral == nil || claimOf(pod, &pod.Spec.Volumes[i]) != name {
			continue
		}
		message := in.event(pod, "FailedBinding")
		if !in.overQuota(name, v.Ephemeral.VolumeClaimTemplate.Spec, message) {
			in.add(Finding{
				Reason: ClaimMissing, Cause: fmt.Sprintf("Claim %s has not been made for pod %s.", name, pod.Name),
				Details: quoted("Kubernetes", message),
				Remedy:  "It is tried again by itself.",
			})
		}
		return
	}
	if in.recoverable(name) {
		return
	}
	f := Finding{
		Reason: ClaimMissing, Cause: fmt.Sprintf("Pod %s mounts claim %s, which does not exist.", pod.Name, name),
		Details: in.quotaLimits(nil),
		Remedy:  "Create the claim, or correct its name in the pod.",
	}
	if len(f.Details) > 0 {
		f.Remedy += " If it was applied, a ResourceQuota may have refused it."
	}
	in.add(f)
}

// overQuota goes by the quotas as they are now, and by a controller's message only if they cannot be read.
func (in *inquiry) overQuota(claim string, spec corev1.PersistentVolumeClaimSpec, message string) bool {
	details := in.quotaLimits(&spec)
	_, known := in.quotas()
	before, figures, exceeded := strings.Cut(message, "exceeded quota")
	if len(details) == 0 && (!known || spec.StorageClassName == nil) && exceeded && strings.Contains(before, claim) {
		details = quoted("Kubernetes", "exceeded quota"+figures)
	}
	return len(details) > 0 && in.add(Finding{
		Reason: QuotaExceeded, Cause: fmt.Sprintf("A ResourceQuota refuses claim %s, of %s.",
			claim, spec.Resources.Requests.Storage()), Details: details,
		Remedy:  "Delete claims that are not needed, or have the quota raised. The claim is then made by itself.",
		Command: in.kubectl("describe resourcequota"),
	})
}

func (in *inquiry) quotas() ([]*corev1.ResourceQuota, bool) {
	return list[*corev1.ResourceQuota](in, "ResourceQuotas", in.Kube.CoreV1().ResourceQuotas(in.namespace).List)
}

// quotaLimits describes the namespace's limits on claims: those that a new claim would pass, or with none given, all.
func (in *inquiry) quotaLimits(spec *corev1.PersistentVolumeClaimSpec) (limits []string) {
	quotas, _ := in.quotas()
	for _, quota := range quotas {
		for _, name := range slices.Sorted(maps.Keys(quota.Status.Hard)) {
			class, what, ofClass := strings.Cut(string(name), classQuota)
			if !ofClass {
				what = strings.TrimPrefix(class, "count/")
			}
			if what != string(corev1.ResourceRequestsStorage) && what != string(corev1.ResourcePersistentVolumeClaims) {
				continue
			}
			hard, used := quota.Status.Hard[name], quota.Status.Used[name]
			if spec != nil {
				total := resource.MustParse("1")
				if what == string(corev1.ResourceRequestsStorage) {
					total = spec.Resources.Requests.Storage().DeepCopy()
				}
				if total.Add(used); total.Cmp(hard) <= 0 || ofClass && class != ptr.Deref(spec.StorageClassName, "") {
					continue
				}
			}
			limits = append(limits,
				fmt.Sprintf("Quota %s limits %s to %s, of which %s is used", quota.Name, name, &hard, &used))
		}
	}
	return limits
}
