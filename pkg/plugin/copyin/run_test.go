package copyin

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/soak"
)

func wantError(t *testing.T, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Fatalf("got %v, want %q", err, words)
	}
}

// A faulty command goes wrong at one write. It reports whether it came so far.
type faulty func(w *world, at int, request func(fault) *Request) (reached bool)

// dies makes no write from that one on.
func dies(w *world, at int, request func(fault) *Request) (reached bool) {
	_ = w.run(request(func(write int, do func() *http.Response) *http.Response {
		if reached = write >= at; reached {
			return answer(apierrors.NewForbidden(schema.GroupResource{}, "", errors.New("dead")).ErrStatus)
		}
		return do()
	}))
	return reached
}

// interrupted must leave the app running.
func interrupted(w *world, at int, request func(fault) *Request) (reached bool) {
	ctx, interrupt := context.WithCancel(context.Background())
	defer interrupt()
	r := request(func(write int, do func() *http.Response) *http.Response {
		if write == at {
			reached = true
			interrupt()
		}
		return do()
	})
	_ = w.command(ctx, r, r.Plan)
	w.wantRunningOn(w.read().mountable(w.app)[0].Spec.CSI.Driver)
	return reached
}

// unanswered must succeed, though it does not hear that a write has.
func unanswered(w *world, at int, request func(fault) *Request) (reached bool) {
	w.must(w.run(request(func(write int, do func() *http.Response) *http.Response {
		response := do()
		if write == at {
			reached, response = true, answer(apierrors.NewInternalError(errors.New("lost")).ErrStatus)
		}
		return response
	})))
	return reached
}

// atEachWrite runs a test for one write after another, until a command makes fewer. The short run skips most.
func atEachWrite(t *testing.T, claims []string, test func(w *world, at int) (reached bool)) {
	t.Parallel()
	stride := 12
	if soak.Long() {
		stride = 1
	}
	tried := 0
	for at, reached := 1+int(soak.Seed(t))%stride, true; reached && !t.Failed(); at += stride {
		t.Run(fmt.Sprint(at), func(t *testing.T) { inWorld(t, claims, func(w *world) { reached = test(w, at) }) })
		tried++
	}
	if tried < 2 {
		t.Error("no write was reached")
	}
	soak.Survived(t, "a fault at a write of adopt --copy", tried-1)
}

func TestACopyResumesAfterAFaultAtEveryStep(t *testing.T) {
	for name, test := range map[string]struct {
		faulty
		claims []string
	}{
		"dies": {dies, []string{"data", "log"}}, "interrupted": {interrupted, []string{"data"}},
		"unanswered": {unanswered, []string{"data"}},
	} {
		t.Run(name, func(t *testing.T) {
			atEachWrite(t, test.claims, func(w *world, at int) bool {
				request := func(f fault) *Request { return w.request(f, test.claims...) }
				reached := test.faulty(w, at, request)
				w.must(w.run(request(nil)))
				w.wantRunningOn(volume.DriverName)
				w.wantTidy(len(test.claims))
				return reached
			})
		})
	}
}

func undo(r *Request) *Request {
	r.Undo = true
	return r
}

func TestAnUndoTakesBackACopyThatDiedAtEveryStep(t *testing.T) {
	atEachWrite(t, []string{"data"}, func(w *world, at int) bool {
		reached := dies(w, at, func(f fault) *Request { return w.request(f, "data") })
		kept := 0
		if err := w.run(undo(w.request(nil, "data"))); err != nil {
			wantError(w.t, err, "half done")
			w.must(errors.Join(w.run(w.request(nil, "data")), w.run(undo(w.request(nil, "data")))))
			kept = 1
		} else if !reached {
			kept = 1
		}
		w.wantRunningOn(otherDriver)
		w.wantTidy(kept)
		return reached
	})
}

func TestAnUndoResumesAfterAFaultAtEveryStep(t *testing.T) {
	for name, faulty := range map[string]faulty{"dies": dies, "interrupted": interrupted} {
		t.Run(name, func(t *testing.T) {
			atEachWrite(t, []string{"data"}, func(w *world, at int) bool {
				w.must(w.run(w.request(nil, "data")))
				request := func(f fault) *Request { return undo(w.request(f, "data")) }
				reached := faulty(w, at, request)
				w.must(w.run(request(nil)))
				w.wantRunningOn(otherDriver)
				w.wantTidy(1)
				return reached
			})
		})
	}
}

