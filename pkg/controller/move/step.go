package move

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/kube/workers"
)

// worker is the work on the moves of one name.
type worker struct {
	*Controller
	name string
	timers
}

// timers are what is remembered of one move between its steps.
type timers struct {
	uid        types.UID
	began      time.Time // when this controller first saw it
	checked    time.Time // when a long copy was last compared with the cluster
	podsFreed  bool      // the pods that were left on the source have been deleted once
	revertSeen time.Time // when it first found that the source cannot take the volumes back
	stalledFor time.Duration
	stalledAt  time.Time // the last step, if it found the move stalled
}

// step is one look at a move. It changes the status in memory.
type step struct {
	*worker
	move     *v1alpha1.VolumeMove
	status   *v1alpha1.VolumeMoveStatus
	from, to nodeReports

	delay   time.Duration // until the next step
	stalled bool
}

// undoError is a reason to undo a move.
type undoError string

func (f undoError) Error() string { return string(f) }

func undof(format string, args ...any) error { return undoError(fmt.Sprintf(format, args...)) }

func (w *worker) Stop() {}

func (w *worker) Step(ctx context.Context) time.Duration {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	m, err := w.Store.Moves.Get(ctx, w.name)
	if apierrors.IsNotFound(err) {
		return workers.Done
	}
	delay, importing := slowPoll, false
	if err == nil && m.Status.Phase == "" {
		importing, err = kube.Importing(ctx, w.Store.ConfigMaps, v1alpha1.MoveConfigMapLabel, m)
	}
	switch {
	case err != nil || importing:
	case m.Status.Phase == v1alpha1.MoveEnded:
		delay, err = w.expire(ctx, m)
	default:
		delay, err = w.advance(ctx, m)
	}
	if kube.IsStale(err) {
		return fastPoll
	}
	if err != nil {
		klog.ErrorS(err, "Will try again", "move", w.name)
		return slowPoll
	}
	return delay
}

// expire lets an ended move be deleted, and deletes it once its time to live is over.
func (w *worker) expire(ctx context.Context, m *v1alpha1.VolumeMove) (time.Duration, error) {
	if kube.SetInProgress(m, false) {
		return 0, w.Store.Moves.Update(ctx, m)
	}
	if m.Spec.TTLSecondsAfterFinished == nil {
		return workers.Done, nil
	}
	if left := time.Until(m.Status.Since.Add(time.Duration(*m.Spec.TTLSecondsAfterFinished) * time.Second)); left > 0 {
		return left, nil
	}
	return workers.Done, w.Store.Moves.Delete(ctx, m)
}

func (w *worker) advance(ctx context.Context, m *v1alpha1.VolumeMove) (time.Duration, error) {
	if w.uid != m.UID {
		w.timers = timers{uid: m.UID, began: time.Now()}
	}
	before := m.Status.DeepCopy()
	s := &step{worker: w, move: m, status: &m.Status, delay: slowPoll}
	s.from, _ = w.reportsOf(m.Status.From)
	s.to, _ = w.reportsOf(m.Spec.To)
	s.take(ctx)
	// Once pods are stopped, only the move says how to get them going again. Until then it can simply be deleted.
	needed := s.status.Phase == v1alpha1.MoveStopping || s.status.Committed()
	if needed && m.DeletionTimestamp == nil && kube.SetInProgress(m, true) {
		if err := w.Store.Moves.Update(ctx, m); err != nil {
			return 0, err
		}
	}
	display(m)
	if equality.Semantic.DeepEqual(before, s.status) {
		return s.delay, nil
	}
	if err := w.Store.Moves.UpdateStatus(ctx, m); err != nil || s.status.Phase == before.Phase {
		return s.delay, err
	}
	klog.InfoS("A move has entered a phase", "move", m.Name, "phase", s.status.Phase,
		"from", s.status.From, "to", m.Spec.To, "reason", s.status.Reason)
	return 0, nil
}

// cancelled reports whether a move that can still be undone is asked to be.
func cancelled(m *v1alpha1.VolumeMove) bool {
	return m.Status.Phase.Undoable() && (m.Spec.Cancel || m.DeletionTimestamp != nil)
}

