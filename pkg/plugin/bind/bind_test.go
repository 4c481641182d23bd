package bind

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

var (
	data           = volume.Claim{Namespace: "shop", Name: "data"}
	pvResource     = corev1.SchemeGroupVersion.WithResource("persistentvolumes")
	claimResource  = corev1.SchemeGroupVersion.WithResource("persistentvolumeclaims")
	errInterrupted = errors.New("interrupted")
)

// fixture is node a with one volume, and an API server with as much of Kubernetes' binder as a plan waits for.
type fixture struct {
	*fake.Clientset
	t        *testing.T
	record   nodeapi.Volume
	trashed  bool
	diverged bool
	assigned string
	writes   int
	failAt   int  // the write that fails, counted from 1
	asleep   bool // the binder leaves a claim alone until that is annotated
}

func newFixture(t *testing.T, objects ...runtime.Object) *fixture {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "a", Labels: map[string]string{volume.TopologyKey: "a"}}}
	f := &fixture{t: t, Clientset: fake.NewSimpleClientset(append(objects, node, newClass("standard"))...)}
	f.record = nodeapi.Volume{
		ID: volume.NewID(volume.NewDiskID(), "pv"), Name: "pv", Claim: data, Path: "/disk/pv", Size: 1 << 20,
		Backend: volume.Dir,
	}
	f.PrependReactor("*", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		f.runBinder()
		if create, is := action.(clienttesting.CreateActionImpl); is {
			if len(create.CreateOptions.DryRun) > 0 {
				return true, create.Object, nil
			}
			if claim, is := create.Object.(*corev1.PersistentVolumeClaim); is {
				claim.UID = "new"
			}
		}
		if verb := action.GetVerb(); verb == "create" || verb == "update" {
			err := f.write()
			return err != nil, nil, err
		}
		return false, nil, nil
	})
	return f
}

func newClass(name string, parameters ...string) *storagev1.StorageClass {
	class := &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: name}, Provisioner: volume.DriverName}
	if len(parameters) > 0 {
		class.Parameters = map[string]string{parameters[0]: parameters[1]}
	}
	return class
}

func newClaim() *corev1.PersistentVolumeClaim {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "data", UID: "new"}}
	claim.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
	claim.Spec.Resources.Requests, claim.Status.Phase = storage(1<<20), corev1.ClaimPending
	return claim
}

// releasedPV is what the deleted claim shop/old has left.
func (f *fixture) releasedPV() *corev1.PersistentVolume {
	pv := newPV(inventory.Record{Node: "a", Volume: f.record})
	pv.UID, pv.Status.Phase = "pv-uid", corev1.VolumeReleased
	pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: "shop", Name: "old", UID: "old"}
	return pv
}

func (f *fixture) write() error {
	f.writes++
	if f.writes == f.failAt {
		return errInterrupted
	}
	return nil
}

func (f *fixture) stored() (pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) {
	object, _ := f.Tracker().Get(pvResource, "", "pv")
	pv, _ = object.(*corev1.PersistentVolume)
	object, _ = f.Tracker().Get(claimResource, data.Namespace, data.Name)
	claim, _ = object.(*corev1.PersistentVolumeClaim)
	return pv, claim
}

// runBinder also checks, before every request, that Kubernetes has no leave to erase the data.
func (f *fixture) runBinder() {
	pv, claim := f.stored()
	if pv == nil || pv.Status.Phase == corev1.VolumeBound || pvinfo.Claim(pv) != data {
		return
	}
	if policy := pv.Spec.PersistentVolumeReclaimPolicy; policy != corev1.PersistentVolumeReclaimRetain {
		f.t.Errorf("the PV has policy %s before it is Bound", policy)
	}
	pv.Status.Phase = corev1.VolumeAvailable
	if claim != nil && claim.Spec.VolumeName == "pv" &&
		(!f.asleep || claim.Annotations[v1alpha1.ReboundToAnnotation] != "") {
		pv.Spec.ClaimRef.UID, pv.Status.Phase, claim.Status.Phase = claim.UID, corev1.VolumeBound, corev1.ClaimBound
		testenv.Must(f.t, f.Tracker().Update(claimResource, claim, claim.Namespace))
	}
	testenv.Must(f.t, f.Tracker().Update(pvResource, pv, ""))
}

