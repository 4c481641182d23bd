package movesim

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (w *world) expect(what, got, want string) {
	w.t.Helper()
	if !strings.Contains(got, want) {
		w.t.Errorf("%s is %q, want it to hold %q", what, got, want)
	}
}

func (w *world) eventReasons() (reasons string) {
	w.do(func() { reasons = strings.Join(slices.Sorted(maps.Values(w.events)), " ") })
	return reasons
}

// beginBlocked gives a move that has caught up, and waits for a PodDisruptionBudget.
func (w *world) beginBlocked() string {
	w.do(func() { w.budgetSpent = true })
	name := w.begin(w.spec("a", "b"))
	w.awaitStatus(name, func(s movestore.Summary) bool { return strings.Contains(s.Waiting, "budget quorum") })
	return name
}

func TestMoveThereAndBack(t *testing.T) {
	simulate(t, 1, func(w *world) {
		name := w.begin(w.spec("a", "b"))
		if _, err := w.moves.Begin(w.ctx, w.spec("a", "b")); err == nil || w.moves.DeleteEnded(w.ctx, name) == nil {
			w.t.Error("a move that has not ended was doubled or forgotten")
		}
		// The clock is fake, so this counts the waits between steps.
		if status := w.finish(name); !status.Moved || status.Note != "" || status.Downtime < w.stopTime ||
			status.Downtime > 3*time.Second {
			w.t.Errorf("it ended with %+v", status)
		}
		w.expect("the events", w.eventReasons(), "MoveStarted MoveStarted Moved Moved")
		w.must(w.moves.DeleteEnded(w.ctx, w.finish(w.begin(w.spec("b", "a"))).Name))
		w.do(func() { // ages the move
			w.volumeMoves[name].Status.Since.Time = time.Now().Add(-time.Hour)
			w.outage(controller, true, time.Second)
		})
		time.Sleep(time.Minute)
		if _, err := w.moves.Get(w.ctx, name); !apierrors.IsNotFound(err) {
			w.t.Errorf("an hour after its end, its status gives %v", err)
		}
		w.do(func() {
			if left := len(w.volumeMoves) + len(w.statuses["a"].Status.Moves) +
				len(w.statuses["b"].Status.Moves); left > 0 {
				w.t.Errorf("%d moves and reports are left", left)
			}
		})
	})
}

func TestABudgetHoldsAMoveWithNothingTouched(t *testing.T) {
	simulate(t, 1, func(w *world) {
		before, name := w.spec("a", "b").Volumes[0], w.beginBlocked()
		time.Sleep(3 * time.Minute)
		w.do(func() {
			if pv := w.pvs[before.Name]; pv.ResourceVersion != before.ResourceVersion ||
				w.data[pvinfo.ID(pv)].State != volume.Ready || !w.podRunsOn("a") {
				w.t.Error("the PV, the volume or the pod was touched")
			}
			w.pvs["data"].Labels = map[string]string{"added": "meanwhile"}
			w.budgetSpent = false
		})
		w.finish(name)
		w.expect("the label of the new PV", w.spec("b", "a").Volumes[0].Labels["added"], "meanwhile")
	})
}

func TestLastingFailuresUndoAMove(t *testing.T) {
	for reason, spoil := range map[string]func(*world){
		"node b is not in the cluster": func(w *world) { w.nodeGone["b"] = true },
		"its claim is growing": func(w *world) {
			w.claims["log"].Spec.Resources.Requests = corev1.ResourceList{
				corev1.ResourceStorage: resource.MustParse("2Gi"),
			}
		},
		"the PV changed":                   func(w *world) { w.pvs["log"].Spec.MountOptions = []string{"noatime"} },
		"nothing would make pod shop/db-0": func(w *world) { w.pods[podName].OwnerReferences = nil },
		"its lock, was deleted":            func(w *world) { w.replacements.remove(w, "log") },
		"2 minutes until pod shop/db-0 may be evicted": func(w *world) {
			w.budgetSpent = false
			w.afterWrite = func() { w.budgetSpent = w.budgetSpent || w.pvs["data"] == nil }
		},
	} {
		simulate(t, 1, func(w *world) {
			name := w.beginBlocked()
			w.do(func() { spoil(w) })
			w.expect("the reason", w.finish(name).Reason, reason)
			w.expect("the events", w.eventReasons(), "NotMoved NotMoved")
		})
	}
}

func TestADiskThatKeepsFailingUndoesAMove(t *testing.T) {
	for want, fault := range map[string]error{
		"no room": volume.ErrNoSpace.Errorf("no room"), "cannot write ?[2J": errors.New("cannot write \x1b[2J"),
	} {
		simulate(t, 1, func(w *world) {
			w.do(func() { w.diskFault = fault })
			w.expect("the reason", w.finish(w.begin(w.spec("a", "b"))).Reason, "node b says: "+want)
		})
	}
}

func TestForceStopsABarePod(t *testing.T) {
	simulate(t, 1, func(w *world) {
		w.do(func() { w.pods[podName].OwnerReferences = nil })
		spec := w.spec("a", "b")
		spec.Force = true
		if status := w.finish(w.begin(spec)); !status.Moved {
			w.t.Errorf("it ended with %+v", status)
		}
	})
}

