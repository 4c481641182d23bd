package moveplan

import (
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func TestClaimsThatPodsTieMoveTogether(t *testing.T) {
	w := newWorld(t)
	w.pod("one", "x", "y")
	w.pod("two", "y", "z")
	w.pod("done", "z", "alone").Status.Phase = corev1.PodSucceeded
	w.claim("far", "c", 1)
	w.pod("torn", "near", "far").Spec.NodeName = ""
	w.wants(toNode("b", "x", "z"), "planned a>b x y z", "[shop/one shop/two]")
	w.wants(toNode("a", "x"), "unchanged a>a x y z")
	w.wants(toNode("", "near"), "planned a>c near")
	w.wants(toNode("b", "near"), "planned c>b far; planned a>b near")
	w.wants(toNode("b", "none"), "error", `no claim "none"`)
	w.wants(toNode("d", "x"), "error", `no node "d"`)
}

func TestAStatefulSetAtRestKeepsItsClaimsTogetherAndItsReplicasApart(t *testing.T) {
	w := newWorld(t)
	set := &appsv1.StatefulSet{ObjectMeta: meta("db")}
	set.Spec.Template.Labels, set.Spec.Template.Spec.Affinity = map[string]string{"name": "db"}, avoids("db")
	for _, name := range []string{"data", "wal"} {
		set.Spec.VolumeClaimTemplates = append(set.Spec.VolumeClaimTemplates,
			corev1.PersistentVolumeClaim{ObjectMeta: meta(name)})
		w.claim(name+"-db-0", "a", 1)
		w.claim(name+"-db-1", "b", 1)
	}
	w.objects = append(w.objects, set)
	w.wants(toNode("", "wal-db-0"), "planned a>c data-db-0 wal-db-0")
	w.wants(toNode("b", "wal-db-0"), "planned a>b data-db-0 wal-db-0", "pod db-0 could not start on b", "anti-affinity")
}

func TestRefusals(t *testing.T) {
	for reason, change := range map[string]func(*world, *corev1.Pod){
		"pass --force":  func(_ *world, pod *corev1.Pod) { pod.OwnerReferences = nil },
		"DaemonSet":     func(_ *world, pod *corev1.Pod) { pod.OwnerReferences = ownedBy("DaemonSet", "d") },
		"cordoned":      func(w *world, _ *corev1.Pod) { w.nodes["b"].Spec.Unschedulable = true },
		"not ready":     func(w *world, _ *corev1.Pod) { w.nodes["b"].Status.Conditions = nil },
		"b: the driver": func(w *world, _ *corev1.Pod) { delete(w.room, "b") },
		"a must send":   func(w *world, _ *corev1.Pod) { delete(w.room, "a") },
		"no online":     func(w *world, _ *corev1.Pod) { w.held["a"].Volumes = nil },
		"is missing":    func(w *world, _ *corev1.Pod) { w.held["a"].Volumes[0].Problem = "its data is missing" },
		"another volume": func(w *world, _ *corev1.Pod) {
			w.held["b"].Volumes = []nodeapi.Volume{{Name: "pv-x"}}
		},
		"needs 60, and disk /disk has room for 59": func(w *world, _ *corev1.Pod) {
			w.room["b"], w.held["a"].Volumes[0].Backend = 59, volume.Image
		},
		"needs 60, and disk /disk has room for 58": func(w *world, _ *corev1.Pod) {
			w.room["b"], w.held["a"].Volumes[0].Unmeasured = 58, true
		},
		"nodeName is a": func(_ *world, pod *corev1.Pod) {
			pod.ManagedFields = []metav1.ManagedFieldsEntry{
				{FieldsV1: metav1.NewFieldsV1(`{"f:spec": {"f:nodeName": {}}}`)},
			}
		},
		"nodeSelector, host=a": func(w *world, pod *corev1.Pod) { // in the template from which it would be made again
			set := &appsv1.StatefulSet{
				ObjectMeta: meta("db"), Status: appsv1.StatefulSetStatus{Replicas: 1, UpdateRevision: "new"},
			}
			set.Spec.Template.Spec.NodeSelector = map[string]string{"host": "a"}
			w.objects, pod.OwnerReferences = append(w.objects, set), ownedBy("StatefulSet", "db")
		},
		"claim theirs cannot follow": func(w *world, _ *corev1.Pod) {
			_, pv := w.claim("theirs", "a", 1)
			pv.Spec.CSI.Driver = "other"
			w.pod("mixed", "x", "theirs")
		},
		"allowedTopologies": func(w *world, _ *corev1.Pod) {
			w.objects = append(w.objects, &storagev1.StorageClass{AllowedTopologies: []corev1.TopologySelectorTerm{{
				MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{{Key: "host", Values: []string{"a"}}},
			}}})
		},
	} {
		t.Run(reason, func(t *testing.T) {
			w := newWorld(t)
			change(w, w.pod("app", "x"))
			w.wants(toNode("b", "x"), "refused a>b x", reason)
		})
	}
}

func TestWhatDoesNotComeAlongIsTold(t *testing.T) {
	w := newWorld(t)
	pod := w.pod("app", "x")
	scratch, _ := w.claim("app-tmp", "a", 500)
	pod.OwnerReferences, scratch.OwnerReferences = nil, ownedBy("Pod", "app")
	pod.Spec.Volumes = append(pod.Spec.Volumes,
		corev1.Volume{Name: "tmp", VolumeSource: corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}})
	w.held["a"].Snapshots = []nodeapi.Volume{{Source: w.held["a"].Volumes[0].ID}}
	w.wants(placement.Request{From: "a", Force: true}, "planned a>b x",
		"nothing makes it again", "app-tmp is erased with pod app", "snapshots of shop/x (1) stay on a",
		"kubectl cordon a")
	w.wants(toNode("b", "app-tmp"), "error", "ephemeral")
}

