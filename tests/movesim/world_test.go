package movesim

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const tickEvery = 100 * time.Millisecond

func TestMain(m *testing.M) {
	klog.SetLogger(logr.Discard())
	m.Run()
}

// world is a cluster of nodes a and b on a fake clock, with the real controller and agents. One pod writes to two
// volumes on a.
type world struct {
	t          *testing.T
	ctx        context.Context
	goroutines sync.WaitGroup
	moves      movestore.Store

	mu     sync.Mutex // for all that follows
	random *rand.Rand
	serial int

	configMaps   table[*corev1.ConfigMap]
	pvs          table[*corev1.PersistentVolume]
	claims       table[*corev1.PersistentVolumeClaim]
	pods         table[*corev1.Pod]
	statuses     table[*v1alpha1.LocalPathNode]
	volumeMoves  table[*v1alpha1.VolumeMove]
	replacements table[*pvswap.Replacement]
	events       map[string]string // reasons, by name

	data           map[volume.ID]*stored
	wanted, mounts map[types.UID][]volume.ID
	acknowledged   map[string]int
	trash          []*stored
	hostPathPod    types.UID // whose mounts the driver does not see

	tampered  bool              // a user has deleted an object
	forced    bool              // a user has given up a lost destination
	forfeited map[volume.ID]int // the records of the copies that were given up so

	running              map[string]*process
	poweredOff, nodeGone map[string]bool
	diskFault            error
	budgetSpent          bool
	ballast              int // bytes in a first pass
	stopTime             time.Duration
	lossy                bool // calls are late, fail, or lose their answers

	cut      map[[2]string]int        // how many faults keep one party's packets from another
	disks    map[string]volume.DiskID // by node
	offline  map[volume.DiskID]bool
	requests map[string]int // to the API server, by party
	changed  broadcast      // any object

	writes     int
	check      func() // runs after each write
	afterWrite func() // runs before the writer has its answer
}

func newWorld(ctx context.Context, t *testing.T, seed uint64) *world {
	w := &world{
		t: t, ctx: ctx, random: rand.New(rand.NewPCG(seed, 0)), stopTime: 500 * time.Millisecond,
		afterWrite: func() {},
		configMaps: table[*corev1.ConfigMap]{}, pvs: table[*corev1.PersistentVolume]{},
		claims: table[*corev1.PersistentVolumeClaim]{},
		pods:   table[*corev1.Pod]{}, statuses: table[*v1alpha1.LocalPathNode]{},
		volumeMoves: table[*v1alpha1.VolumeMove]{}, replacements: table[*pvswap.Replacement]{},
		events: map[string]string{},
		data:   map[volume.ID]*stored{}, wanted: map[types.UID][]volume.ID{}, mounts: map[types.UID][]volume.ID{},
		acknowledged: map[string]int{},
		running:      map[string]*process{}, poweredOff: map[string]bool{}, nodeGone: map[string]bool{},
		forfeited: map[volume.ID]int{}, cut: map[[2]string]int{}, disks: map[string]volume.DiskID{},
		offline: map[volume.DiskID]bool{}, requests: map[string]int{},
	}
	w.moves, w.check = (&process{w: w, name: user, ctx: ctx}).store(), w.checkData
	return w
}

func simulate(t *testing.T, seed uint64, story func(*world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		w := newWorld(ctx, t, seed)
		defer w.goroutines.Wait()
		defer cancel()
		for _, name := range claimNames {
			w.provision(name)
		}
		for _, name := range parties {
			w.start(name)
		}
		w.goroutines.Go(func() {
			for sleep(ctx, tickEvery) {
				w.do(w.tick)
			}
		})
		w.await("the pod to run", func() bool { return w.podRunsOn("a") })
		w.do(func() { w.writes = 0 })
		story(w)
	})
}

func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

func (w *world) do(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
}

