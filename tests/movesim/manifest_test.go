package movesim

import (
	"context"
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