func TestEmptyingANodeSumsRoom(t *testing.T) {
	w := newWorld(t)
	for name, used := range map[string]int64{"w": 80, "x": 70, "y": 50} {
		w.claim(name, "a", used)
	}
	_, released := w.claim("z", "a", 20)
	released.Spec.ClaimRef.UID, released.Status.Phase = "gone", corev1.VolumeReleased
	w.wants(placement.Request{From: "a"}, "planned a>b w; planned a>c x; planned a>b pv/pv-z; refused a> y",
		"b: shop/y needs 50, and disk /disk has room for 0 after the plan's other volumes", "c: shop/y needs 50")
	w.wants(placement.Request{From: "b"}, "")
}

func TestEmptyingANodeCountsOnThePodsThatGoFirst(t *testing.T) {
	w := newWorld(t)
	w.room["c"] = 10
	w.pod("follower", "f").Spec.Affinity = seeks("rival")
	w.pod("leader", "l")
	w.pod("rival", "r").Spec.Affinity = avoids("leader")
	w.wants(placement.Request{From: "a"}, "planned a>b l; planned a>c r; planned a>c f")
}

func TestAClosedNodeIsNeverChosen(t *testing.T) {
	w := newWorld(t)
	w.claim("x", "a", 1)
	w.nodes["b"].Spec.Unschedulable = true
	w.wants(toNode("", "x"), "planned a>c x")
	w.wants(toNode("b", "x"), "planned a>b x", "closed to new pods")
}

func TestAPlanFindsItsMoveAgain(t *testing.T) {
	w := newWorld(t)
	w.pod("app", "x", "y")
	step := w.wants(toNode("c", "x"), "planned a>c x y").Steps[0]
	name, err := w.cluster().Moves().Begin(t.Context(), step.Spec(0))
	if err == nil { // as while the pod stops
		err = w.cluster().Kube.CoreV1().PersistentVolumes().Delete(t.Context(), "pv-x", metav1.DeleteOptions{})
	}
	if err != nil {
		t.Fatal(err)
	}
	w.wants(toNode("c", "x"), "moving a>c x y")
	w.wants(toNode("", "y"), "moving a>c x y")
	w.wants(placement.Request{From: "a"}, "moving a>c x y")
	w.wants(toNode("b", "x"), "refused a>b x y", "--cancel "+name)
	w.wants(placement.Request{From: "c"}, "", name+" is bringing")

	copied := nodeapi.Volume{ID: volume.NewID(volume.NewDiskID(), "pv-x")}
	for _, v := range []nodeapi.Volume{w.held["a"].Volumes[0], copied} {
		if w.cluster().CheckUnowned(t.Context(), inventory.Record{Node: "c", Volume: v}) == nil {
			t.Errorf("%s counts as an orphan during its move", v.ID)
		}
	}
}

func TestARecheckRefusesWhatWasNotConfirmed(t *testing.T) {
	for want, change := range map[placement.State]func(*world){
		placement.Planned: func(*world) {},
		placement.Refused: func(w *world) { w.pod("late", "x", "y") },
		//nolint:errcheck // after three nodes and a claim
		placement.Unchanged: func(w *world) {
			w.objects[4].(*corev1.PersistentVolume).Spec.NodeAffinity = pvinfo.Affinity("b")
		},
	} {
		w := newWorld(t)
		w.pod("app", "x")
		step := w.wants(toNode("b", "x"), "planned a>b x").Steps[0]
		change(w)
		w.api = nil
		if err := Recheck(t.Context(), w.cluster(), step); err != nil || step.State != want {
			t.Errorf("the step is %+v (%v), want it %s", step, err, want)
		}
	}
}

func TestAVolumeOfAnUnfinishedCopyStays(t *testing.T) {
	w := newWorld(t)
	_, pv := w.claim("x", "a", 1)
	pv.Annotations = map[string]string{v1alpha1.CopyingAnnotation: "copy-1"}
	w.wants(placement.Request{From: "a"}, "refused a> x", "adopt --copy", "explain pv/pv-x")
}
