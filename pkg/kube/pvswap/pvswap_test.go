package pvswap

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

func (w *world) begin() *Replacement {
	w.t.Helper()
	replacement := w.pv().DeepCopy()
	replacement.Spec.CSI.VolumeHandle = "new"
	r, err := w.cluster().Begin(w.t.Context(), v1alpha1.OperationAdopt, w.pv().DeepCopy(), replacement)
	if err != nil {
		w.t.Fatal(err)
	}
	w.calls = 0
	return r
}

// finish starts the controller afresh after each error, and gives what the command would be told.
func (w *world) finish(r *Replacement) error {
	w.t.Helper()
	var err error
	for range 20 {
		err = w.cluster().Advance(w.t.Context(), pvName)
		w.settle()
		if err == nil {
			calls := w.calls
			w.at = 0
			_, err = w.cluster().Wait(w.t.Context(), r)
			w.calls = calls
			if len(w.replacements.items) > 0 ||
				w.pv() != nil && w.pv().Annotations[v1alpha1.RetainedForAnnotation] != "" {
				w.t.Fatalf("left behind: replacements %v, PV %v", w.replacements.items, w.pv())
			}
			return err
		}
	}
	w.t.Fatalf("it never finished: %v", err)
	return nil
}

func (w *world) want(handle string, phase corev1.PersistentVolumePhase, policy corev1.PersistentVolumeReclaimPolicy) {
	w.t.Helper()
	pv := w.pv()
	if pv == nil || pv.DeletionTimestamp != nil || pv.Spec.CSI.VolumeHandle != handle || pv.Status.Phase != phase ||
		pv.Spec.PersistentVolumeReclaimPolicy != policy {
		w.t.Fatalf("got PV %v, want the %s one, %s and %s", pv, handle, phase, policy)
	}
	if phase == corev1.VolumeBound && w.claim().Status.Phase != corev1.ClaimBound {
		w.t.Fatalf("the claim is %s", w.claim().Status.Phase)
	}
}

// atEveryCall raises the call's number until a run ends before it.
func atEveryCall(t *testing.T, run func(*world, *Replacement)) {
	for _, eager := range []bool{false, true} {
		for at, reached := 1, true; reached; at++ {
			reached = t.Run(fmt.Sprintf("eager=%t/call=%d", eager, at), func(t *testing.T) {
				w := newWorld(t)
				r := w.begin()
				w.eager, w.at = eager, at
				run(w, r)
				reached = w.calls >= at
			}) && reached
		}
	}
}

func TestStoppedAtEveryCall(t *testing.T) {
	for _, lose := range []string{"request", "answer"} {
		t.Run(lose, func(t *testing.T) {
			atEveryCall(t, func(w *world, r *Replacement) {
				w.lose = lose
				if err := w.finish(r); err != nil {
					w.t.Fatal(err)
				}
				w.want("new", corev1.VolumeBound, corev1.PersistentVolumeReclaimDelete)
			})
		})
	}
}

func TestSecondControllerAtEveryCall(t *testing.T) {
	atEveryCall(t, func(w *world, r *Replacement) {
		w.before = func() {
			for range 10 {
				_ = w.cluster().Advance(w.t.Context(), pvName) // it may have to wait
				w.settle()
			}
		}
		if err := w.finish(r); err != nil {
			w.t.Fatal(err)
		}
		w.want("new", corev1.VolumeBound, corev1.PersistentVolumeReclaimDelete)
	})
}

// The PV is the old one or the new one, and has its own policy.
func TestReplacementDeletedAtEveryCall(t *testing.T) {
	atEveryCall(t, func(w *world, r *Replacement) {
		w.before = func() {
			if r := w.replacements.items[pvName]; r != nil {
				r.DeletionTimestamp = new(metav1.Now())
				w.replacements.put(r)
			}
		}
		handle := "new"
		if err := w.finish(r); err != nil {
			handle = "old"
		}
		w.want(handle, corev1.VolumeBound, corev1.PersistentVolumeReclaimDelete)
	})
}

func TestClaimDeletedAtEveryCall(t *testing.T) {
	for _, madeAgain := range []bool{false, true} {
		atEveryCall(t, func(w *world, r *Replacement) {
			deleted := false
			w.before = func() {
				deleted, w.mayErase = true, w.pv() != nil && !retained(w.pv())
				delete(w.claims.items, claimName)
				if madeAgain {
					w.createClaim()
				}
				w.settle()
			}
			err := w.finish(r)
			switch {
			case !deleted || w.mayErase:
			case errors.As(err, new(RefusalError)):
				w.want("old", corev1.VolumeReleased, corev1.PersistentVolumeReclaimRetain)
			case err == nil:
				w.want("new", corev1.VolumeReleased, corev1.PersistentVolumeReclaimRetain)
			default:
				w.t.Fatal(err)
			}
		})
	}
}