func (*fixture) Drivers(context.Context) (map[string]*corev1.Pod, error) { return nil, nil }

func (f *fixture) Run(_ context.Context, _ string, _, answer any, args ...string) error {
	var said any
	switch command := args[0]; {
	case command == "trash" && f.trashed:
		said = []nodeapi.Trashed{{Volume: f.record, Spare: f.diverged, Diverged: f.diverged}}
	case command == "volumes" && !f.trashed:
		said = nodeapi.Inventory{Volumes: []nodeapi.Volume{f.record}}
	case command == "restore":
		f.trashed, said = false, f.record
		if err := f.write(); err != nil { // the answer is lost
			return err
		}
	case command == "assign":
		err := f.write()
		if err == nil {
			f.assigned = args[2]
		}
		return err
	}
	text, err := json.Marshal(said)
	return errors.Join(err, json.Unmarshal(text, answer))
}

func (f *fixture) cluster() inventory.Cluster {
	return inventory.Cluster{Kube: f, API: kubetest.NewServer(f.t).Client, Nodes: f, Timeout: time.Minute}
}

// apply runs on a fake clock.
func (f *fixture) apply(p *Plan, planErr error) (err error) {
	f.t.Helper()
	testenv.Must(f.t, planErr)
	synctest.Test(f.t, func(t *testing.T) { err = p.Apply(t.Context()) })
	return err
}

func (f *fixture) checkBound(policy corev1.PersistentVolumeReclaimPolicy) {
	f.t.Helper()
	pv, claim := f.stored()
	if claim.Status.Phase != corev1.ClaimBound || pv.Spec.ClaimRef.UID != claim.UID || f.assigned != data.String() ||
		pv.Spec.PersistentVolumeReclaimPolicy != policy || pv.Annotations[v1alpha1.PendingPolicyAnnotation] != "" {
		f.t.Errorf("after a failure of write %d: PV %+v, claim %+v, the node has %q", f.failAt, pv, claim, f.assigned)
	}
}

func TestARestoreThatIsInterruptedAnywhereIsFinishedByASecondRun(t *testing.T) {
	for failAt := 1; ; failAt++ {
		f := newFixture(t)
		f.trashed, f.failAt = true, failAt
		request := Restore{Namespace: "shop", Name: "data"}
		err := f.apply(PlanRestore(t.Context(), f.cluster(), request))
		if err == nil {
			f.checkBound(corev1.PersistentVolumeReclaimDelete)
			if failAt != 6 { // restore, PV, claim, policy, assign
				t.Errorf("it took %d writes", failAt-1)
			}
			return
		}
		if !errors.Is(err, errInterrupted) {
			t.Fatal(err)
		}
		policy := corev1.PersistentVolumeReclaimDelete
		if pv, _ := f.stored(); pv == nil { // it now looks like an orphan, which may have been under Retain
			policy = corev1.PersistentVolumeReclaimRetain
		}
		testenv.Must(t, f.apply(PlanRestore(t.Context(), f.cluster(), request)))
		f.checkBound(policy)
	}
}

func TestARebindToAPendingClaimThatIsInterruptedAnywhereIsFinishedByASecondRun(t *testing.T) {
	for failAt := 1; failAt <= 5; failAt++ { // reserve, volumeName, annotate, policy, assign
		f := newFixture(t, newClaim())
		f.failAt, f.asleep = failAt, true
		testenv.Must(t, f.Tracker().Add(f.releasedPV()))
		if err := f.apply(PlanRebind(t.Context(), f.cluster(), "pv", data)); !errors.Is(err, errInterrupted) {
			t.Fatalf("write %d: got %v", failAt, err)
		}
		testenv.Must(t, f.apply(PlanRebind(t.Context(), f.cluster(), "pv", data)))
		f.checkBound(corev1.PersistentVolumeReclaimRetain)
	}
}

func TestWhatAFailoverLeftIsRestoredBesideThePVOfItsName(t *testing.T) {
	f := newFixture(t)
	f.trashed, f.diverged = true, true
	successor := f.record
	successor.ID = volume.NewID(volume.NewDiskID(), "pv")
	testenv.Must(t, f.Tracker().Add(newPV(inventory.Record{Node: "b", Volume: successor})))
	request := Restore{Namespace: "shop", Name: "data"}
	if _, err := PlanRestore(t.Context(), f.cluster(), request); err == nil ||
		!strings.Contains(err.Error(), string(f.record.ID)+" data-old") {
		t.Errorf("with no new name: %v", err)
	}
	request.To.Name = "data-old"
	p, err := PlanRestore(t.Context(), f.cluster(), request)
	testenv.Must(t, err)
	if !strings.HasPrefix(p.Volume, "pv-") || p.pv.Spec.CSI.VolumeHandle != string(f.record.ID) {
		t.Errorf("got PV %+v", p.pv)
	}
}

