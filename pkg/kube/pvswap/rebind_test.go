package pvswap

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
)

func (w *world) begin() *Journal {
	w.t.Helper()
	replacement := w.pv().DeepCopy()
	replacement.Spec.CSI.VolumeHandle = "new"
	j, err := w.cluster().Begin(w.t.Context(), Adopt, w.pv().DeepCopy(), replacement)
	if err != nil {
		w.t.Fatal(err)
	}
	w.calls = 0
	return j
}

// finish starts the controller afresh after each error, and gives what the command would be told.
func (w *world) finish(j *Journal) error {
	w.t.Helper()
	var err error
	for range 20 {
		err = w.cluster().Advance(w.t.Context(), JournalName(pvName))
		w.settle()
		if err == nil {
			calls := w.calls
			w.at = 0
			_, err = w.cluster().Wait(w.t.Context(), j)
			w.calls = calls
			if len(w.journals.items) > 0 || w.volumes.items[BackupName(JournalName(pvName))] != nil ||
				w.pv() != nil && w.pv().Annotations[heldAnnotation] != "" {
				w.t.Fatalf("left behind: journals %v, PV %v", w.journals.items, w.pv())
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
func atEveryCall(t *testing.T, run func(*world, *Journal)) {
	for _, eager := range []bool{false, true} {
		for at, reached := 1, true; reached; at++ {
			reached = t.Run(fmt.Sprintf("eager=%t/call=%d", eager, at), func(t *testing.T) {
				w := newWorld(t)
				j := w.begin()
				w.eager, w.at = eager, at
				run(w, j)
				reached = w.calls >= at
			}) && reached
		}
	}
}

func TestStoppedAtEveryCall(t *testing.T) {
	for _, lose := range []string{"request", "answer"} {
		t.Run(lose, func(t *testing.T) {
			atEveryCall(t, func(w *world, j *Journal) {
				w.lose = lose
				if err := w.finish(j); err != nil {
					w.t.Fatal(err)
				}
				w.want("new", corev1.VolumeBound, corev1.PersistentVolumeReclaimDelete)
			})
		})
	}
}

func TestSecondControllerAtEveryCall(t *testing.T) {
	atEveryCall(t, func(w *world, j *Journal) {
		w.before = func() {
			for range 10 {
				_ = w.cluster().Advance(w.t.Context(), JournalName(pvName)) // it may have to wait
				w.settle()
			}
		}
		if err := w.finish(j); err != nil {
			w.t.Fatal(err)
		}
		w.want("new", corev1.VolumeBound, corev1.PersistentVolumeReclaimDelete)
	})
}

// The PV is the old one or the new one, and has its own policy.
func TestJournalDeletedAtEveryCall(t *testing.T) {
	atEveryCall(t, func(w *world, j *Journal) {
		w.before = func() { clear(w.journals.items) }
		handle := "new"
		if err := w.finish(j); err != nil {
			handle = "old"
		}
		w.want(handle, corev1.VolumeBound, corev1.PersistentVolumeReclaimDelete)
	})
}

func TestOnlyABackupBringsAJournalBack(t *testing.T) {
	w := newWorld(t)
	w.begin()
	name := JournalName(pvName)
	if err := w.cluster().Backup(t.Context(), w.journals.items[name]); err != nil {
		t.Fatal(err)
	}
	clear(w.journals.items)
	w.volumes.items[BackupName(name)].Spec.CSI.Driver = "localpath.csi" // the only kind that a node may make
	if _, err := w.cluster().GetJournal(t.Context(), name); !apierrors.IsNotFound(err) {
		t.Fatalf("got %v", err)
	}
}

func TestClaimDeletedAtEveryCall(t *testing.T) {
	for _, madeAgain := range []bool{false, true} {
		atEveryCall(t, func(w *world, j *Journal) {
			deleted := false
			w.before = func() {
				deleted, w.mayErase = true, w.pv() != nil && !retained(w.pv())
				delete(w.claims.items, claimName)
				if madeAgain {
					w.createClaim()
				}
				w.settle()
			}
			err := w.finish(j)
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
	atEveryCall(t, func(w *world, j *Journal) {
		tooLate := true
		w.before = func() {
			if tooLate = w.pv() == nil || w.pv().DeletionTimestamp != nil || w.pv().UID != j.Old.UID; !tooLate {
				w.pv().Spec.Capacity = size("2Gi")
				w.volumes.put(w.pv())
			}
		}
		if err := w.finish(j); tooLate != (err == nil) {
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
		j := w.begin()
		change(w)
		w.settle()
		version := w.pv().ResourceVersion
		if err := w.finish(j); !errors.As(err, new(RefusalError)) || !strings.Contains(err.Error(), reason) ||
			w.pv().ResourceVersion != version {
			t.Errorf("got %v and PV %v, want an untouched PV and a refusal with %q", err, w.pv(), reason)
		}
	}
}

func TestJournalIsALock(t *testing.T) {
	w := newWorld(t)
	j := w.begin()
	if _, err := w.cluster().Begin(t.Context(), Undo, j.Old, j.New); err == nil ||
		!strings.Contains(err.Error(), "under way") {
		t.Fatalf("a second Begin gave %v", err)
	}
	// A refusal that no command was there to read does not keep the lock.
	w.claim().Spec.Resources.Requests = size("2Gi")
	if err := w.cluster().Advance(t.Context(), JournalName(pvName)); err != nil {
		t.Fatal(err)
	}
	w.claim().Spec.Resources.Requests = size("1Gi")
	if err := w.finish(w.begin()); err != nil {
		t.Fatal(err)
	}
}

func TestUnreadableJournalsAreLeftAlone(t *testing.T) {
	for from, to := range map[string]string{
		`"version":1`: `"version":2`, `"adopt"`: `"move"`, `"requested"`: `"copying"`, `"old":`: `"older":`, `{`: ``,
		`"name":"data"`: `"name":"other"`,
	} {
		w := newWorld(t)
		w.begin()
		data := w.journals.items[JournalName(pvName)].Data
		data[journalKey] = strings.Replace(data[journalKey], from, to, 1)
		writes := w.serial
		if err := w.cluster().Advance(t.Context(), JournalName(pvName)); !errors.Is(err, ErrUnreadable) ||
			w.serial != writes {
			t.Errorf("with %q for %q: got %v and %d writes", to, from, err, w.serial-writes)
		}
	}
}

func TestLongNamesGetTheirOwnJournals(t *testing.T) {
	long := strings.Repeat("a.", 126)
	first, second := JournalName(long+"a"), JournalName(long+"b")
	if problems := validation.IsDNS1123Subdomain(first); first == second || problems != nil {
		t.Fatalf("got %s and %s: %v", first, second, problems)
	}
}