func TestAPodMayTakeLongToStop(t *testing.T) {
	simulate(t, 1, func(w *world) {
		w.do(func() { w.stopTime = 3 * time.Minute })
		if status := w.finish(w.begin(w.spec("a", "b"))); !status.Moved {
			w.t.Errorf("it ended with %+v", status)
		}
	})
}

func TestAClaimThatIsDeletedWithNoPVKeepsItsData(t *testing.T) {
	simulate(t, 1, func(w *world) {
		name := w.begin(w.spec("a", "b"))
		w.await("the PV to go", func() bool { return w.pvs["log"] == nil })
		w.do(func() { delete(w.claims, "log") })
		w.expect("the reason", w.awaitPhase(name, v1alpha1.MoveEnded).Reason, "claim shop/log was deleted")
		w.expect("the policy", string(w.spec("a", "b").Volumes[1].Spec.PersistentVolumeReclaimPolicy), "Retain")
	})
}

func TestADeletedMoveStrandsNoClaim(t *testing.T) {
	simulate(t, 1, func(w *world) {
		name := w.begin(w.spec("a", "b"))
		w.await("the pod to be evicted", func() bool { return w.pods[podName].DeletionTimestamp != nil })
		w.do(func() { w.volumeMoves.remove(w, name) })
		w.checkSettledOn("a")
	})
}

func TestWhatNoPVNamesIsKept(t *testing.T) {
	simulate(t, 1, func(w *world) {
		w.do(func() {
			w.store("a", "left").State = volume.Fenced
			w.store("b", "left").State = volume.Arrived
			w.store("b", "half").State = volume.Incoming
			for _, v := range w.data {
				v.Move = "move-gone/" + v.Name
			}
			w.configMaps.put(w, &corev1.ConfigMap{
				ObjectMeta: metav1.ObjectMeta{
					Name: "move-later", Labels: map[string]string{v1alpha1.MoveConfigMapLabel: ""},
				},
				Data: map[string]string{"move.json": `{"version": 2}`},
			})
		})
		count := func(want int) {
			time.Sleep(5 * time.Minute)
			w.do(func() {
				if got := len(w.data) - len(claimNames); got != want {
					w.t.Errorf("%d are left, want %d", got, want)
				}
			})
		}
		count(3) // the ConfigMap that cannot be read may name any of them
		w.do(func() { delete(w.configMaps, "move-later") })
		count(2)
		w.expect("the events", w.eventReasons(), "kept kept")
	})
}

func TestOnlyTheDestinationMayFetch(t *testing.T) {
	simulate(t, 1, func(w *world) {
		m, err := w.moves.Moves.Get(w.ctx, w.beginBlocked())
		w.must(err)
		v := m.Status.Volumes[0]
		for _, c := range []struct {
			node, key string
			refused   bool
		}{{"b", m.Key(v), false}, {"c", m.Key(v), true}, {"b", m.Name + "@another/" + v.PV, true}} {
			caller, request := &process{
				w: w, name: c.node, ctx: w.ctx,
			}, nodeapi.MoveRequest{Key: c.key, Source: v.Source}
			_, described := caller.Describe(w.ctx, "a", request)
			conn, sent := caller.Send(w.ctx, "a", request)
			if errors.Is(described, volume.ErrBusy) != c.refused || errors.Is(sent, volume.ErrBusy) != c.refused {
				w.t.Errorf("%+v gives %v and %v", c, described, sent)
			}
			if sent == nil {
				_ = conn.Close()
			}
		}
	})
}

func TestRateIsSharedAndCanBeChanged(t *testing.T) {
	simulate(t, 1, func(w *world) {
		w.do(func() { w.ballast = 750_000 }) // as base64, 1 MB for each of the two volumes
		spec := w.spec("a", "b")
		spec.BytesPerSecond = 10_000
		name := w.begin(spec)
		time.Sleep(100 * time.Second)
		w.must(w.moves.SetRate(w.ctx, name, 50_000))
		changed := time.Now()
		w.awaitPhase(name, v1alpha1.MoveStopping)
		// 1 MB and a burst of 256 KiB are gone by then, which leaves 15 s.
		if took := time.Since(changed); took < 14*time.Second || took > 18*time.Second {
			w.t.Errorf("the rest took %v", took)
		}
	})
}

func TestBadSpecsAreRefused(t *testing.T) {
	simulate(t, 1, func(w *world) {
		for want, spoil := range map[string]func(*movestore.Spec){
			"two different nodes": func(s *movestore.Spec) { s.To = s.From },
			"0 volumes":           func(s *movestore.Spec) { s.Volumes = nil },
			"negative":            func(s *movestore.Spec) { s.BytesPerSecond = -1 },
			"not a volume of":     func(s *movestore.Spec) { s.Volumes[0].Spec.CSI = nil },
			"name one volume":     func(s *movestore.Spec) { s.Volumes[0].Spec.CSI = s.Volumes[1].Spec.CSI },
		} {
			spec := w.spec("a", "b")
			spoil(&spec)
			_, err := w.moves.Begin(w.ctx, spec)
			w.expect("the error", fmt.Sprint(err), want)
		}
	})
}