func TestGrowthAtEveryCall(t *testing.T) {
	atEveryCall(t, func(w *world, r *Replacement) {
		tooLate := true
		w.before = func() {
			if tooLate = w.pv() == nil || w.pv().DeletionTimestamp != nil || w.pv().UID != r.Spec.Old.UID; !tooLate {
				w.pv().Spec.Capacity = size("2Gi")
				w.volumes.put(w.pv())
			}
		}
		if err := w.finish(r); tooLate != (err == nil) {
			w.t.Fatalf("got %v, want a refusal only if the old PV grew", err)
		}
		w.want(map[bool]string{true: "new", false: "old"}[tooLate], corev1.VolumeBound,
			corev1.PersistentVolumeReclaimDelete)
	})
}

func TestPVsWithNoClaim(t *testing.T) {
	w := newWorld(t)
	w.pv().Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	delete(w.claims.items, claimName)
	w.settle()
	if err := w.finish(w.begin()); err != nil {
		t.Fatal(err)
	}
	w.want("new", corev1.VolumeReleased, corev1.PersistentVolumeReclaimRetain)

	w = newWorld(t)
	w.pv().Spec.ClaimRef = nil
	delete(w.claims.items, claimName)
	w.settle()
	if err := w.finish(w.begin()); err != nil {
		t.Fatal(err)
	}
	w.want("new", corev1.VolumeAvailable, corev1.PersistentVolumeReclaimDelete)
}

func TestRefusalsLeaveThePVAlone(t *testing.T) {
	for reason, change := range map[string]func(*world){
		"claim is growing":       func(w *world) { w.claim().Spec.Resources.Requests = size("2Gi") },
		"takes a pod":            func(w *world) { w.claim().Status.Capacity = size("512Mi") },
		"claim is being deleted": func(w *world) { w.claim().DeletionTimestamp = new(metav1.Now()) },
		"PV is being deleted":    func(w *world) { w.pv().DeletionTimestamp = new(metav1.Now()) },
		"finalizer backup/hold":  func(w *world) { w.pv().Finalizers = append(w.pv().Finalizers, "backup/hold") },
		"PV changed": func(w *world) {
			w.pv().Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
		},
		"PV was deleted": func(w *world) { w.pv().UID = "another" },
	} {
		w := newWorld(t)
		r := w.begin()
		change(w)
		w.settle()
		version := w.pv().ResourceVersion
		if err := w.finish(r); !errors.As(err, new(RefusalError)) || !strings.Contains(err.Error(), reason) ||
			w.pv().ResourceVersion != version {
			t.Errorf("got %v and PV %v, want an untouched PV and a refusal with %q", err, w.pv(), reason)
		}
	}
}

func TestAReplacementIsALock(t *testing.T) {
	w := newWorld(t)
	r := w.begin()
	if _, err := w.cluster().Begin(t.Context(), v1alpha1.OperationUndo, r.Spec.Old, r.Spec.New); err == nil ||
		!strings.Contains(err.Error(), "under way") {
		t.Fatalf("a second Begin gave %v", err)
	}
	// A refusal that no command was there to read does not keep the lock.
	w.claim().Spec.Resources.Requests = size("2Gi")
	if err := w.cluster().Advance(t.Context(), pvName); err != nil {
		t.Fatal(err)
	}
	w.claim().Spec.Resources.Requests = size("1Gi")
	if err := w.finish(w.begin()); err != nil {
		t.Fatal(err)
	}
}

func TestUnreadableReplacementsAreLeftAlone(t *testing.T) {
	for name, spoil := range map[string]func(*Replacement){
		"a later operation": func(r *Replacement) { r.Spec.Operation = "failover" },
		"a later phase":     func(r *Replacement) { r.Status.Phase = "Copying" },
		"no old PV":         func(r *Replacement) { r.Spec.Old = nil },
		"another PV":        func(r *Replacement) { r.Spec.Old.Name, r.Spec.New.Name = "other", "other" },
		"another claim":     func(r *Replacement) { r.Spec.New.Spec.ClaimRef.Name = "other" },
	} {
		w := newWorld(t)
		w.begin()
		spoil(w.replacements.items[pvName])
		writes := w.serial
		if err := w.cluster().Advance(t.Context(), pvName); !errors.Is(err, ErrUnreadable) || w.serial != writes {
			t.Errorf("with %s: got %v and %d writes", name, err, w.serial-writes)
		}
	}
}

func TestADamagedReplacementThatHasChangedItsPVIsNotPassedOver(t *testing.T) {
	w := newWorld(t)
	w.begin()
	r := w.replacements.items[pvName]
	r.Spec.Old, r.Finalizers = &corev1.PersistentVolume{}, []string{v1alpha1.InProgressFinalizer}
	_, listed := New(kubetest.NewServer(t, r).Client, "ours").Active(t.Context())
	_, locked := w.cluster().Locked(t.Context(), "", pvName)
	for _, err := range []error{listed, locked} {
		if err == nil || !strings.Contains(err.Error(), "half done and damaged") {
			t.Errorf("got %v", err)
		}
	}
}
