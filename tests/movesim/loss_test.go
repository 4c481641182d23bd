package movesim

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/tests/soak"
)

// adopt makes the running pod one from before an adoption, whose mounts the driver cannot count on seeing.
func (w *world) adopt() {
	w.do(func() {
		w.hostPathPod = w.pods[podName].UID
		for _, v := range w.data {
			v.Adopted = true
		}
	})
}

// giveUpOn does what an operator would about a move that has made no headway for a while, and waits for its end.
func (w *world) giveUpOn(name string) {
	w.t.Helper()
	ended := func() bool {
		status, err := w.moves.Get(w.ctx, name)
		return apierrors.IsNotFound(err) || status.Ended()
	}
	for start := time.Now(); ; time.Sleep(5 * time.Second) {
		if ended() {
			return
		}
		if time.Since(start) > 30*time.Second {
			w.do(func() { w.forced = true })
			if err := w.moves.Revert(w.ctx, name); err != nil && !apierrors.IsNotFound(err) {
				w.t.Fatal(err)
			}
		}
		if time.Since(start) > 15*time.Minute {
			status, err := w.moves.Get(w.ctx, name)
			w.t.Fatalf("no way out of %+v (%v)", status, err)
		}
	}
}

// awaitPVs waits until each claim has a PV with its own policy again, and gives the nodes that they name.
func (w *world) awaitPVs() (nodes []string) {
	w.t.Helper()
	w.await("the PVs to be back", func() bool {
		nodes = nil
		for _, pv := range w.pvs.sorted() {
			if pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimDelete {
				return false
			}
			nodes = append(nodes, pvinfo.PinnedTo(pv))
		}
		return len(nodes) == len(claimNames)
	})
	return slices.Compact(nodes)
}

// checkKeptOn checks that a node has a whole copy of each volume, be it in the trash.
func (w *world) checkKeptOn(node string) {
	w.do(func() {
		all := slices.Concat(slices.Collect(maps.Values(w.data)), w.trash)
		for _, name := range claimNames {
			if !slices.ContainsFunc(all, func(v *stored) bool { return v.node == node && v.Name == name }) {
				w.fail("node %s has no copy of %s", node, name)
			}
		}
	})
}

func TestAPodFromBeforeAnAdoptionLosesNoWrite(t *testing.T) {
	simulate(t, 1, func(w *world) {
		w.adopt()
		w.do(func() { w.stopTime = 10 * time.Second })
		if status := w.finish(w.begin(w.spec("a", "b"))); !status.Moved {
			w.t.Errorf("it ended with %+v", status)
		}
		w.checkKeptOn("a")
	})
}

func TestADestinationThatDiesForGoodAtAnyStep(t *testing.T) {
	for _, deleted := range []bool{false, true} {
		t.Run(fmt.Sprintf("record deleted %t", deleted), func(t *testing.T) {
			atEveryStep(t, 3, func(w *world, _ string) { w.stop("b", false) }, func(w *world, name string) {
				time.Sleep(20 * time.Second)
				before := w.awaitStatus(name, func(movestore.Summary) bool { return true })
				if deleted {
					w.do(func() { w.volumeMoves.remove(w, name) })
					time.Sleep(10 * time.Second)
				}
				w.giveUpOn(name)
				w.checkKeptOn("a")
				at := "b"
				if !before.Moved && before.Phase != v1alpha1.MoveCleaning {
					at = "a"
					w.await("the pod to run on a", func() bool { return w.podRunsOn("a") })
				}
				w.do(func() { w.start("b") })
				w.checkSettledOn(at)
			})
		})
	}
}

// commitThenLose has b die with the PVs naming it, once the pod has written there or before it could.
func (w *world) commitThenLose(written bool) string {
	w.do(func() {
		w.afterWrite = func() {
			if pv := w.pvs["log"]; pv != nil && pvinfo.PinnedTo(pv) == "b" {
				w.afterWrite = func() {}
				if w.outage(controller, true, 5*time.Second); !written {
					w.stop("b", false)
				}
			}
		}
	})
	name := w.begin(w.spec("a", "b"))
	if written {
		w.await("the pod to run on b", func() bool { return w.podRunsOn("b") })
		time.Sleep(time.Second)
		w.do(func() { w.stop("b", false) })
	}
	w.awaitPhase(name, v1alpha1.MoveCommitted)
	time.Sleep(time.Minute)
	return name
}

func TestWhatOnlyALostDestinationHadGoesToItsTrash(t *testing.T) {
	simulate(t, 1, func(w *world) {
		name := w.commitThenLose(true)
		w.expect("what it waits for", w.awaitPhase(name, v1alpha1.MoveCommitted).Waiting, "--cancel "+name+" --force")
		if err := w.moves.Cancel(w.ctx, name); !errors.Is(err, movestore.ErrCommitted) {
			w.t.Errorf("a plain cancel gives %v", err)
		}
		w.giveUpOn(name)
		w.await("the pod to run on a", func() bool { return w.podRunsOn("a") })
		w.do(func() { w.start("b") })
		w.checkSettledOn("a")
		w.do(func() {
			if len(w.forfeited) != len(claimNames) { // which checkData finds in the trash
				w.t.Errorf("b alone had writes to %v", w.forfeited)
			}
		})
	})
}

