package move

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// store is the API server's objects of one kind, with no finalizers and no conflicts.
type store[T interface {
	metav1.Object
	DeepCopy() T
}] map[string]T

func (s store[T]) Get(_ context.Context, name string) (found T, err error) {
	if found, exists := s[name]; exists {
		return found.DeepCopy(), nil
	}
	return found, apierrors.NewNotFound(schema.GroupResource{}, name)
}

func (s store[T]) Create(ctx context.Context, o T) error {
	o.SetUID(types.UID("new-" + o.GetName()))
	return s.Update(ctx, o)
}

func (s store[T]) Update(_ context.Context, o T) error         { s[o.GetName()] = o.DeepCopy(); return nil }
func (s store[T]) UpdateStatus(ctx context.Context, o T) error { return s.Update(ctx, o) }
func (s store[T]) Delete(_ context.Context, o T) error         { delete(s, o.GetName()); return nil }

// unlisted is a store whose lists are empty.
type unlisted[T interface {
	metav1.Object
	DeepCopy() T
}, List any] struct{ store[T] }

func (unlisted[T, List]) List(context.Context, metav1.ListOptions) (*List, error) {
	return new(List), nil
}

type noPods struct{ Pods }

func (noPods) List(context.Context, metav1.ListOptions) (*corev1.PodList, error) {
	return &corev1.PodList{}, nil
}

// bench has one move of the PVs "data" and "log" from a to b, which has their standbys. The test plays the nodes.
type bench struct {
	*testing.T
	worker  *worker
	moves   store[*v1alpha1.VolumeMove]
	pvs     store[*corev1.PersistentVolume]
	nodes   store[*corev1.Node]
	reports map[string]map[string]v1alpha1.MoveReport // by node and PV
	events  []string

	lacksShare bool // each node says so
}

func idOn(node, pv string) volume.ID { return volume.ID(strings.Repeat(node, 16) + "-00000000-" + pv) }

var instant = metav1.NewTime(time.Date(1999, 12, 31, 23, 59, 0, 0, time.UTC))

func newBench(t *testing.T, cause v1alpha1.FailoverCause) *bench {
	b := &bench{
		T: t, moves: store[*v1alpha1.VolumeMove]{}, pvs: store[*corev1.PersistentVolume]{},
		nodes: store[*corev1.Node]{"a": {}, "b": {}}, reports: map[string]map[string]v1alpha1.MoveReport{},
	}
	claims := store[*corev1.PersistentVolumeClaim]{}
	spec := movestore.Spec{From: "a", To: "b", Failover: cause, Contents: map[string]v1alpha1.Content{}}
	for _, name := range []string{"data", "log"} {
		meta := metav1.ObjectMeta{Name: name, UID: types.UID(name)}
		claims[name] = &corev1.PersistentVolumeClaim{ObjectMeta: meta}
		claims[name].Spec.VolumeName, claims[name].Status.Phase = name, corev1.ClaimBound
		pv := &corev1.PersistentVolume{ObjectMeta: meta}
		pv.Annotations = map[string]string{v1alpha1.StandbyAnnotation: `{"volume":"` + string(idOn("a", name)) +
			`","node":"b","token":"t","group":["data","log"]}`}
		pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{
			Driver: volume.DriverName, VolumeHandle: string(idOn("a", name)),
		}
		pv.Spec.ClaimRef, pv.Status.Phase = &corev1.ObjectReference{Name: name, UID: meta.UID}, corev1.VolumeBound
		if b.pvs[name], spec.Volumes = pv, append(spec.Volumes, pv); cause != "" {
			spec.Contents[name] = v1alpha1.ContentStandby
		}
	}
	moves := movestore.Store{
		Moves:      unlisted[*v1alpha1.VolumeMove, v1alpha1.VolumeMoveList]{b.moves},
		ConfigMaps: unlisted[*corev1.ConfigMap, corev1.ConfigMapList]{},
	}
	name, err := moves.Begin(t.Context(), spec)
	if err != nil {
		t.Fatal(err)
	}
	b.worker = &worker{name: name, Controller: &Controller{nodes: map[string]nodeReports{}, Options: Options{
		Store: moves, Node: b.nodes.Get, Pods: func(string) Pods { return noPods{} },
		Swaps: pvswap.Store{
			Replacements: unlisted[*pvswap.Replacement, v1alpha1.VolumeReplacementList]{store[*pvswap.Replacement]{}},
			ConfigMaps:   moves.ConfigMaps, Volumes: b.pvs, Moves: b.moves,
			Claims: func(string) kube.Objects[*corev1.PersistentVolumeClaim] { return claims },
		},
		Raise: func(_ context.Context, e *corev1.Event) error {
			b.events = append(b.events, e.Reason+": "+e.Message)
			return nil
		},
	}}}
	return b
}

func (b *bench) move() *v1alpha1.VolumeMove { return b.moves[b.worker.name] }

func (b *bench) setReady() {
	b.nodes["a"].Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
}

func (b *bench) say(node string, change func(pv string, report *v1alpha1.MoveReport)) {
	if b.reports[node] == nil {
		b.reports[node] = map[string]v1alpha1.MoveReport{}
	}
	for _, pv := range []string{"data", "log"} {
		report := b.reports[node][pv]
		change(pv, &report)
		b.reports[node][pv] = report
	}
}

