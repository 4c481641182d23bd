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

func (e *explainer) statefulSets() []*appsv1.StatefulSet {
	sets, _ := list[*appsv1.StatefulSet](e, "StatefulSets", e.Kube.AppsV1().StatefulSets(e.namespace).List)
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

func (e *explainer) statefulSet(set *appsv1.StatefulSet) {
	pods, known := e.pods()
	for _, name := range replicaNames(set) {
		if pod := named(pods, name); pod != nil {
			e.pod(pod)
		} else if known {
			if !e.blocked() || set.Spec.PodManagementPolicy == appsv1.ParallelPodManagement {
				e.missingReplica(set, name)
			}
			return // the rest wait for this one, or share its fate
		}
	}
}

// missingReplica says why a set has not made a pod. It makes the pod's claims first.
func (e *explainer) missingReplica(set *appsv1.StatefulSet, pod string) {
	claims, known := e.claims()
	message := e.event(set, "FailedCreate")
	if !strings.Contains(message, pod+" ") {
		message = ""
	}
	for _, template := range set.Spec.VolumeClaimTemplates {
		name := template.Name + "-" + pod
		if known && named(claims, name) == nil && e.overQuota(name, template.Spec, message) {
			return
		}
	}
	if message == "" {
		e.waiting("StatefulSet %s has not made pod %s yet. It may wait for an earlier replica to be ready.",
			set.Name, pod)
		return
	}
	e.addFailure(PodMissing, "Its controller", message, "StatefulSet %s could not make pod %s.", set.Name, pod)
}

func (e *explainer) absentPod(name string) bool {
	for _, set := range e.statefulSets() {
		if slices.Contains(replicaNames(set), name) {
			e.statefulSet(set)
			return true
		}
	}
	return false
}

// absentClaim looks for whatever wants a claim of this name, or was left by one.
func (e *explainer) absentClaim(name string) bool {
	for _, pod := range e.users(name) {
		e.claimMissingFor(pod, name)
	}
	for _, set := range e.statefulSets() {
		for _, template := range set.Spec.VolumeClaimTemplates {
			if pod, fits := strings.CutPrefix(name, template.Name+"-"); fits &&
				slices.Contains(replicaNames(set), pod) {
				e.missingReplica(set, pod)
			}
		}
	}
	pvs, _ := e.pvs()
	for _, pv := range pvs {
		if pvinfo.Claim(pv) == (volume.Claim{Namespace: e.namespace, Name: name}) && pv.Spec.ClaimRef.UID != "" {
			e.unboundPV(pv)
		}
	}
	if e.blocked() || e.recoverable(name) {
		return true
	}
	// A claim that was refused when someone applied it leaves no trace but the quota.
	limits := e.quotaLimits(nil)
	return len(limits) > 0 && e.add(Finding{
		Reason: ClaimMissing, Cause: fmt.Sprintf("There is no claim %s. If it was applied, "+
			"a ResourceQuota may have refused it.", name), Details: limits,
		Remedy: "Apply it again, and read the answer. Ask for less, delete claims that are not needed, " +
			"or have the quota raised.",
	})
}

func (e *explainer) claimMissingFor(pod *corev1.Pod, name string) {
	for i, v := range pod.Spec.Volumes {
		if v.Ephemeral == nil || claimOf(pod, &pod.Spec.Volumes[i]) != name {
			continue
		}
		message := e.event(pod, "FailedBinding")
		if !e.overQuota(name, v.Ephemeral.VolumeClaimTemplate.Spec, message) {
			e.add(Finding{
				Reason: ClaimMissing, Cause: fmt.Sprintf("Claim %s has not been made for pod %s.", name, pod.Name),
				Details: quoted("Kubernetes", message),
				Remedy:  "It is tried again by itself.",
			})
		}
		return
	}
	if e.recoverable(name) {
		return
	}
	f := Finding{
		Reason: ClaimMissing, Cause: fmt.Sprintf("Pod %s mounts claim %s, which does not exist.", pod.Name, name),
		Details: e.quotaLimits(nil),
		Remedy:  "Create the claim, or correct its name in the pod.",
	}
	if len(f.Details) > 0 {
		f.Remedy += " If it was applied, a ResourceQuota may have refused it."
	}
	e.add(f)
}

// overQuota goes by the quotas as they are now, and by a controller's message only if they cannot be read.
func (e *explainer) overQuota(claim string, spec corev1.PersistentVolumeClaimSpec, message string) bool {
	details := e.quotaLimits(&spec)
	_, known := e.quotas()
	before, figures, exceeded := strings.Cut(message, "exceeded quota")
	if len(details) == 0 && (!known || spec.StorageClassName == nil) && exceeded && strings.Contains(before, claim) {
		details = quoted("Kubernetes", "exceeded quota"+figures)
	}
	return len(details) > 0 && e.add(Finding{
		Reason: QuotaExceeded, Cause: fmt.Sprintf("A ResourceQuota refuses claim %s, of %s.",
			claim, spec.Resources.Requests.Storage()), Details: details,
		Remedy:  "Delete claims that are not needed, or have the quota raised. The claim is then made by itself.",
		Command: e.kubectl("describe resourcequota"),
	})
}

func (e *explainer) quotas() ([]*corev1.ResourceQuota, bool) {
	return list[*corev1.ResourceQuota](e, "ResourceQuotas", e.Kube.CoreV1().ResourceQuotas(e.namespace).List)
}

// quotaLimits describes the namespace's limits on claims: those that a new claim would pass, or with none given, all.
func (e *explainer) quotaLimits(spec *corev1.PersistentVolumeClaimSpec) (limits []string) {
	quotas, _ := e.quotas()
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
				total.Add(used)
				if total.Cmp(hard) <= 0 || ofClass && class != ptr.Deref(spec.StorageClassName, "") {
					continue
				}
			}
			limits = append(limits,
				fmt.Sprintf("Quota %s limits %s to %s, of which %s is used", quota.Name, name, &hard, &used))
		}
	}
	return limits
}
