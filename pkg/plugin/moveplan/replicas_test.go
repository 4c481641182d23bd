package moveplan

import (
	"strconv"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Of three replicas, 0 has moved, 1 is next and 2 follows. Each is Ready (R), not Ready (n) or missing (-).
func TestAReplicaStopsOnlyBesideReadyOnes(t *testing.T) {
	set := &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "db", UID: "set"},
		Spec:       appsv1.StatefulSetSpec{Replicas: new(int32(3))},
	}
	var left []*placement.Step
	for _, claim := range []string{"1", "2"} {
		moving := placement.Volume{Claim: volume.Claim{Namespace: "shop", Name: claim}}
		left = append(left, &placement.Step{State: placement.Planned, Volumes: []placement.Volume{moving}})
	}
	for states, want := range map[string]string{
		"RRR": "", "RRn": "", "nnR": "",
		"nRR": "pod shop/0 to be Ready", "-RR": "StatefulSet shop/db to have all its pods",
	} {
		var pods []corev1.Pod
		for i, state := range states {
			pod := corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: strconv.Itoa(i)}}
			claim := &corev1.PersistentVolumeClaimVolumeSource{ClaimName: pod.Name}
			pod.Spec.Volumes = []corev1.Volume{{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: claim}}}
			if state != '-' {
				pod.OwnerReferences = []metav1.OwnerReference{{UID: set.UID, Controller: new(true)}}
			}
			if state == 'R' {
				pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
			}
			pods = append(pods, pod)
		}
		if got := unreadyReplica(set, pods, left); got != want {
			t.Errorf("with %s it waits for %q, want %q", states, got, want)
		}
	}
}
