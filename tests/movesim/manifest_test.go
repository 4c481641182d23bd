package movesim

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// apply makes a move as a manifest would.
func (w *world) apply(name, to string, claims ...string) string {
	m := &v1alpha1.VolumeMove{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1alpha1.VolumeMoveSpec{To: to}}
	for _, claim := range claims {
		m.Spec.Claims = append(m.Spec.Claims, volume.Claim{Namespace: "shop", Name: claim})
	}
	w.must(w.moves.Moves.Create(w.ctx, m))
	return name
}

// shown is what `kubectl get` and `kubectl wait` see of a move.
func (w *world) shown(name string) string {
	m, err := w.moves.Moves.Get(w.ctx, name)
	w.must(err)
	words := []string{m.Status.Claims, m.Status.From, string(m.Status.Phase), m.Status.Progress}
	for _, condition := range m.Status.Conditions {
		if condition.Status == metav1.ConditionTrue {
			words = append(words, condition.Type)
		}
	}
	return strings.Join(words, " ")
}

func (w *world) objects(ctx context.Context) (o placement.Objects, err error) {
	o.Moves, err = w.moves.List(ctx)
	w.do(func() {
		o.PVs, o.PVCs, o.Pods = values(w.pvs), values(w.claims), values(w.pods)
		for _, name := range []string{"a", "b"} {
			node := w.node(name)
			node.Status.Allocatable = corev1.ResourceList{corev1.ResourcePods: resource.MustParse("10")}
			o.Nodes = append(o.Nodes, *node)
		}
	})
	return o, err
}

func TestAManifestMovesAClaimWithTheOthersOfItsPod(t *testing.T) {
	simulate(t, 1, func(w *world) {
		w.finish(w.apply("db", "b", "data"))
		w.must(w.moves.DeleteEnded(w.ctx, "db"))
		w.expect("the move", w.shown("db"), "shop/data,shop/log a Ended 100% Complete Committed")

		w.finish(w.apply("again", "b", "data"))
		w.expect("a move to where the claim is", w.shown("again"), "shop/data b Ended 100% Complete")
	})
}

func TestAManifestThatCannotBeCarriedOutSaysWhy(t *testing.T) {
	for reason, ask := range map[string]func(*world) string{
		`there is no claim "other"`: func(w *world) string { return w.apply("db", "b", "other") },
		`there is no node "c"`:      func(w *world) string { return w.apply("db", "c", "data") },
		"pod db-0 cannot run there": func(w *world) string {
			w.do(func() { w.pods[podName].Spec.NodeSelector = map[string]string{"disk": "fast"} })
			return w.apply("db", "b", "data")
		},
		"let that end": func(w *world) string {
			w.beginBlocked()
			return w.apply("db", "b", "data")
		},
	} {
		simulate(t, 1, func(w *world) {
			w.expect("the reason", w.awaitPhase(ask(w), v1alpha1.MoveEnded).Reason, reason)
			w.expect("the move", w.shown("db"), "Ended 0% Failed")
		})
	}
}

// The second has the name of the first, and must take neither its locks nor its copies for its own.
func TestAMoveThatIsDeletedAndAppliedAgainAtAnyStep(t *testing.T) {
	atEveryStep(t, 3, func(w *world, name string) {
		w.tampered = true
		first := w.volumeMoves[name]
		w.volumeMoves.remove(w, name)
		if w.volumeMoves[name] == nil {
			w.volumeMoves.put(w, &v1alpha1.VolumeMove{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: first.Spec})
		}
	}, func(w *world, _ string) {
		time.Sleep(3 * time.Minute)
		if at := w.awaitPVs(); len(at) == 1 {
			w.checkSettledOn(at[0])
		} else {
			w.t.Errorf("the claims are on %v", at)
		}
	})
}

func TestAMoveThatIsDeletedWhileItCopiesCanBeAppliedAgainAtOnce(t *testing.T) {
	simulate(t, 1, func(w *world) {
		name := w.beginBlocked()
		time.Sleep(5 * time.Minute)
		w.do(func() {
			w.tampered, w.budgetSpent = true, false
			first := w.volumeMoves[name]
			w.volumeMoves.remove(w, name)
			w.volumeMoves.put(w, &v1alpha1.VolumeMove{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: first.Spec})
		})
		if status := w.finish(name); !status.Moved {
			w.t.Errorf("it ended with %+v", status)
		}
	})
}

func TestAMoveThatIsDeletedAfterItsEvictionIsUndone(t *testing.T) {
	simulate(t, 1, func(w *world) {
		w.do(func() { w.stopTime = 5 * time.Second })
		name := w.begin(w.spec("a", "b"))
		w.await("the pod to be evicted", func() bool { return w.pods[podName].DeletionTimestamp != nil })
		w.do(func() {
			if w.volumeMoves.remove(w, name); w.volumeMoves[name] == nil {
				w.t.Error("nothing is left to start the pod again")
			}
		})
		w.await("the move to go", func() bool { return w.volumeMoves[name] == nil })
		w.checkSettledOn("a")
	})
}

// A backup has neither the status nor the ConfigMap that an import would take it from.
func TestARestoredMoveStartsAfresh(t *testing.T) {
	simulate(t, 1, func(w *world) {
		m := &v1alpha1.VolumeMove{Spec: v1alpha1.VolumeMoveSpec{
			To: "b", Claims: []volume.Claim{{Namespace: "shop", Name: "data"}}, RevertRequested: metav1.NowMicro(),
		}}
		m.Name, m.Annotations = "db", map[string]string{v1alpha1.ImportedAnnotation: "gone"}
		w.must(w.moves.Moves.Create(w.ctx, m))
		w.finish("db")
		m, err := w.moves.Moves.Get(w.ctx, "db")
		if w.must(err); !m.Status.Committed() || !m.Status.RevertDeclined.Equal(&m.Spec.RevertRequested) {
			w.t.Errorf("it ended with %+v", m.Status)
		}
	})
}

func TestAnEndedManifestIsNotTakenForAnInterruptedCommand(t *testing.T) {
	simulate(t, 1, func(w *world) {
		w.finish(w.apply("db", "b", "data"))
		objects, err := w.objects(w.ctx)
		w.must(err)
		plan, err := placement.Make(w.ctx, objects, nil,
			placement.Request{Claims: []volume.Claim{{Namespace: "shop", Name: "data"}}})
		if w.must(err); plan.Steps[0].State == placement.Moved {
			w.t.Errorf("the plan is %+v", plan.Steps[0])
		}
	})
}

func TestOnlyAnEndedMoveLetsAPersonSettleItsCopies(t *testing.T) {
	simulate(t, 1, func(w *world) {
		name := w.beginBlocked()
		status, err := w.moves.Get(w.ctx, name)
		w.must(err)
		w.expect("the refusal", fmt.Sprint(w.moves.CheckIdle(w.ctx, status.Sources[0])), "is in the move "+name)
		w.must(w.moves.Cancel(w.ctx, name))
		w.finish(name)
		w.must(w.moves.CheckIdle(w.ctx, status.Sources[0]))
	})
}