func TestNoDeletionMakesTheSourceGiveUpTheOnlyCopy(t *testing.T) {
	simulate(t, 1, func(w *world) {
		w.commitThenLose(false)
		w.do(func() {
			clear(w.volumeMoves) // in spite of their finalizers
			clear(w.replacements)
		})
		time.Sleep(5 * time.Minute)
		w.do(func() {
			if len(w.trash) > 0 {
				w.t.Error("a copy was given up")
			}
		})
		w.expect("the events", w.eventReasons(), "kept kept")
		w.do(func() { w.start("b") })
		w.await("the source's copies to go to the trash", func() bool { return len(w.trash) == len(claimNames) })
	})
}

func TestAWorkingDestinationIsNotGivenUp(t *testing.T) {
	simulate(t, 1, func(w *world) {
		name := w.begin(w.spec("a", "b"))
		w.awaitPhase(name, v1alpha1.MoveCommitted)
		w.must(w.moves.Revert(w.ctx, name))
		if status := w.finish(name); !status.Moved {
			w.t.Errorf("it ended with %+v", status)
		}
	})
}

func TestAMoveEndsThoughBothNodesAreLost(t *testing.T) {
	simulate(t, 1, func(w *world) {
		name := w.commitThenLose(false)
		w.do(func() { w.stop("a", false) })
		w.giveUpOn(name)
		w.expect("the reason", w.awaitPhase(name, v1alpha1.MoveEnded).Reason, "both copies are kept")
	})
}

func TestUninstallingAtAnyStep(t *testing.T) {
	atEveryStep(t, 2, func(w *world, _ string) {
		w.tampered = true
		w.volumeMoves.remove(w, w.volumeMoves.names()...)
		w.replacements.remove(w, w.replacements.names()...)
		clear(w.statuses)
		for _, party := range parties {
			w.outage(party, true, 10*time.Second)
		}
	}, func(w *world, _ string) {
		time.Sleep(30 * time.Second)
		at := w.awaitPVs()
		if len(at) != 1 {
			w.t.Fatalf("the claims are on %v", at)
		}
		w.await("the pod to run", func() bool { return w.podRunsOn(at[0]) })
	})
}

// deleteSomething does what `kubectl delete` would to one object, and reports whether the claims can be had after that.
func (w *world) deleteSomething() (harmless bool) {
	pick := func(names []string) string {
		if len(names) == 0 {
			return ""
		}
		return names[w.random.IntN(len(names))]
	}
	switch w.tampered = true; w.random.IntN(8) {
	case 0:
		delete(w.claims, pick(w.claims.names()))
		return false
	case 1:
		w.pvs.remove(w, pick(w.pvs.names()))
		return false
	case 2:
		w.nodeGone[pick([]string{"a", "b"})] = true
	case 3: // by force, so that its containers outlive it
		if pod := w.pods[podName]; pod != nil {
			delete(w.pods, podName)
			w.hostPathPod = ""
			time.AfterFunc(5*time.Second, func() { w.do(func() { delete(w.mounts, pod.UID) }) })
		}
	case 4: // a pod of the driver
		w.outage(parties[w.random.IntN(len(parties))], true, 3*time.Second)
	case 5:
		w.volumeMoves.remove(w, pick(w.volumeMoves.names()))
	default:
		w.replacements.remove(w, pick(w.replacements.names()))
	}
	return true
}

// checkData watches over every acknowledged write throughout.
func TestRandomDeletionsAndLostNodes(t *testing.T) {
	t.Parallel()
	stories := uint64(40)
	if soak.Long() {
		stories = 1000
	}
	first := uint64(soak.Seed(t)-1) * stories
	for seed := first; seed-first < stories; seed++ {
		simulate(t, seed, func(w *world) {
			if seed%2 == 0 {
				w.adopt()
			}
			name := w.begin(w.spec("a", "b"))
			dead, harmless := "", true
			w.do(func() {
				victim, at := []string{"", "a", "b"}[w.random.IntN(3)], w.random.IntN(70)
				w.afterWrite = func() {
					if dead == "" && w.writes >= at && w.running[victim] != nil {
						dead = victim
						w.stop(dead, false)
					}
					if w.writes < 100 && w.random.IntN(30) == 0 {
						harmless = w.deleteSomething() && harmless
					}
				}
			})
			time.Sleep(20 * time.Second)
			w.do(func() { w.afterWrite = func() {} })
			time.Sleep(10 * time.Second)
			w.giveUpOn(name)
			var at []string
			if harmless {
				at = w.awaitPVs()
			}
			if len(at) == 1 && at[0] != dead {
				w.await("the pod to run", func() bool { return w.podRunsOn(at[0]) })
			}
			if dead != "" {
				w.do(func() { w.start(dead) })
			}
			time.Sleep(70 * time.Second)
		})
		if t.Failed() {
			t.Fatalf("with seed %d", seed)
		}
	}
	soak.Survived(t, "a simulated move among deleted objects and nodes that die for good", int(stories))
}
