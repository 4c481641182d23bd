package follow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/workers"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	fastestRetry, slowestRetry = 100 * time.Millisecond, 5 * time.Minute
	// While a move is under way, a change of its phase is noticed at once.
	resyncInterval = 10 * time.Second
	// A failure that may pass by itself gets its event after this long.
	patience = 10 * time.Minute
	// Without a PV for this long, the claim counts as deleted.
	missingFor = time.Hour
)

var errLater = volume.ErrBusy.Errorf("the move has yet to go on")

// sender looks after the followers of one volume that is leaving, or has left.
type sender struct {
	*Service
	source volume.ID

	early   map[string]bool // by name: sent before the commit, or not to be
	handed  map[string]bool // by name: in use on the new node
	refused map[string]bool // by name: at the last try
	waiting time.Time       // since the last change for the better
	noPV    time.Time
	phase   v1alpha1.MovePhase
}

func (w *sender) Stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if l := w.leaving[w.source]; l != nil && w.phase == "" {
		delete(w.leaving, w.source)
	} else if l != nil {
		l.bytesLeft = 0
	}
}

func (w *sender) Step(ctx context.Context) time.Duration {
	if w.waiting.IsZero() {
		w.forget()
	}
	err := w.step(ctx)
	if err == nil {
		return workers.Done
	}
	if errors.Is(err, errLater) {
		w.waiting = time.Now()
		return resyncInterval
	}
	if !errors.Is(err, volume.ErrBusy) && ctx.Err() == nil {
		klog.ErrorS(err, "Snapshots cannot follow their volume yet", "volume", w.source)
	}
	return min(max(time.Since(w.waiting)/2, fastestRetry), slowestRetry)
}

func (w *sender) forget() {
	w.early, w.handed, w.refused, w.waiting = map[string]bool{}, map[string]bool{}, map[string]bool{}, time.Now()
}

// step gives nil once nothing is left to do, unless a move wakes it again.
func (w *sender) step(ctx context.Context) error {
	n, followers, err := w.look(ctx)
	if err != nil {
		return err
	}
	if len(followers) == 0 {
		return w.removeNote(ctx, n)
	}
	// From here on, a change of phase ends what a step in Copying sends.
	early, endEarly := context.WithCancel(ctx)
	defer endEarly()
	w.withLeaving(w.source, func(l *leaving) { l.endEarly = endEarly })
	w.count(followers)
	active, named, err := w.findMoves(ctx)
	if err != nil {
		return err
	}
	if n == nil && named != nil {
		if n, err = w.writeNote(ctx, named); err != nil {
			return err
		}
	}
	if n == nil {
		return nil
	}
	for i := range followers {
		followers[i].PV = n.PV
	}
	switch {
	case active == nil:
		return w.afterMove(ctx, n, followers, true)
	case active != named:
		w.count(nil)
		return errLater
	case active.Status.Phase.Undoable():
		return w.beforeCommit(ctx, early, active, followers)
	}
	settled := active.Status.Phase == v1alpha1.MoveCleaning
	return w.afterMove(ctx, n, followers, settled)
}

// findMoves gives the active move of this volume or of a successor, and the move that takes this one away or has done
// so. They may be one, and either may be nil.
func (w *sender) findMoves(ctx context.Context) (active, named *v1alpha1.VolumeMove, _ error) {
	moves, err := w.moves(ctx)
	for i := range moves {
		m := &moves[i]
		if m.Status.Active() && hasNamesake(m, w.source) {
			active = m
		}
		names := slices.ContainsFunc(m.Status.Volumes, func(v v1alpha1.MoveVolume) bool { return v.Source == w.source })
		if names && isPlanned(m) && !isTurnedBack(m) && (m == active || named == nil && m.Status.Committed()) {
			named = m
		}
	}
	var phase v1alpha1.MovePhase
	if active != nil {
		phase = active.Status.Phase
	}
	if err == nil && phase != w.phase {
		w.phase, w.waiting = phase, time.Now()
		if phase.Undoable() && phase != "" || active != named && active != nil {
			clear(w.handed)
		}
	}
	return active, named, err
}

// beforeCommit sends drafts while the pods run. A move with a rate keeps all of that for its volumes.
func (w *sender) beforeCommit(ctx, early context.Context, m *v1alpha1.VolumeMove, followers []follower) error {
	for _, f := range followers {
		if f.Repository != nil {
			if err := w.Peers.Expect(ctx, m.Spec.To, f.Follower); err != nil {
				return err
			}
		}
	}
	if m.Status.Phase != v1alpha1.MoveCopying || m.Spec.BytesPerSecond > 0 {
		return errLater
	}
	for _, f := range followers {
		if w.early[f.name()] || f.isUnbound() {
			continue
		}
		f.Early, f.Spare = true, w.softBytes(m)
		err := w.send(early, m.Spec.To, f)
		if errors.Is(err, volume.ErrBusy) {
			return err
		}
		w.early[f.name()] = true // whatever has failed is tried again after the commit
	}
	return errLater
}

