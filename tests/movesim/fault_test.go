package movesim

import (
	"fmt"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/soak"
)

// atEveryStep runs a move from a to b once for each of its writes, to the API server or to a disk, with a fault right
// after that write. Faults that last for minutes are costly to simulate, and take a stride of several writes in the
// short run.
func atEveryStep(t *testing.T, stride int, fault func(w *world, name string), check func(w *world, name string)) {
	t.Helper()
	t.Parallel()
	if soak.Long() {
		stride = 1
	}
	struck := 0
	defer func() {
		soak.Survived(t, "an outage, a cancel or a deleted pod at one step of a simulated move", struck)
	}()
	for step, reached := 2, true; reached && !t.Failed(); step += stride {
		simulate(t, uint64(step), func(w *world) {
			name := w.begin(w.spec("a", "b"))
			reached = false
			w.do(func() {
				w.afterWrite = func() {
					if !reached && w.writes >= step {
						reached = true
						fault(w, name)
					}
				}
			})
			w.await("the fault, or the end", func() bool { return reached || len(w.events) == 2*len(claimNames) })
			w.do(func() { w.afterWrite = func() {} })
			if reached {
				struck++
				check(w, name)
			} else if step < 30 {
				w.t.Errorf("a move takes only %d writes", step)
			}
		})
		if t.Failed() {
			t.Logf("the fault came after write %d", step)
		}
	}
}

func TestAShortOutageAtAnyStepOnlyDelaysAMove(t *testing.T) {
	for _, party := range parties {
		for _, power := range []bool{true, false} {
			if party == controller && !power {
				continue
			}
			t.Run(fmt.Sprintf("%s, power %t", party, power), func(t *testing.T) {
				atEveryStep(t, 1, func(w *world, _ string) {
					w.outage(party, power, 3*time.Second)
				}, func(w *world, name string) {
					if status := w.finish(name); !status.Moved {
						w.t.Errorf("it ended with %+v", status)
					}
				})
			})
		}
	}
}

func TestThePodNeverWaitsForADeadDestinationBeforeTheCommit(t *testing.T) {
	atEveryStep(t, 4, func(w *world, _ string) { w.stop("b", false) }, func(w *world, name string) {
		time.Sleep(3 * time.Minute)
		if status := w.awaitStatus(name,
			func(movestore.Summary) bool { return true }); status.Phase == v1alpha1.MoveCopying || status.Reason != "" {
			w.await("the pod to run on a", func() bool { return w.podRunsOn("a") })
		} else if status.Phase != v1alpha1.MoveCommitted && !status.Moved {
			w.t.Errorf("the move is at %+v", status)
		}
		w.do(func() { w.start("b") })
		w.finish(name)
	})
}

func TestThePodNeverWaitsForADeadSourceAfterTheLastPass(t *testing.T) {
	atEveryStep(t, 4, func(w *world, _ string) { w.stop("a", false) }, func(w *world, name string) {
		if status := w.awaitStatus(name, func(s movestore.Summary) bool {
			return s.Ended() || time.Since(s.Began) > 3*time.Minute
		}); status.Moved {
			w.await("the pod to run on b", func() bool { return w.podRunsOn("b") })
		} else if status.Phase != v1alpha1.MoveCopying && !status.Ended() {
			w.t.Errorf("the move is at %+v", status)
		}
		w.do(func() { w.start("a") })
		w.finish(name)
	})
}

func TestCancelAtEveryStep(t *testing.T) {
	for dead, stride := range map[string]int{"nobody": 1, controller: 3, "a": 3, "b": 3} {
		t.Run(dead+" is dead", func(t *testing.T) {
			var inTime chan bool
			atEveryStep(t, stride, func(w *world, name string) {
				answer := make(chan bool, 1)
				inTime = answer
				w.outage(dead, false, 30*time.Second)
				w.goroutines.Go(func() { answer <- w.cancel(name) })
			}, func(w *world, name string) {
				if cancelled, status := <-inTime, w.finish(name); cancelled == status.Moved {
					w.t.Errorf("cancelled is %t, and it ended with %+v", cancelled, status)
				}
			})
		})
	}
}

// The pod is deleted by someone else, so its successor races with the fence and with the removal of the PVs.
func TestNoPodIsLeftStuck(t *testing.T) {
	atEveryStep(t, 1, func(w *world, _ string) {
		if pod := w.pods[podName]; pod != nil {
			delete(w.mounts, pod.UID)
			w.createPod()
			w.schedule(w.pods[podName])
		}
	}, func(w *world, name string) {
		if status := w.finish(name); !status.Moved {
			w.t.Errorf("it ended with %+v", status)
		}
	})
}

// Each move begins as soon as the last has ended, while a node may still hold what that one left.
func TestRandomFaults(t *testing.T) {
	t.Parallel()
	moved, stories := 0, uint64(20)
	if soak.Long() {
		stories = 250
	}
	first := uint64(soak.Seed(t)-1) * stories
	for seed := first; seed-first < stories; seed++ {
		simulate(t, seed, func(w *world) {
			w.do(func() {
				w.lossy = true
				w.afterWrite = func() {
					if w.random.IntN(60) == 0 {
						w.outage(parties[w.random.IntN(3)], w.random.IntN(2) == 0, time.Second<<w.random.IntN(9))
					}
				}
			})
			at, other := "a", map[string]string{"a": "b", "b": "a"}
			for range 4 {
				name := w.begin(w.spec(at, other[at]))
				var patience time.Duration
				w.do(func() { patience = time.Duration(w.random.Int64N(int64(time.Second << w.random.IntN(10)))) })
				w.awaitStatus(name, func(s movestore.Summary) bool {
					return s.Ended() || time.Since(s.Began) > patience
				})
				cancelled, status := w.cancel(name), w.awaitPhase(name, v1alpha1.MoveEnded)
				if at = home(status); cancelled == status.Moved {
					w.t.Errorf("cancelled is %t, and it ended with %+v", cancelled, status)
				} else if status.Moved {
					moved++
				}
			}
			w.do(func() { w.lossy, w.afterWrite = false, func() {} })
			w.checkSettledOn(at)
		})
		if t.Failed() {
			t.Fatalf("with seed %d", seed)
		}
	}
	if moved == 0 {
		t.Error("no move went through")
	}
	soak.Survived(t, "a simulated move among random outages and lost answers", 4*int(stories))
}

// A stream under the old fence would be taken for the last pass, and miss all that the pod writes once that fence is
// lifted.
func TestAFenceThatAnEarlierMoveLeftIsLiftedFirst(t *testing.T) {
	simulate(t, 1, func(w *world) {
		w.do(func() {
			w.stop("a", false)
			for _, v := range w.data {
				v.State = volume.Fenced
			}
			w.budgetSpent = true
		})
		name := w.begin(w.spec("a", "b"))
		w.awaitPhase(name, v1alpha1.MoveCopying)
		w.do(func() { w.start("a") })
		w.await("the pod to run on a", func() bool { return w.podRunsOn("a") })
		time.Sleep(10 * time.Second)
		w.do(func() { w.budgetSpent = false })
		if status := w.finish(name); !status.Moved {
			w.t.Errorf("it ended with %+v", status)
		}
	})
}
