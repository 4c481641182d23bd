package records

import (
	"maps"
	"net/http"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/node/lookup"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

// kept is a node with one volume and a Keeper, whose API server has the PV, the claim and the Node.
type kept struct {
	t      *testing.T
	now    time.Time
	volume engine.Volume
	pv     corev1.PersistentVolume
	keeper *Keeper
	claim  corev1.PersistentVolumeClaim
	node   corev1.Node
	noPV   bool
	reads  int

	membership         string
	unconfirmed, wiped bool
}

var shopData = volume.Claim{Namespace: "shop", Name: "data"}

func newKept(t *testing.T) *kept {
	k := &kept{t: t, now: time.Now()}
	k.volume.Volume = &volume.Volume{ID: "id", Name: "pv", Size: 1000, Backend: volume.Dir}
	k.pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: volume.DriverName, VolumeHandle: "id"}
	k.pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: "shop", Name: "data", UID: "claim-uid"}
	k.pv.Status.Phase = corev1.VolumeBound
	k.claim.UID, k.claim.Labels, k.node.UID = "claim-uid", map[string]string{"app": "db"}, "first"
	k.pv.Spec.StorageClassName, k.pv.Spec.AccessModes = "fast",
		[]corev1.PersistentVolumeAccessMode{corev1.ReadWriteOncePod}
	k.pv.Spec.NodeAffinity = pvinfo.Affinity("node1")
	api := http.NewServeMux()
	api.HandleFunc("GET /api/v1/persistentvolumes/pv", func(w http.ResponseWriter, r *http.Request) {
		if k.reads++; k.noPV {
			http.NotFound(w, r)
		} else {
			kubetest.Object(&k.pv)(w, r)
		}
	})
	api.Handle("GET /api/v1/namespaces/shop/persistentvolumeclaims/{name}", kubetest.Object(&k.claim))
	api.Handle("GET /api/v1/nodes/node1", kubetest.Object(&k.node))
	k.keeper = NewKeeper(lookup.Cluster{Client: kubetest.Client(t, api), Node: "node1"}, k)
	return k
}

func (k *kept) Bind(_ volume.ID, claim volume.Claim, binding *volume.Binding) error {
	if v := *k.volume.Volume; v.Claim != claim || !reflect.DeepEqual(v.Binding, binding) {
		v.Claim, v.Binding = claim, binding
		k.volume.Volume = &v
	}
	return nil
}

func (k *kept) List() []engine.Volume       { return []engine.Volume{k.volume} }
func (k *kept) NewVolumes() []engine.Volume { return k.List() }
func (k *kept) ClearNew(volume.ID) error    { k.unconfirmed = false; return nil }
func (k *kept) DeleteIfNew(volume.ID) error { k.wiped = k.unconfirmed; return nil }

func (k *kept) SetMembership(membership string) error {
	k.unconfirmed, k.membership = k.unconfirmed && membership == k.membership, membership
	return nil
}

// after lets time pass, in which no orphan may be counted.
func (k *kept) after(span time.Duration) {
	k.t.Helper()
	k.afterWithOrphans(span, 0)
}

func (k *kept) afterWithOrphans(span time.Duration, want int) {
	k.t.Helper()
	for end := k.now.Add(span); k.now.Before(end); k.now = k.now.Add(pollInterval) {
		k.keeper.poll(k.t.Context(), k.now)
		if count, settled := k.keeper.Orphans(); count != want || count > 0 && !settled {
			k.t.Fatalf("got %d orphans, settled %v, want %d", count, settled, want)
		}
	}
}

func TestARecordFollowsItsClaim(t *testing.T) {
	k := newKept(t)
	k.after(time.Minute)
	want := &volume.Binding{
		Class: "fast", AccessModes: []string{"ReadWriteOncePod"}, Labels: map[string]string{"app": "db"},
	}
	if v := k.volume; v.Claim.String() != "shop/data" || !reflect.DeepEqual(v.Binding, want) {
		t.Fatalf("got %v and %+v", v.Claim, v.Binding)
	}
	k.pv.Spec.ClaimRef.Name = "by-hand"
	k.claim.OwnerReferences = []metav1.OwnerReference{{Kind: "Pod", Controller: new(true)}}
	k.after(maxSyncInterval)
	if v := k.volume; v.Claim.Name != "by-hand" || !v.Binding.Ephemeral || k.reads > 4 {
		t.Errorf("got %v and %+v, after %d reads", v.Claim, v.Binding, k.reads)
	}
}

