// Package move is the controller's part in moves: it takes each journal through its phases.
package move

import (
	"context"
	"encoding/json"
	"errors"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/kube/workers"
)

const (
	// A step follows each change of a journal or a report at once, and otherwise one of these.
	eagerPoll = 100 * time.Millisecond // while a claim may be Lost, and Kubernetes has to act
	podPoll   = 250 * time.Millisecond
	slowPoll  = time.Second

	checkEvery = 5 * time.Second // while copying; later phases check at each step

	stepTimeout  = 30 * time.Second
	silence      = 4 * movestore.Heartbeat // after which a node counts as away
	stallTimeout = 2 * time.Minute         // in all, once the source is being fenced
	podTimeout   = time.Minute             // for a pod to run on the destination
	keepEnded    = time.Hour
)

// Pods are those of one namespace.
type Pods interface {
	List(ctx context.Context, options metav1.ListOptions) (*corev1.PodList, error)
	Evict(ctx context.Context, pod metav1.Object, dryRun bool) error
	Remove(ctx context.Context, pod metav1.Object, graceSeconds *int64) error
}

// Controller carries out moves. What it holds in memory only times its waits.
type Controller struct {
	Journals movestore.ConfigMaps
	Rebind   pvswap.Cluster
	Pods     func(namespace string) Pods
	Node     func(ctx context.Context, name string) (*corev1.Node, error)
	Raise    func(context.Context, *corev1.Event) error

	crew  workers.Crew
	mu    sync.Mutex
	nodes map[string]*hearing
}

// hearing is the last that a node has said.
type hearing struct {
	movestore.Reports
	at time.Time // zero for the first, which may be of any age
}

// Notice has a journal, which is new or has changed, carried out until ctx ends.
func (c *Controller) Notice(ctx context.Context, stored *corev1.ConfigMap) {
	hire := func() workers.Worker { return &run{c: c, name: stored.Name, began: time.Now()} }
	// The controller's own notes of progress need no answer.
	if j, err := movestore.Read(stored); err == nil && j.Phase != movestore.Undoing {
		c.crew.Ensure(ctx, stored.Name, hire)
	} else {
		c.crew.Wake(ctx, stored.Name, hire)
	}
}

// Hear takes the reports from a node plugin's pod.
func (c *Controller) Hear(pod *corev1.Pod) {
	heard := &hearing{}
	silent := json.Unmarshal([]byte(pod.Annotations[movestore.ReportsAnnotation]), &heard.Reports) != nil
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.nodes == nil {
		c.nodes = map[string]*hearing{}
	}
	before := c.nodes[pod.Spec.NodeName]
	if before != nil && (silent || before.At.Equal(heard.At)) {
		return
	}
	if before != nil {
		heard.at = time.Now()
	}
	c.nodes[pod.Spec.NodeName] = heard
	for key, report := range heard.Volumes {
		if before == nil || !before.present() || news(before.Volumes[key], report) {
			name, _ := movestore.SplitKey(key)
			c.crew.Nudge(name)
		}
	}
}

func news(before, after movestore.Report) bool {
	before.Bytes = after.Bytes
	return before != after
}

// Wait returns once all work has stopped, after the context of Notice has ended.
func (c *Controller) Wait() { c.crew.Wait() }

func (c *Controller) heard(node string) hearing {
	c.mu.Lock()
	defer c.mu.Unlock()
	if heard := c.nodes[node]; heard != nil {
		return *heard
	}
	return hearing{}
}

// run is the work on one journal.
type run struct {
	c     *Controller
	name  string
	began time.Time

	checked     time.Time // when a long copy was last compared with the cluster
	freed       bool      // the pods that were left on the source have been deleted once
	revertAsked time.Time // when it first found that the source cannot take the volumes back
	stalled     time.Duration
	stalledAt   time.Time // the last step, if it found the move stalled
}

// step is one look at a move.
type step struct {
	*run
	j        *movestore.Journal
	from, to hearing
	pause    time.Duration
	stuck    bool // it waits for something that may never come
}

// undoError is a reason to undo a move.
type undoError string

func (f undoError) Error() string { return string(f) }

func (r *run) Stop() {}

func (r *run) Step(ctx context.Context) time.Duration {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	pause, err := r.advance(ctx)
	switch {
	case err == nil:
		return pause
	case apierrors.IsConflict(err):
		return eagerPoll
	case errors.Is(err, pvswap.ErrUnreadable):
		klog.ErrorS(err, "Leaving a journal alone")
		return workers.Done
	}
	klog.ErrorS(err, "Will try again", "move", r.name)
	return slowPoll
}

func (r *run) advance(ctx context.Context) (time.Duration, error) {
	store := movestore.Store{ConfigMaps: r.c.Journals}
	stored, err := r.c.Rebind.GetJournal(ctx, r.name)
	if apierrors.IsNotFound(err) {
		return workers.Done, nil
	}
	if err != nil {
		return 0, err
	}
	j, err := movestore.Read(stored)
	if err != nil {
		return 0, err
	}
	phase := j.Phase
	if phase == movestore.Ended {
		if left := keepEnded - time.Since(j.Since); left > 0 {
			return left, nil
		}
		return workers.Done, store.Delete(ctx, j)
	}
	s := &step{run: r, j: j, from: r.c.heard(j.From), to: r.c.heard(j.To), pause: slowPoll}
	s.take(ctx)
	if err := store.Save(ctx, j); err != nil || j.Phase == phase {
		return s.pause, err
	}
	klog.InfoS("A move has entered a phase", "move", j.Name, "phase", j.Phase, "from", j.From, "to", j.To,
		"reason", j.Reason)
	return 0, nil
}

// take does what the phase asks for, and changes the journal in memory.
func (s *step) take(ctx context.Context) {
	j, shown := s.j, s.j.Waiting
	j.Waiting = ""
	err := s.backup(ctx)
	if err == nil {
		err = map[movestore.Phase]func(context.Context) error{
			movestore.Starting: s.start, movestore.Copying: s.copy, movestore.Fencing: s.fence,
			movestore.Stopping:  s.stop,
			movestore.Committed: s.bind, movestore.Cleaning: s.clean, movestore.Reverting: s.revert,
			movestore.Undoing: s.undo,
		}[j.Phase](ctx)
	}
	var reason undoError
	switch {
	case err == nil:
	case errors.As(err, &reason) && j.Phase.Undoable():
		j.Undo(string(reason))
	case apierrors.IsConflict(err) || errors.Is(err, pvswap.ErrWaiting):
		j.Waiting, s.pause = shown, eagerPoll
	default:
		klog.ErrorS(err, "Will try again", "move", j.Name, "phase", j.Phase)
		s.stall("for the API server, which says: " + err.Error())
	}
	s.countStall()
}

// backup keeps a committed move from being deleted. Before the commit, deleting it is one more way to cancel it.
func (s *step) backup(ctx context.Context) error {
	if !s.j.PastCommit() {
		return nil
	}
	stored, err := s.j.Lasting()
	if err != nil {
		return err
	}
	return s.c.Rebind.Backup(ctx, stored)
}

func (s *step) source(e movestore.Entry) movestore.Report {
	return s.from.Volumes[movestore.Key(s.name, e.PV)]
}

func (s *step) destination(e movestore.Entry) movestore.Report {
	return s.to.Volumes[movestore.Key(s.name, e.PV)]
}

func (s *step) every(holds func(movestore.Entry) bool) bool {
	for _, e := range s.j.Volumes {
		if !holds(e) {
			return false
		}
	}
	return true
}
