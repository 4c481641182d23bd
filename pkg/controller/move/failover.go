package move

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
)

func (s *step) failover() bool { return s.move.Spec.Failover != "" }

// sourceNode gives nil for a Node that has been deleted.
func (s *step) sourceNode(ctx context.Context) (*corev1.Node, error) {
	node, err := s.Node(ctx, s.status.From)
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	return node, err
}

// promote waits until the destination has every volume. Only a source that is in service is then fenced.
func (s *step) promote(ctx context.Context) error {
	source, ready, err := s.checkFailover(ctx)
	switch {
	case err != nil || !ready:
	case schedule.InService(source):
		s.status.Enter(v1alpha1.MoveFencing)
	default:
		s.commitFailover()
	}
	return err
}

// fenceLiveSource waits for as long as it takes, since an undo would leave the claims with no volume that works.
func (s *step) fenceLiveSource(ctx context.Context) error {
	source, ready, err := s.checkFailover(ctx)
	if err != nil || !ready {
		return err
	}
	for _, v := range s.status.Volumes {
		switch said := s.source(v); {
		case said.Fenced || !schedule.InService(source):
			continue
		case said.Permanent:
			return undof("node %s says: %s", s.status.From, said.Error)
		case s.away(s.from):
			s.await(fmt.Sprintf("%s to stop the pods. If that machine is off, taint its Node with %s",
				waitingFor(s.status.From, ""), corev1.TaintNodeOutOfService))
		default:
			s.await(waitingFor(s.status.From, said.Error))
		}
		return nil
	}
	s.commitFailover()
	return nil
}

// checkFailover reports whether the destination is ready for the commit. It reads the source's Node last.
func (s *step) checkFailover(ctx context.Context) (source *corev1.Node, ready bool, err error) {
	if _, err := s.check(ctx); err != nil {
		return nil, false, err
	}
	if source, err = s.sourceNode(ctx); err != nil {
		return nil, false, err
	}
	switch cause := s.move.Spec.Failover; {
	case cause == v1alpha1.CauseTainted && source != nil && !schedule.OutOfService(source):
		return nil, false, undof("node %s is no longer tainted out of service", s.status.From)
	case (cause == v1alpha1.CauseSilent || cause == v1alpha1.CauseNotReady) && schedule.InService(source):
		return nil, false, undof("node %s is ready again", s.status.From)
	case cause == v1alpha1.CauseDiskLost && source != nil && !schedule.OutOfService(source) &&
		!schedule.Ready(source) && !s.every(func(v v1alpha1.MoveVolume) bool { return s.source(v).Fenced }):
		return nil, false, undof("node %s is not ready, and its pods may run if its disk is back", s.status.From)
	}
	if err := s.readDestination(); err != nil || s.stalled || !s.every(s.arrived) {
		return source, false, err
	}
	return source, true, s.checkStandbys()
}

// readDestination is readReports for a failover, to which the source has nothing to give.
func (s *step) readDestination() error {
	to := s.move.Spec.To
	if !s.to.fresh() {
		s.stall(waitingFor(to, ""))
	}
	var bytes, total int64
	for _, v := range s.status.Volumes {
		said := s.destination(v)
		bytes, total = bytes+said.Bytes, total+max(said.Bytes, said.Total)
		switch {
		case s.arrived(v):
			if err := s.checkArrived(v); err != nil {
				return err
			}
		case said.Permanent:
			return undof("node %s says: %s", to, said.Error)
		case said.Error != "":
			s.stall(waitingFor(to, said.Error))
		}
	}
	if total > 0 {
		s.status.CopiedBytes, s.status.TotalBytes = bytes, total
	}
	return nil
}

// checkStandbys refuses copies that the pod's volumes never were at one time, or that have lost too much.
func (s *step) checkStandbys() error {
	var instant metav1.Time
	for _, v := range s.status.Volumes {
		switch said, limit := s.destination(v), s.move.Spec.MaxLossSeconds; {
		case v.Content != v1alpha1.ContentStandby:
		case said.Instant.IsZero():
			return undof("node %s does not say which instant the standby of PV %s holds", s.move.Spec.To, v.PV)
		case !instant.IsZero() && !instant.Equal(&said.Instant):
			return undof("the standbys hold different instants, %s and %s", stamp(instant), stamp(said.Instant))
		case limit != nil && said.LossSeconds > *limit:
			return undof("the standby of PV %s lacks the last %s, and maxDataLoss is %s", v.PV,
				seconds(said.LossSeconds), seconds(*limit))
		default:
			instant = said.Instant
		}
	}
	return nil
}

func (s *step) commitFailover() {
	status := s.status
	for _, v := range status.Volumes {
		said := s.destination(v)
		if v.Content != v1alpha1.ContentEmpty && !said.Instant.IsZero() &&
			(status.Instant.IsZero() || said.Instant.Before(&status.Instant)) {
			status.Instant = said.Instant
		}
		status.LossSeconds = max(status.LossSeconds, said.LossSeconds)
	}
	s.commit()
}

var (
	causes = map[v1alpha1.FailoverCause]string{
		v1alpha1.CauseTainted:   "it is tainted out of service",
		v1alpha1.CauseDeleted:   "its Node was deleted",
		v1alpha1.CauseSilent:    "it has been silent for so long that it has stopped its pods",
		v1alpha1.CauseNotReady:  "it has not been ready for longer than nodeLossAfter",
		v1alpha1.CauseDiskLost:  "it has lost a disk",
		v1alpha1.CauseDrained:   "it is drained",
		v1alpha1.CauseRequested: "someone has asked for that",
	}
	contents = map[v1alpha1.Content]string{
		v1alpha1.ContentStandby: "the standby",
		v1alpha1.ContentBackup:  "the last backup",
		v1alpha1.ContentEmpty:   "an empty volume",
	}
)

func (s *step) failingOver(v v1alpha1.MoveVolume) string {
	return fmt.Sprintf("Failing over to %s on node %s (%s). The claim leaves node %s because %s",
		contents[v.Content], s.move.Spec.To, s.name, s.status.From, causes[s.move.Spec.Failover])
}

func (s *step) failedOver(v v1alpha1.MoveVolume) string {
	instant := s.destination(v).Instant // that of the status is the oldest of all volumes
	if instant.IsZero() {
		instant = s.status.Instant
	}
	lost := "The claim has none of its earlier data"
	switch {
	case v.Content == v1alpha1.ContentStandby:
		lost = fmt.Sprintf("It holds the data of %s, so up to %s of writes are lost, or more if the old node ran on "+
			"after its last sign of life", stamp(instant), seconds(s.status.LossSeconds))
	case v.Content == v1alpha1.ContentBackup && !instant.IsZero():
		lost = fmt.Sprintf("It holds the data of %s, %s ago, and later writes are lost", stamp(instant),
			time.Since(instant.Time).Round(time.Second))
	case v.Content == v1alpha1.ContentBackup:
		lost = "Writes since that backup are lost"
	}
	old := "If the old volume comes back, it goes to that node's trash with the writes that it alone has"
	if s.move.Spec.Failover == v1alpha1.CauseDrained {
		old = "The old volume goes to that node's trash"
	}
	return fmt.Sprintf("Failed over to %s on node %s. %s. The claim has left node %s. %s",
		contents[v.Content], s.move.Spec.To, lost, s.status.From, old)
}

func stamp(t metav1.Time) string { return t.UTC().Format(time.RFC3339) }

func seconds(count int64) time.Duration { return time.Duration(count) * time.Second }
