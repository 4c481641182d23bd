package movesim

import (
	"cmp"
	"encoding/json"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
)

// downgrade puts the world as v0.1.0 would have it at this point: each operation is a ConfigMap, in the JSON that
// that release wrote, and the nodes have said nothing. It needs the world's lock.
func (w *world) downgrade() {
	put := func(name, label, key string, uid types.UID, fields map[string]any) {
		text, err := json.Marshal(fields)
		w.must(err)
		w.configMaps.put(w, &corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Name: name, UID: uid, Labels: map[string]string{label: ""}},
			Data:       map[string]string{key: `{"version":1,` + string(text[1:])},
		})
	}
	lower := func(phase, otherwise string) string { return strings.ToLower(cmp.Or(phase, otherwise)) }
	for _, m := range w.volumeMoves {
		status := m.Status
		if status.Phase == "" {
			status.From, status.Volumes = m.Spec.Plan.From, m.Spec.Plan.Volumes
		}
		put(m.Name, v1alpha1.MoveConfigMapLabel, "move.json", m.UID, map[string]any{
			"from": status.From, "to": m.Spec.To, "volumes": status.Volumes, "pods": status.Pods,
			"phase": lower(string(status.Phase), "starting"), "since": status.Since.Time,
			"stopped": status.Evicted.Time,
		})
		for _, v := range w.data {
			v.Move = strings.Replace(v.Move, m.ID(), m.Name, 1)
		}
	}
	for _, r := range w.replacements {
		put("rebind-"+r.Name, v1alpha1.ReplacementConfigMapLabel, "journal.json", r.UID, map[string]any{
			"operation": "move", "owner": v1alpha1.MoveName(r.Spec.Move), "old": r.Spec.Old, "new": r.Spec.New,
			"phase": lower(string(r.Status.Phase), "requested"),
		})
	}
	clear(w.volumeMoves)
	clear(w.replacements)
	clear(w.statuses)
}

func TestAMoveOfTheLastReleaseFinishesFromAnyStep(t *testing.T) {
	for _, late := range parties {
		t.Run(late+" comes last", func(t *testing.T) {
			atEveryStep(t, 2, func(w *world, _ string) {
				w.downgrade()
				for _, party := range parties {
					w.outage(party, true,
						map[bool]time.Duration{false: time.Second, true: 10 * time.Second}[party == late])
				}
			}, func(w *world, name string) {
				w.await("the import", func() bool { return w.volumeMoves[name] != nil })
				if status := w.finish(name); !status.Moved {
					w.t.Errorf("it ended with %+v", status)
				}
				w.await("the ConfigMaps to go", func() bool { return len(w.configMaps) == 0 })
			})
		})
	}
}

func TestAnImportCanBeCutOffAtAnyStep(t *testing.T) {
	for cutAt := range 14 {
		simulate(t, 1, func(w *world) {
			w.do(func() { w.stopTime = 5 * time.Second })
			name := w.begin(w.spec("a", "b"))
			w.await("the pod to be evicted", func() bool { return w.pods[podName].DeletionTimestamp != nil })
			w.do(func() {
				w.downgrade()
				w.outage(controller, true, time.Second)
				w.outage("a", true, 20*time.Second)
				w.outage("b", true, 20*time.Second)
				w.writes, w.afterWrite = 0, func() {
					if w.writes == cutAt+1 {
						w.outage(controller, true, time.Second)
					}
				}
			})
			w.await("the import", func() bool { return w.volumeMoves[name] != nil })
			if status := w.finish(name); !status.Moved {
				w.t.Errorf("cut off after write %d, it ended with %+v", cutAt+1, status)
			}
		})
	}
}

func TestAnImportTakesThePlaceOfARefusedReplacement(t *testing.T) {
	simulate(t, 1, func(w *world) {
		name := w.beginBlocked()
		w.do(func() {
			locks := values(w.replacements)
			w.downgrade()
			for _, refused := range locks {
				refused.UID, refused.Status.Phase = "", v1alpha1.ReplacementRefused
				w.replacements.put(w, &refused)
			}
			w.budgetSpent = false
			for _, party := range parties {
				w.outage(party, true, time.Second)
			}
		})
		w.await("the import", func() bool { return w.volumeMoves[name] != nil })
		if status := w.finish(name); !status.Moved {
			w.t.Errorf("it ended with %+v", status)
		}
	})
}

// Such a source would take the end of the move for leave to erase its copy, which is the only one left.
func TestAMoveOutlastsASilentSourceOfTheLastRelease(t *testing.T) {
	simulate(t, 1, func(w *world) {
		name := w.commitThenLose(false)
		w.do(func() {
			w.stop("a", false)
			delete(w.statuses, "a")
			w.outage(controller, true, time.Second)
		})
		w.must(w.moves.Revert(w.ctx, name))
		time.Sleep(10 * time.Minute)
		status, err := w.moves.Get(w.ctx, name)
		w.must(err)
		w.expect("what it waits for", status.Waiting, "for its Node to be deleted")
	})
}