// fail reports only the first broken rule.
func (w *world) fail(format string, args ...any) {
	if !w.t.Failed() {
		w.t.Errorf("after write %d: %s", w.writes, fmt.Sprintf(format, args...))
	}
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) store(node, name string) *stored {
	if w.disks[node] == "" {
		w.disks[node] = volume.NewDiskID()
	}
	v := &stored{
		node: node, Volume: volume.Volume{
			ID: volume.NewID(w.disks[node], name), Name: name, Path: name, State: volume.Ready,
			Backend: volume.Dir,
		},
	}
	w.data[v.ID] = v
	return v
}

func (w *world) await(what string, holds func() bool) {
	w.t.Helper()
	for start := time.Now(); ; time.Sleep(tickEvery) {
		var done bool
		if w.do(func() { done = holds() }); done {
			return
		}
		if time.Since(start) > 10*time.Minute {
			all, err := w.moves.List(w.ctx)
			w.t.Fatalf("waited in vain for %s; the moves are at %+v (%v)", what, all, err)
		}
	}
}

func (w *world) podRunsOn(node string) bool {
	pod := w.pods[podName]
	return pod != nil && pod.Spec.NodeName == node && pod.DeletionTimestamp == nil && w.mounts[pod.UID] != nil
}

func (w *world) spec(from, to string) movestore.Spec {
	spec := movestore.Spec{From: from, To: to}
	w.do(func() {
		for _, pv := range w.pvs.sorted() {
			spec.Volumes = append(spec.Volumes, pv.DeepCopy())
		}
	})
	return spec
}

func (w *world) begin(spec movestore.Spec) string {
	w.t.Helper()
	name, err := w.moves.Begin(w.ctx, spec)
	w.must(err)
	return name
}

func (w *world) awaitStatus(name string, holds func(movestore.Summary) bool) movestore.Summary {
	w.t.Helper()
	for start := time.Now(); ; time.Sleep(min(tickEvery/5+time.Since(start)/20, 5*time.Second)) {
		status, err := w.moves.Get(w.ctx, name)
		if w.must(err); holds(status) {
			return status
		}
		if time.Since(start) > 20*time.Minute {
			w.t.Fatalf("the move is stuck at %+v", status)
		}
	}
}

func (w *world) awaitPhase(name string, phase v1alpha1.MovePhase) movestore.Summary {
	w.t.Helper()
	return w.awaitStatus(name, func(s movestore.Summary) bool { return s.Phase == phase })
}

// finish waits for a move to end and for all to be in order, and gives its status.
func (w *world) finish(name string) movestore.Summary {
	w.t.Helper()
	status := w.awaitPhase(name, v1alpha1.MoveEnded)
	w.checkSettledOn(home(status))
	return status
}

func home(ended movestore.Summary) string {
	if ended.Moved {
		return ended.To
	}
	return ended.From
}

func (w *world) checkSettledOn(node string) {
	w.t.Helper()
	w.await("the pod to run on "+node, func() bool { return w.podRunsOn(node) })
	w.await("each claim to have one copy, and no lock", func() bool {
		for _, name := range claimNames {
			if w.replacements[name] != nil || w.pvs[name] == nil ||
				w.data[pvinfo.ID(w.pvs[name])].State != volume.Ready {
				return false
			}
		}
		return len(w.data) == len(claimNames) && len(w.pvs) == len(claimNames)
	})
	w.do(func() {
		for _, pv := range w.pvs {
			if pvinfo.PinnedTo(pv) != node || pvinfo.Path(pv) != "/disk-"+node+"/"+pv.Name ||
				pv.Annotations["team"] != "shop" ||
				node == "b" && metav1.HasAnnotation(pv.ObjectMeta, pvinfo.LocalPathNode) ||
				pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimDelete {
				w.fail("the PV is %v", pv)
			}
		}
	})
}

// cancel reports whether it came in time.
func (w *world) cancel(name string) bool {
	err := w.moves.Cancel(w.ctx, name)
	if err != nil && !errors.Is(err, movestore.ErrCommitted) {
		w.t.Error(err)
	}
	return err == nil
}