func (b *bench) arrive() {
	b.say("b", func(pv string, r *v1alpha1.MoveReport) {
		r.Arrived.ID, r.Instant, r.LossSeconds = idOn("b", pv), instant, 42
	})
}

// want takes steps for a time, and then checks the phase.
func (b *bench) want(after time.Duration, phase v1alpha1.MovePhase) {
	b.Helper()
	for began := time.Now(); time.Since(began) < after && b.move().Status.Phase != v1alpha1.MoveEnded; {
		for node, reports := range b.reports {
			said := nodeReports{byKey: map[string]v1alpha1.MoveReport{}, received: time.Now(), lacksShare: b.lacksShare}
			for pv, report := range reports {
				said.byKey[b.move().ID()+"/"+pv] = report
			}
			b.worker.nodes[node] = said
		}
		for _, pv := range b.pvs {
			pv.Status.Phase = corev1.VolumeBound
		}
		time.Sleep(b.worker.Step(b.Context()))
	}
	if status := b.move().Status; status.Phase != phase {
		b.Fatalf("the move is in %s, want %s: %+v", status.Phase, phase, status)
	}
}

func TestAFailoverNeedsNoSource(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t, v1alpha1.CauseDeleted)
		delete(b.nodes, "a")
		b.say("b", func(string, *v1alpha1.MoveReport) {})
		b.want(2*stallTimeout, v1alpha1.MovePromoting)
		b.arrive()
		b.want(time.Second, v1alpha1.MoveCommitted)
		b.say("b", func(_ string, r *v1alpha1.MoveReport) { r.Done = v1alpha1.MoveCommitted })
		b.want(time.Millisecond, v1alpha1.MoveEnded)

		if s := movestore.Summarize(b.move()); !s.Moved || !s.Instant.Equal(instant.Time) || s.LossSeconds != 42 {
			t.Errorf("the summary is %+v", s)
		}
		pv := b.pvs["data"]
		if from := pvinfo.FailedOverFrom(pv); pvinfo.ID(pv) != idOn("b", "data") || len(from) != 1 ||
			from[0] != idOn("a", "data") || pv.Annotations[v1alpha1.StandbyAnnotation] != "" {
			t.Errorf("the PV is %+v", pv)
		}
		last := b.events[len(b.events)-1]
		for _, want := range []string{"FailedOver: ", "the standby", "1999-12-31T23:59:00Z", "42s", "trash"} {
			if !strings.Contains(last, want) {
				t.Errorf("the event lacks %q: %s", want, last)
			}
		}
	})
}

func TestAFailoverWaitsForALiveSourceToStopItsPods(t *testing.T) {
	for name, stop := range map[string]func(*bench){
		"fenced": func(b *bench) { b.say("a", func(_ string, r *v1alpha1.MoveReport) { r.Fenced = true }) },
		"off":    func(b *bench) { b.nodes["a"].Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeOutOfService}} },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b := newBench(t, v1alpha1.CauseRequested)
				b.setReady()
				b.arrive()
				b.want(2*stallTimeout, v1alpha1.MoveFencing)
				stop(b)
				b.want(time.Second, v1alpha1.MoveCommitted)
			})
		})
	}
}

func TestWhatEndsAFailoverAndLeavesThePVs(t *testing.T) {
	for reason, spoil := range map[string]func(*bench){
		"different instants": func(b *bench) {
			b.say("b", func(pv string, r *v1alpha1.MoveReport) {
				r.Instant.Time = instant.Add(time.Duration(len(pv)) * time.Second)
			})
		},
		"maxDataLoss":      func(b *bench) { b.move().Spec.MaxLossSeconds = new(int64(41)) },
		"is ready again":   (*bench).setReady,
		"given no content": func(b *bench) { b.move().Spec.Plan.Volumes[1].Content = "" },
		"only a failover":  func(b *bench) { b.move().Spec.Failover = "" },
		"no whole copy": func(b *bench) {
			b.reports["b"]["log"] = v1alpha1.MoveReport{Error: "no whole copy", Permanent: true, Done: "Undoing"}
		},
	} {
		t.Run(reason, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b := newBench(t, v1alpha1.CauseSilent)
				b.arrive()
				b.say("b", func(_ string, r *v1alpha1.MoveReport) { r.Done = v1alpha1.MoveUndoing })
				spoil(b)
				b.want(time.Second, v1alpha1.MoveEnded)
				if got := b.move().Status.Reason; !strings.Contains(got, reason) || b.pvs["data"].UID != "data" {
					t.Errorf("the reason is %q, and the PV %+v", got, b.pvs["data"])
				}
			})
		})
	}
}

func TestAMoveUsesTheStandbysOfAWholeGroupOnly(t *testing.T) {
	for volumes, want := range map[int]string{1: "", 2: "Standbyt"} {
		synctest.Test(t, func(t *testing.T) {
			b := newBench(t, "")
			plan := b.move().Spec.Plan
			plan.Volumes = plan.Volumes[:volumes]
			b.want(time.Second, v1alpha1.MoveCopying)
			if v := b.move().Status.Volumes[0]; string(v.Content)+v.Token != want {
				t.Errorf("of %d volumes the first is %+v", volumes, v)
			}
		})
	}
}
