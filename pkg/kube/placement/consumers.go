package placement

import (
	"cmp"
	"encoding/json"
	"slices"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/storage/ephemeral"

	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// consumer is a pod that has claims, or one that a workload at rest would make.
type consumer struct {
	name      string         // as in "pod db-0"
	now       *corev1.Pod    // nil for a workload at rest
	next      *corev1.Pod    // as the scheduler would get it after a move
	claims    []volume.Claim // that outlast it
	ephemeral []volume.Claim
}

func (u *consumer) controller() string {
	if owner := metav1.GetControllerOf(u.now); owner != nil {
		return owner.Kind
	}
	return ""
}

func (s *planner) findConsumers() {
	sets, present := map[volume.Claim]*appsv1.StatefulSet{}, map[volume.Claim]bool{}
	for i := range s.StatefulSets {
		set := &s.StatefulSets[i]
		sets[volume.Claim{Namespace: set.Namespace, Name: set.Name}] = set
	}
	for i := range s.Pods {
		pod := &s.Pods[i]
		var set *appsv1.StatefulSet
		if owner := metav1.GetControllerOf(pod); owner != nil && owner.Kind == "StatefulSet" {
			set = sets[volume.Claim{Namespace: pod.Namespace, Name: owner.Name}]
		}
		// Other controllers replace a pod without waiting until it has gone.
		if !schedule.Finished(pod) && (pod.DeletionTimestamp == nil || set != nil) {
			present[volume.Claim{Namespace: pod.Namespace, Name: pod.Name}] = true
			s.addConsumer("pod "+pod.Name, pod, successor(pod, set))
		}
	}
	for i := range s.StatefulSets {
		for _, pod := range s.replicasWithClaims(&s.StatefulSets[i]) {
			if !present[volume.Claim{Namespace: pod.Namespace, Name: pod.Name}] {
				s.addConsumer("pod "+pod.Name, nil, pod)
			}
		}
	}
	for _, d := range s.Deployments {
		if d.Status.Replicas == 0 {
			s.addConsumer("a pod of Deployment "+d.Name, nil, fromTemplate(d.Namespace, d.Name, &d.Spec.Template))
		}
	}
	for _, job := range s.CronJobs {
		if len(job.Status.Active) == 0 {
			s.addConsumer("a pod of CronJob "+job.Name,
				nil, fromTemplate(job.Namespace, job.Name, &job.Spec.JobTemplate.Spec.Template))
		}
	}
}

func (s *planner) addConsumer(name string, now, next *corev1.Pod) {
	u := &consumer{name: name, now: now, next: next}
	for _, v := range next.Spec.Volumes {
		if v.PersistentVolumeClaim != nil {
			u.claims = append(u.claims, volume.Claim{
				Namespace: next.Namespace, Name: v.PersistentVolumeClaim.ClaimName,
			})
		} else if v.Ephemeral != nil && now != nil {
			u.ephemeral = append(u.ephemeral,
				volume.Claim{Namespace: next.Namespace, Name: ephemeral.VolumeClaimName(now, &v)})
		}
	}
	if len(u.claims) > 0 {
		s.consumers = append(s.consumers, u)
	}
}

// successor is the pod that would take this one's place.
func successor(pod *corev1.Pod, set *appsv1.StatefulSet) *corev1.Pod {
	next := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name, Labels: pod.Labels}, Spec: pod.Spec,
	}
	if set != nil && pod.Labels[appsv1.StatefulSetRevisionLabel] != set.Status.UpdateRevision && !partitioned(set) {
		next.Spec = set.Spec.Template.Spec
		next.Spec.Volumes = pod.Spec.Volumes
	} else if !authorSetNode(pod) {
		next.Spec.NodeName = ""
	}
	return next
}

func partitioned(set *appsv1.StatefulSet) bool {
	rolling := set.Spec.UpdateStrategy.RollingUpdate
	return rolling != nil && rolling.Partition != nil && *rolling.Partition > 0
}

// authorSetNode tells a nodeName that a pod was made with from the scheduler's: a binding has no field manager.
func authorSetNode(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.ManagedFields, func(entry metav1.ManagedFieldsEntry) bool {
		var fields struct {
			Spec struct {
				NodeName *struct{} `json:"f:nodeName"`
			} `json:"f:spec"`
		}
		return entry.FieldsV1 != nil && json.Unmarshal(entry.FieldsV1.GetRawBytes(), &fields) == nil &&
			fields.Spec.NodeName != nil
	})
}

func fromTemplate(namespace, name string, template *corev1.PodTemplateSpec) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, Labels: template.Labels}, Spec: template.Spec,
	}
}

// replicasWithClaims makes a StatefulSet's pod for each ordinal that has claims, whatever its count of replicas is.
func (s *planner) replicasWithClaims(set *appsv1.StatefulSet) (pods []*corev1.Pod) {
	if len(set.Spec.VolumeClaimTemplates) == 0 {
		if set.Status.Replicas > 0 {
			return nil
		}
		return []*corev1.Pod{fromTemplate(set.Namespace, set.Name+"-0", &set.Spec.Template)}
	}
	prefix := set.Spec.VolumeClaimTemplates[0].Name + "-" + set.Name + "-"
	for name := range s.claims {
		ordinal, found := strings.CutPrefix(name.Name, prefix)
		if !found || name.Namespace != set.Namespace {
			continue
		}
		if _, err := strconv.ParseUint(ordinal, 10, 31); err != nil {
			continue
		}
		pod := fromTemplate(set.Namespace, set.Name+"-"+ordinal, set.Spec.Template.DeepCopy())
		for _, template := range set.Spec.VolumeClaimTemplates {
			pod.Spec.Volumes = slices.DeleteFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
				return v.Name == template.Name
			})
			pod.Spec.Volumes = append(pod.Spec.Volumes,
				corev1.Volume{Name: template.Name, VolumeSource: corev1.VolumeSource{
					PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{
						ClaimName: template.Name + "-" + pod.Name,
					},
				}})
		}
		pods = append(pods, pod)
	}
	slices.SortFunc(pods, func(a, b *corev1.Pod) int { return cmp.Compare(a.Name, b.Name) })
	return pods
}

// podOf names the pod with which an ephemeral claim goes. It is empty for any other claim.
func podOf(claim *corev1.PersistentVolumeClaim) string {
	if claim != nil {
		if owner := metav1.GetControllerOf(claim); owner != nil && owner.Kind == "Pod" {
			return owner.Name
		}
	}
	return ""
}