// softBytes is the room that a move's volumes need and have not reserved.
func (w *sender) softBytes(m *v1alpha1.VolumeMove) (bytes int64) {
	for _, moved := range m.Status.Volumes {
		v, err := w.Engine.Get(moved.Source)
		switch {
		case err != nil || v.Hard() || moved.Content != "":
		case v.Unmeasured:
			bytes += max(v.Size, m.Status.TotalBytes)
		default:
			bytes += v.UsedBytes + v.UsedBytes/8 // it may have grown
		}
	}
	return bytes
}

// afterMove goes by the PV. Until the move is settled it may be reverted, so nothing is given up.
func (w *sender) afterMove(ctx context.Context, n *note, followers []follower, settled bool) error {
	if v, err := w.Engine.Get(w.source); err == nil && v.State == volume.Ready && settled {
		w.count(nil)
		for _, f := range followers {
			if err := w.takeBack(ctx, f); err != nil {
				return err
			}
		}
		return w.removeNote(ctx, n)
	}
	pv, err := get(ctx, w.Client.Volumes().Get, n.PV)
	if kube.IgnoreNotFound(err) != nil {
		return err
	}
	if err != nil || !pvinfo.Succeeds(pv, w.source) {
		if w.noPV = cmp.Or(w.noPV, time.Now()); time.Since(w.noPV) > missingFor {
			return w.removeNote(ctx, n)
		}
		return volume.ErrBusy.Errorf("no PV has taken the volume's place")
	}
	w.noPV = time.Time{}
	to, err := w.Peers.NodeName(ctx, pvinfo.PinnedTo(pv))
	if err != nil {
		return err
	}
	if err := w.handAll(ctx, pv, to, followers, settled); err != nil || !settled {
		return cmp.Or(err, errLater)
	}
	return w.removeNote(ctx, n)
}

// handAll lets no follower hold up another.
func (w *sender) handAll(
	ctx context.Context, pv *corev1.PersistentVolume, to string, followers []follower, settled bool,
) (failure error) {
	for _, f := range followers {
		was := w.handed[f.name()]
		hand := w.handSnapshot
		if f.Repository != nil {
			hand = w.handRepository
		}
		err := hand(ctx, to, f, settled)
		if !was && w.handed[f.name()] {
			w.waiting = time.Now()
		}
		w.refused[f.name()] = err != nil && (isRefusal(err) || time.Since(w.waiting) > patience)
		if w.refused[f.name()] && !w.handed[f.name()] && ctx.Err() == nil {
			w.warn(ctx, pv, to, f.Follower, err)
		}
		w.count(followers)
		if failure == nil || errors.Is(failure, volume.ErrBusy) {
			failure = cmp.Or(err, failure)
		}
	}
	return failure
}

func isRefusal(err error) bool {
	return errors.Is(err, volume.ErrNoSpace) || errors.Is(err, volume.ErrRefused) || errors.Is(err, volume.ErrInvalid)
}

// count sets what Pending gives.
func (w *sender) count(followers []follower) {
	var bytes int64
	for _, f := range followers {
		if !w.handed[f.name()] && !w.refused[f.name()] {
			bytes += max(f.Bytes, 1)
		}
	}
	w.withLeaving(w.source, func(l *leaving) { l.bytesLeft = bytes })
}

func (w *sender) warn(ctx context.Context, pv *corev1.PersistentVolume, to string, f nodeapi.Follower, cause error) {
	ref := pv.Spec.ClaimRef
	if ref == nil {
		return
	}
	what := "The claim's earlier scheduled snapshots are"
	if f.Snapshot != nil && f.Snapshot.SnapshotBinding != nil {
		what = "VolumeSnapshot " + f.Snapshot.SnapshotBinding.Name + " is"
	}
	message := fmt.Sprintf("%s still on node %s, and not on node %s: %.600s. Keep node %[2]s; it tries again by itself",
		what, w.Node, to, cause.Error())
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	about := kube.ClaimRef(ref.Namespace, ref.Name, ref.UID)
	event := kube.NewWarning(about, volume.EventSnapshotsLeft, message, w.source, what)
	if err := w.Client.Raise(ctx, event); err != nil {
		klog.ErrorS(err, "Cannot raise an event", "message", message)
	}
}