func TestWhatARebindRefuses(t *testing.T) {
	type objects struct {
		*fixture
		pv    *corev1.PersistentVolume
		claim *corev1.PersistentVolumeClaim
	}
	for want, change := range map[string]func(objects){
		"is not a volume of":     func(o objects) { o.pv.Spec.CSI.Driver = "other" },
		"PV pv is being deleted": func(o objects) { o.pv.DeletionTimestamp = new(metav1.Now()) },
		"is reserved for claim":  func(o objects) { o.pv.Spec.ClaimRef.UID = "" },
		"is bound to claim":      func(o objects) { o.claim.Name, o.claim.UID = "old", "old" },
		"may be erased":          func(o objects) { o.pv.Spec.PersistentVolumeReclaimPolicy = "Delete" },
		"is not in the cluster":  func(o objects) { o.pv.Spec.NodeAffinity = pvinfo.Affinity("gone") },
		"does not have the data": func(o objects) { o.record.Problem = "its disk is offline" },
		"already has PV other":   func(o objects) { o.claim.Spec.VolumeName = "other" },
		"is Lost":                func(o objects) { o.claim.Status.Phase = corev1.ClaimLost },
		"asks for 2Mi":           func(o objects) { o.claim.Spec.Resources.Requests = storage(2 << 20) },
		"volumeMode":             func(o objects) { o.claim.Spec.VolumeMode = new(corev1.PersistentVolumeBlock) },
		"for [ReadWriteMany]":    func(o objects) { o.claim.Spec.AccessModes[0] = corev1.ReadWriteMany },
	} {
		f := newFixture(t)
		o := objects{f, f.releasedPV(), newClaim()}
		change(o)
		testenv.Must(t, errors.Join(f.Tracker().Add(o.pv), f.Tracker().Add(o.claim)))
		_, err := PlanRebind(t.Context(), f.cluster(), "pv", data)
		if !strings.Contains(fmt.Sprint(err), want) || f.writes > 0 {
			t.Errorf("got %v after %d writes, want %q", err, f.writes, want)
		}
	}
}

func TestAClaimThatGetsAnotherVolumeAfterThePlanIsLeftAlone(t *testing.T) {
	f := newFixture(t)
	testenv.Must(t, f.Tracker().Add(f.releasedPV()))
	p, err := PlanRebind(t.Context(), f.cluster(), "pv", data)
	claim := newClaim()
	claim.Spec.VolumeName = "other"
	testenv.Must(t, f.Tracker().Add(claim))
	if err := f.apply(p, err); !errors.As(err, new(*MismatchError)) || f.writes > 0 {
		t.Errorf("got %v after %d writes", err, f.writes)
	}
}

func TestTheLikeliestClassKeepsDataAsLongAsTheTrashDid(t *testing.T) {
	classes := []storagev1.StorageClass{
		*newClass("plain"), *newClass("hour", "keepDeletedFor", "1h"), *newClass("broken", "keepDeletedFor", "x"),
		*newClass("archive", "archiveOnDelete", "true"),
	}
	for kept, want := range map[time.Duration]string{time.Hour: "hour", 0: "archive"} {
		if got := likeliestClass(classes, nodeapi.Volume{Backend: volume.Dir}, kept); got != want {
			t.Errorf("kept for %v: got %s, want %s", kept, got, want)
		}
	}
	if Score(true, false, false) <= Score(false, true, true) {
		t.Error("the first criterion does not outweigh the rest")
	}
}

func TestAWritableModeComesFirst(t *testing.T) {
	type modes = []corev1.PersistentVolumeAccessMode
	got := writersFirst(modes{corev1.ReadOnlyMany, corev1.ReadWriteOnce})
	if !slices.Equal(got, modes{corev1.ReadWriteOnce, corev1.ReadOnlyMany}) {
		t.Errorf("got %v", got)
	}
}