func TestAChangeReachesTheRecordAtTheNextPoll(t *testing.T) {
	k := newKept(t)
	k.keeper.watch.pvsListed([]*corev1.PersistentVolume{&k.pv})
	k.after(time.Minute)
	k.claim.Namespace, k.claim.Name = "shop", "data"
	k.claim.Annotations = map[string]string{
		"owner": "alice", pvinfo.SelectedNode: "node1", volume.StartEmpty: "true",
		"long": strings.Repeat("x", maxAnnotationBytes),
	}
	k.keeper.watch.claimChanged(&k.claim, false)
	if k.after(pollInterval); !maps.Equal(k.volume.Binding.Annotations, map[string]string{"owner": "alice"}) {
		t.Errorf("got the annotations %.100v", k.volume.Binding.Annotations)
	}
	k.pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	k.keeper.watch.pvChanged(&k.pv, false)
	if k.after(pollInterval); k.volume.Binding.ReclaimPolicy != "Retain" {
		t.Errorf("got %+v", k.volume.Binding)
	}
}

func TestNoNumberOfAnnotationsCrowdsOutASchedule(t *testing.T) {
	const key = volume.DriverName + "/backup"
	var claim corev1.PersistentVolumeClaim
	claim.Annotations = map[string]string{key: "@daily"}
	for i := range maxAnnotationBytes / 2 {
		claim.Annotations[strconv.Itoa(i)] = ""
	}
	if lasting := LastingAnnotations(&claim); lasting[key] != "@daily" || len(lasting) == len(claim.Annotations) {
		t.Errorf("%d are left, and the schedule is %q", len(lasting), lasting[key])
	}
}

func TestOnlyAClaimThatWasSeenToGoCountsAsDeleted(t *testing.T) {
	for phase, want := range map[corev1.PersistentVolumePhase]bool{
		corev1.VolumeReleased: true, corev1.VolumeBound: false,
	} {
		k := newKept(t)
		k.keeper.watch.pvsListed([]*corev1.PersistentVolume{&k.pv})
		k.after(time.Minute)
		k.pv.Status.Phase, k.noPV = phase, true
		k.keeper.watch.pvChanged(&k.pv, true)
		if k.after(pollInterval); k.volume.Binding.Released != want || k.volume.Binding.Labels["app"] != "db" {
			t.Errorf("a PV that went while %s left %+v", phase, k.volume.Binding)
		}
	}
}

func TestARecordFollowsAPVOfAnotherName(t *testing.T) {
	k := newKept(t)
	k.volume.Name, k.pv.Name = "first", "pv"
	k.keeper.watch.pvsListed([]*corev1.PersistentVolume{&k.pv})
	if k.after(time.Minute); k.volume.Claim != shopData {
		t.Errorf("got claim %v", k.volume.Claim)
	}
}

func TestDataThatNoPVLeadsToIsReportedOnce(t *testing.T) {
	for name, strand := range map[string]func(*kept){
		"no PV":        func(k *kept) { k.noPV = true },
		"another copy": func(k *kept) { k.pv.Spec.CSI.VolumeHandle = "other" },
		"another node": func(k *kept) { k.pv.Spec.NodeAffinity = pvinfo.Affinity("node2") },
	} {
		t.Run(name, func(t *testing.T) {
			k := newKept(t)
			strand(k)
			k.after(orphanDelay)
			k.afterWithOrphans(3*time.Hour, 1)
			if k.volume.Binding != nil {
				t.Errorf("it took %+v from a PV that is not its own", k.volume.Binding)
			}
		})
	}
}

func TestAVolumeWhosePVIsBeingReplacedIsNoOrphan(t *testing.T) {
	k := newKept(t)
	k.noPV, k.volume.Claim, k.claim.Spec.VolumeName = true, volume.Claim{Namespace: "shop", Name: "data"}, "pv"
	k.after(time.Hour)
}

func TestANewVolumeIsAbandonedOnlyInTheClusterThatMadeIt(t *testing.T) {
	for name, change := range map[string]func(*corev1.Node){
		"same":      func(*corev1.Node) {},
		"rebuilt":   func(n *corev1.Node) { n.UID = "second" },
		"forgotten": func(n *corev1.Node) { n.Annotations = map[string]string{v1alpha1.ForgottenAnnotation: "now"} },
	} {
		k := newKept(t)
		k.membership, k.unconfirmed, k.noPV = "first", true, true
		change(&k.node)
		err := checkNew(t.Context(), k.keeper.cluster, k, k.volume.Volume)
		if err != nil || k.wiped != (name == "same") {
			t.Errorf("%s: erased is %v, with error %v", name, k.wiped, err)
		}
	}
}
