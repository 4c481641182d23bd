package move

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Standbys is the part of standby.Service that moves use.
type Standbys interface {
	HandOver(context.Context, *v1alpha1.VolumeMove, v1alpha1.MoveVolume, engine.MoveWatcher)
	Promote(
		ctx context.Context, m *v1alpha1.VolumeMove, v v1alpha1.MoveVolume, size int64, waiting func(string),
	) (engine.Volume, v1alpha1.StandbyReport, error)
	Yield(*v1alpha1.VolumeMove, v1alpha1.MoveVolume)
	Release(move, pv string)
}

// FailoverEngine is what failovers need beside Engine.
type FailoverEngine interface {
	Supersede(volume.ID) error
	StopWriters(volume.ID) error
	Demote(id volume.ID, keep string) error
}

// Failovers are the Options for moves whose volumes have a content. Without them only streams work.
type Failovers struct {
	Standbys Standbys
	Engine   FailoverEngine
	// Substitute makes the Arrived copy of a PV from its last backup, whose instant it gives, or else empty.
	Substitute func(
		ctx context.Context, key string, pv *corev1.PersistentVolume, fromBackup bool,
	) (engine.Volume, metav1.Time, error)
	// Trashed tells a claim that its Diverged volume is in the trash.
	Trashed func(context.Context, engine.Volume)
}

// takeFailoverPhase is takePhase for a source that is there to hear of its failover.
func (s *sender) takeFailoverPhase(ctx context.Context, m *v1alpha1.VolumeMove) (err error) {
	if m.Status.Phase == v1alpha1.MoveFencing && m.Spec.Failover == v1alpha1.CauseDiskLost &&
		!slices.ContainsFunc(m.Status.Volumes, func(v v1alpha1.MoveVolume) bool { return !s.InService(v.Source) }) {
		s.report(func(r *v1alpha1.MoveReport) { r.Error, r.Permanent = "its disk is back", true })
		return nil
	}
	done := v1alpha1.MoveReport{Done: m.Status.Phase}
	switch m.Status.Phase {
	case v1alpha1.MovePromoting:
		return nil
	case v1alpha1.MoveUndoing:
		s.stopSending()
		if err = s.Engine.Unfence(s.id); errors.Is(err, volume.ErrNotFound) || errors.Is(err, volume.ErrOffline) {
			err = nil // a fence that is left is settled by the PV
		}
	default: // it goes to the trash as a leftover
		if done.Fenced, err = true, s.giveWay(m); err == nil && m.Spec.Failover != v1alpha1.CauseDrained {
			s.keepStopped(ctx)
		}
	}
	if err == nil {
		s.report(func(r *v1alpha1.MoveReport) { *r = done })
	}
	return err
}

// giveWay does not depend on the disk, which may be what has failed.
func (s *sender) giveWay(m *v1alpha1.VolumeMove) error {
	if m.Spec.Failover == v1alpha1.CauseDrained {
		if err := s.Engine.Fence(s.id); err != nil {
			return err
		}
	} else if err := s.Failovers.Engine.Supersede(s.id); errors.Is(err, volume.ErrBusy) {
		return err
	} else if err != nil {
		klog.InfoS("Cannot record that a failover takes a volume's place", "volume", s.id, "err", err)
	}
	return s.Failovers.Engine.StopWriters(s.id)
}

// keepStopped needs no API server. A kubelet restarts what is killed, and a lost disk may come back.
func (s *sender) keepStopped(ctx context.Context) {
	if s.stopTask != nil {
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	ended := make(chan struct{})
	s.stopTask = func() { cancel(); <-ended }
	go func() {
		defer close(ended)
		marked := false
		wait.UntilWithContext(ctx, func(context.Context) {
			marked = marked || s.Failovers.Engine.Supersede(s.id) == nil
			if err := s.Failovers.Engine.StopWriters(s.id); err != nil {
				klog.V(1).InfoS("Cannot stop the pods of a volume that fails over", "volume", s.id, "err", err)
			}
		}, time.Second)
	}()
}

// handOver is offer for a move to the standby.
func (s *sender) handOver(ctx context.Context, m *v1alpha1.VolumeMove, v v1alpha1.MoveVolume) {
	if s.stopTask != nil {
		return
	}
	s.mu.Lock()
	move, key := s.activeMove(m), s.key
	s.mu.Unlock()
	ctx, cancel := context.WithCancel(ctx)
	// Rounds outlast the move, and one that is under way must not bring its report back.
	var reporting sync.Mutex
	watcher := newWatcher(move, func(change func(*v1alpha1.MoveReport)) {
		reporting.Lock()
		defer reporting.Unlock()
		if ctx.Err() == nil {
			s.reports.edit(key, change)
		}
	})
	ended := make(chan struct{})
	s.stopTask = func() {
		reporting.Lock()
		cancel()
		reporting.Unlock()
		<-ended
	}
	go func() {
		defer close(ended)
		s.Failovers.Standbys.HandOver(ctx, m, v, watcher)
	}()
}

// takeContent is pull for a volume that has a content.
func (r *receiver) takeContent(ctx context.Context, m *v1alpha1.VolumeMove, v v1alpha1.MoveVolume) error {
	locks, err := r.Swaps.Active(ctx)
	if err != nil {
		return volume.ErrOffline.Errorf("cannot read the move's locks: %w", err)
	}
	lock := locks[v.PV]
	if lock == nil || lock.Spec.Move != m.ID() {
		return volume.ErrBusy.Errorf("the move has no lock on PV %s", v.PV)
	}
	var arrived engine.Volume
	var report v1alpha1.StandbyReport
	if v.Content == v1alpha1.ContentStandby {
		if err := r.checkPromotable(lock.Spec.Old, v); err != nil {
			return err
		}
		size := lock.Spec.Old.Spec.Capacity.Storage().Value()
		arrived, report, err = r.Failovers.Standbys.Promote(ctx, m, v, size, func(why string) {
			r.report(func(report *v1alpha1.MoveReport) { report.Error, report.Permanent = why, false })
		})
	} else {
		r.wakeLeftovers(v.Source)
		arrived, report.Instant, err = r.Failovers.Substitute(ctx, r.key, lock.Spec.Old,
			v.Content == v1alpha1.ContentBackup)
	}
	if err == nil {
		r.report(func(to *v1alpha1.MoveReport) {
			*to = v1alpha1.MoveReport{Arrived: locationOf(arrived)}
			if m.Spec.Failover != "" {
				to.Instant, to.LossSeconds = report.Instant, report.LossSeconds
			}
		})
	}
	return err
}

// checkPromotable goes by the locked PV, since a primary takes its permits from the standby that the PV names.
func (r *receiver) checkPromotable(pv *corev1.PersistentVolume, v v1alpha1.MoveVolume) error {
	if a, current := pvinfo.Assignment(pv); !current || a.Node != r.Node || a.Token != v.Token {
		return volume.ErrNotFound.Errorf("node %s is no longer the standby of volume %s", r.Node, v.Source)
	}
	// Or the worker of that move could demote it after this one has reported it.
	if _, held := find(r.Engine.Moving(), func(c *volume.Volume) bool {
		return c.ID.Key() == v.Source.Key() && c.State == volume.Arrived && c.Move != r.key
	}); held {
		r.wakeLeftovers(v.Source)
		return volume.ErrBusy.Errorf("an earlier move still has the standby of volume %s", v.Source)
	}
	return nil
}

func (a *Agent) demote(id volume.ID) error { return a.Failovers.Engine.Demote(id, "") }