func TestTheFenceHoldsBackADeployment(t *testing.T) {
	inWorld(t, []string{"data"}, func(w *world) {
		w.app.OwnerReferences[0].Kind = "ReplicaSet"
		pod := find(w.read().pods, "shop", "db-0")
		pod.OwnerReferences = w.app.OwnerReferences
		w.server.Put(pod)
		w.must(w.run(w.request(nil, "data")))
		w.wantRunningOn(volume.DriverName)
		if w.evictions != 1 {
			w.t.Errorf("the app was evicted %d times", w.evictions)
		}
	})
}

func TestAnAppThatDoesNotComeBackFailsTheCommand(t *testing.T) {
	inWorld(t, []string{"data"}, func(w *world) {
		earlier := w.app.DeepCopy()
		earlier.Name, earlier.UID, earlier.Status.Phase = "backup", "backup", corev1.PodSucceeded
		w.server.Put(earlier)
		w.app = nil
		wantError(w.t, w.run(w.request(nil, "data")), "no pod has taken the place")
	})
}

func TestAFailedCopyLeavesNothing(t *testing.T) {
	inWorld(t, []string{"data", "log"}, func(w *world) {
		w.copyError = "it does not fit"
		wantError(w.t, w.run(w.request(nil, "data", "log")), w.copyError)
		w.wantRunningOn(otherDriver)
		w.wantTidy(0)
		if w.evictions > 0 {
			w.t.Error("the app was stopped")
		}
	})
}

func TestABudgetKeepsTheAppRunningAndTheCopyForLater(t *testing.T) {
	inWorld(t, []string{"data"}, func(w *world) {
		w.protected = true
		wantError(w.t, w.run(w.request(nil, "data")), "The disruption budget db")
		w.wantRunningOn(otherDriver)
		volumes := len(w.content)
		w.protected = false
		w.must(w.run(w.request(nil, "data")))
		w.wantRunningOn(volume.DriverName)
		if w.wantTidy(1); volumes != 2 {
			w.t.Errorf("there were %d volumes meanwhile", volumes)
		}
	})
}

// during runs a command, and calls meddle when it first reports that it does something.
func (w *world) during(r *Request, doing string, meddle func()) error {
	defer w.settle()
	steps, err := r.Plan(context.Background())
	if err != nil {
		return err
	}
	return r.Apply(context.Background(), steps[0], func(p Progress) {
		if strings.Contains(p.Doing, doing) && meddle != nil {
			meddle()
			meddle = nil
		}
	})
}

func (w *world) liftFence() {
	w.mu.Lock()
	defer w.mu.Unlock()
	pv := find(w.read().pvs, "", "pvc-data")
	pv.Spec.ClaimRef = claimRef(volume.Claim{Namespace: "shop", Name: "data"}, "data")
	w.must(w.api.Volumes().Update(context.Background(), pv))
}

func TestAFenceThatWasLiftedEndsTheCopy(t *testing.T) {
	inWorld(t, []string{"data"}, func(w *world) {
		wantError(w.t, w.during(w.request(nil, "data"), "detached", w.liftFence), "PV pvc-data")
		w.wantRunningOn(otherDriver)
		w.wantTidy(0)
	})
}

func TestACommitIsTakenBackIfTheAppHasHadItsOldVolumeSince(t *testing.T) {
	inWorld(t, []string{"data"}, func(w *world) {
		writesLeft := -1
		r := w.request(func(_ int, do func() *http.Response) *http.Response {
			if writesLeft == 0 {
				return answer(apierrors.NewForbidden(schema.GroupResource{}, "", errors.New("dead")).ErrStatus)
			}
			writesLeft--
			return do()
		}, "data")
		wantError(w.t, w.during(r, "switching", func() {
			w.mu.Lock()
			defer w.mu.Unlock()
			writesLeft = 1 // the commit
		}), "half switched")
		w.liftFence()
		w.settle()
		wantError(w.t, w.run(w.request(nil, "data")), "may now lack writes")
		w.wantRunningOn(otherDriver)
		w.wantTidy(0)
	})
}

