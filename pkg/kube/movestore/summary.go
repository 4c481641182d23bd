package movestore

import (
	"context"
	"slices"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Summary is a move as people are told of it.
type Summary struct {
	Name      string
	From, To  string
	PVs       []string
	Sources   []volume.ID    // one for each PV
	Claims    []volume.Claim // one for each PV, and empty if that is not bound
	Requested []volume.Claim // by a manifest; empty in a move of the plugin's
	Phase     v1alpha1.MovePhase
	Began     time.Time

	Bytes, Total   int64 // of the first pass, renewed about each second; Total is 0 until it is known
	BytesPerSecond int64 // the limit, or 0
	// Waiting is empty while data flows. Otherwise it follows the word "waiting", as in "for pod shop/db-0 to stop".
	Waiting string

	Moved  bool   // it has ended with the claims on To
	Reason string // why it is undone or did not move, as in "it was cancelled"
	Note   string // what an ended move has left for a node that is away
	// Downtime is from the first eviction until a pod ran on To. It is 0 if no pod was seen to do both.
	Downtime time.Duration

	Failover v1alpha1.FailoverCause // empty in an ordinary move
	Contents []v1alpha1.Content     // one for each PV, and empty if that is sent from the source
	// In a failover, from the commit on: the instant of the oldest content, and the most that a standby has lost.
	Instant     time.Time
	LossSeconds int64
}

// Get reads one move.
func (s Store) Get(ctx context.Context, name string) (Summary, error) {
	m, err := s.Moves.Get(ctx, name)
	if err != nil {
		return Summary{}, err
	}
	return Summarize(m), nil
}

// List reads every move, the ended ones too, oldest first.
func (s Store) List(ctx context.Context) (all []Summary, err error) {
	moves, err := s.All(ctx)
	for i := range moves {
		all = append(all, Summarize(&moves[i]))
	}
	slices.SortStableFunc(all, func(a, b Summary) int { return a.Began.Compare(b.Began) })
	return all, err
}

// Summarize goes by the spec for a move that the controller has yet to see.
func Summarize(m *v1alpha1.VolumeMove) Summary {
	status := m.Status
	if status.Phase == "" {
		status.Phase, status.Waiting = v1alpha1.MoveStarting, "for the driver's controller"
		if plan := m.Spec.Plan; plan != nil {
			status.From, status.Volumes = plan.From, plan.Volumes
		}
	}
	s := Summary{
		Name: m.Name, From: status.From, To: m.Spec.To, Phase: status.Phase, Began: m.CreationTimestamp.Time,
		Bytes: status.CopiedBytes, Total: status.TotalBytes, BytesPerSecond: m.Spec.BytesPerSecond,
		Waiting: status.Waiting, Reason: status.Reason, Note: status.Note, Requested: m.Spec.Claims,
		Failover: m.Spec.Failover, Instant: status.Instant.Time, LossSeconds: status.LossSeconds,
	}
	s.Moved = s.Ended() && s.Reason == ""
	if !status.Resumed.IsZero() {
		s.Downtime = status.Resumed.Sub(status.Evicted.Time)
	}
	for _, v := range status.Volumes {
		if v.ClaimUID == "" {
			v.Claim = volume.Claim{}
		}
		s.PVs, s.Sources, s.Claims = append(s.PVs, v.PV), append(s.Sources, v.Source), append(s.Claims, v.Claim)
		s.Contents = append(s.Contents, v.Content)
	}
	return s
}

// Ended reports whether nothing more happens in a move.
func (s Summary) Ended() bool { return s.Phase == v1alpha1.MoveEnded }

// Includes reports whether a volume is a source or a copy of a move that is under way.
func (s Summary) Includes(id volume.ID) bool {
	return !s.Ended() && id.Valid() &&
		slices.ContainsFunc(s.Sources, func(source volume.ID) bool {
			return source.Valid() && source.Key() == id.Key()
		})
}

// Doing says in a few words where a move is.
func (s Summary) Doing() string {
	switch back := s.Phase == v1alpha1.MoveUndoing || s.Phase == v1alpha1.MoveReverting; {
	case s.Moved && s.Failover != "":
		return "failed over"
	case s.Ended() && s.Failover != "":
		return "not failed over: " + s.Reason
	case s.Moved:
		return "moved"
	case s.Ended():
		return "not moved: " + s.Reason
	case back && s.Waiting != "":
		return "turning back, and waiting " + s.Waiting
	case back:
		return "turning back: " + s.Reason
	case s.Waiting != "":
		return "waiting " + s.Waiting
	case s.Phase == v1alpha1.MoveStarting:
		return "starting"
	case s.Phase == v1alpha1.MoveCopying:
		return "copying"
	case s.Phase == v1alpha1.MovePromoting && slices.Contains(s.Contents, v1alpha1.ContentBackup):
		return "restoring the last backup"
	case s.Phase == v1alpha1.MovePromoting && slices.Contains(s.Contents, v1alpha1.ContentStandby):
		return "promoting the standby"
	case s.Phase == v1alpha1.MovePromoting:
		return "making an empty volume"
	case s.Phase == v1alpha1.MoveFencing || s.Phase == v1alpha1.MoveStopping:
		return "taking the old copy out of use"
	}
	return "putting the new copy in use"
}