// take does what the phase asks for.
func (s *step) take(ctx context.Context) {
	status, wasWaiting := s.status, s.status.Waiting
	status.Waiting = ""
	var reason undoError
	switch err := s.runPhase(ctx); {
	case err == nil:
	case errors.As(err, &reason) && status.Phase.Undoable():
		status.Undo(string(reason))
	case apierrors.IsConflict(err) || errors.As(err, new(pvswap.WaitError)):
		status.Waiting, s.delay = wasWaiting, fastPoll
	default:
		klog.ErrorS(err, "Will try again", "move", s.name, "phase", status.Phase)
		s.stall("for the API server, which says: " + err.Error())
	}
	s.countStall()
}

func (s *step) runPhase(ctx context.Context) error {
	if s.status.Phase != "" && cancelled(s.move) {
		return undoError(movestore.Cancelled)
	}
	run, known := map[v1alpha1.MovePhase]func(context.Context) error{
		"":                     s.plan,
		v1alpha1.MoveStarting:  s.start,
		v1alpha1.MoveCopying:   s.copy,
		v1alpha1.MovePromoting: s.promote,
		v1alpha1.MoveFencing:   s.fence,
		v1alpha1.MoveStopping:  s.stop,
		v1alpha1.MoveCommitted: s.bind,
		v1alpha1.MoveCleaning:  s.clean,
		v1alpha1.MoveReverting: s.revert,
		v1alpha1.MoveUndoing:   s.undo,
	}[s.status.Phase]
	if !known {
		s.await("for the release of the controller that began it")
		return nil
	}
	return run(ctx)
}

// display fills in the conditions and the columns, which follow from the rest of the status.
func display(m *v1alpha1.VolumeMove) {
	status, summary := &m.Status, movestore.Summarize(m)
	for _, condition := range []metav1.Condition{
		v1alpha1.Condition(v1alpha1.ConditionComplete, summary.Moved, string(summary.Phase), summary.Doing()),
		v1alpha1.Condition(v1alpha1.ConditionFailed, summary.Ended() && !summary.Moved, string(summary.Phase),
			status.Reason),
		v1alpha1.Condition(v1alpha1.ConditionCommitted, status.Committed(), string(summary.Phase), ""),
	} {
		meta.SetStatusCondition(&status.Conditions, condition)
	}
	var names []string
	for _, v := range placement.Of(summary).Volumes {
		names = append(names, v.String())
	}
	status.Claims, status.Progress = strings.Join(names, ","), "100%"
	if !status.Committed() && !summary.Moved {
		status.Progress = fmt.Sprintf("%d%%", 100*summary.Bytes/max(summary.Total, 1))
	}
}

func (s *step) source(v v1alpha1.MoveVolume) v1alpha1.MoveReport { return s.from.byKey[s.move.Key(v)] }

func (s *step) destination(v v1alpha1.MoveVolume) v1alpha1.MoveReport {
	return s.to.byKey[s.move.Key(v)]
}

func (s *step) every(holds func(v1alpha1.MoveVolume) bool) bool {
	return !slices.ContainsFunc(s.status.Volumes, func(v v1alpha1.MoveVolume) bool { return !holds(v) })
}

// forced reports whether pods that no controller would recreate may be deleted. A revert always allows that.
func (s *step) forced() bool {
	return s.move.Spec.Force || s.status.Phase == v1alpha1.MoveReverting || s.status.UndoneIn == v1alpha1.MoveReverting
}

// hurry has the next step follow soon while a phase is young. It is for waits that no report ends.
func (s *step) hurry() {
	if time.Since(s.status.Since.Time) < hurryFor {
		s.delay = min(s.delay, podPoll)
	}
}

// awaitKubernetes reports whether an error is a pvswap.WaitError, and then has the next step follow soon.
func (s *step) awaitKubernetes(err error, note func(waiting string)) bool {
	waiting, is := errors.AsType[pvswap.WaitError](err)
	if is {
		s.delay = fastPoll
		note(string(waiting))
	}
	return is
}