func TestAClaimThatIsDeletedBehindTheFenceKeepsItsData(t *testing.T) {
	for _, doing := range []string{"copying the rest", "switching"} {
		inWorld(t, []string{"data"}, func(w *world) {
			err := w.during(w.request(nil, "data"), doing, func() {
				w.mu.Lock()
				defer w.mu.Unlock()
				w.must(w.api.Claims("shop").Remove(context.Background(), find(w.read().claims, "shop", "data"), nil))
			})
			pv := find(w.read().pvs, "", "pvc-data")
			whole := w.content[pv.Spec.CSI.VolumeHandle] == w.written
			if err == nil || pv.Status.Phase != corev1.VolumeReleased || !whole {
				w.t.Errorf("%s: got %v, volumes %v and %v", doing, err, w.content, pv)
			}
		})
	}
}

func TestASecondCommandLeavesALivingOneAlone(t *testing.T) {
	inWorld(t, []string{"data"}, func(w *world) {
		w.must(w.during(w.request(nil, "data"), "copying the rest", func() {
			wantError(w.t, w.run(undo(w.request(nil, "data"))), "another command is at work")
		}))
		w.wantRunningOn(volume.DriverName)
		w.wantTidy(1)
	})
}

func TestACommandThatWasTakenOverChangesNothing(t *testing.T) {
	inWorld(t, []string{"data"}, func(w *world) {
		asleep := false
		r := w.request(func(_ int, do func() *http.Response) *http.Response {
			if asleep {
				return answer(apierrors.NewInternalError(errors.New("asleep")).ErrStatus)
			}
			return do()
		}, "data")
		sleep := func(now bool) {
			w.mu.Lock()
			defer w.mu.Unlock()
			asleep = now
		}
		wantError(w.t, w.during(r, "switching", func() {
			sleep(true)
			w.must(w.run(undo(w.request(nil, "data"))))
			time.Sleep(time.Minute)
			sleep(false)
		}), "taken this copy over")
		w.wantRunningOn(otherDriver)
		w.wantTidy(0)
	})
}

func TestOnlyAnUntouchedOldVolumeIsTakenAsItWas(t *testing.T) {
	goBack := func(w *world) error {
		r := undo(w.request(nil, "data"))
		r.DiscardWrites = true
		return w.run(r)
	}
	inWorld(t, []string{"data"}, func(w *world) {
		w.must(w.run(w.request(nil, "data")))
		w.mayLose = true
		w.must(goBack(w))
		w.wantRunningOn(otherDriver)
		w.wantTidy(1)
		if kept := find(w.read().pvs, "", "pvc-data-copy"); w.content[kept.Spec.CSI.VolumeHandle] == 0 {
			w.t.Error("the writes since the switch are not kept")
		}
	})
	inWorld(t, []string{"data"}, func(w *world) {
		w.must(w.run(w.request(nil, "data")))
		w.copyError = "it broke off"
		wantError(w.t, w.run(undo(w.request(nil, "data"))), w.copyError)
		w.wantRunningOn(volume.DriverName)
		w.wantTidy(1)
		wantError(w.t, goBack(w), "no longer whole")
	})
}

func TestReleaseErasesOnlyWhatTheClaimHasLeft(t *testing.T) {
	inWorld(t, []string{"data"}, func(w *world) {
		release := func() error {
			r := w.request(nil, "data")
			return w.command(context.Background(), r, r.PlanRelease)
		}
		w.must(errors.Join(release(), w.run(w.request(nil, "data")), w.run(undo(w.request(nil, "data"))),
			w.run(w.request(nil, "data"))))
		w.wantTidy(2)

		twin := likePV(find(w.read().pvs, "", "pvc-data-old"), "twin")
		reserve(twin, "someone")
		w.server.Put(twin)
		wantError(w.t, release(), "PV twin names the same volume")
		w.must(w.api.Volumes().Remove(context.Background(), twin, nil))
		w.settle()

		w.must(release())
		w.wantRunningOn(volume.DriverName)
		w.wantTidy(0)
		wantError(w.t, w.run(undo(w.request(nil, "data"))), "no old volume is kept")
	})
}
