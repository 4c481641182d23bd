package move

import (
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/cluster/move/internal/journal"
	"github.com/localpath-csi/localpath-csi/pkg/cluster/rebind"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Phase is how far a move is.
type Phase = journal.Phase

// The phases in their order. Undoing can follow any phase before Committed, or Reverting.
const (
	Starting  = journal.Starting  // the controller has yet to lock the PVs
	Copying   = journal.Copying   // while the pods run
	Fencing   = journal.Fencing   // the source takes no new mount
	Stopping  = journal.Stopping  // the pods are evicted, and the last changes sent
	Committed = journal.Committed // the claims are bound on the destination, and the pods start
	Cleaning  = journal.Cleaning  // the old copies go to the trash
	Reverting = journal.Reverting // the destination is lost, and the claims are bound on the source again
	Undoing   = journal.Undoing
	Ended     = journal.Ended
)

// Status is a move as it is now.
type Status struct {
	Name     string
	From, To string
	PVs      []string
	Claims   []volume.Claim // one for each PV, and empty if that is not bound
	Phase    Phase
	Began    time.Time

	Bytes, Total   int64 // of the first pass, renewed about each second; Total is 0 until it is known
	BytesPerSecond int64 // the limit, or 0
	// Waiting is empty while data flows. Otherwise it follows the word "waiting", as in "for pod shop/db-0 to stop".
	Waiting string

	Moved  bool   // it has ended with the claims on To
	Reason string // why it is undone or did not move, as in "it was cancelled"
	Note   string // what an ended move has left for a node that is away
	// Downtime is from the first eviction until a pod ran on To. It is 0 if no pod was seen to do both.
	Downtime time.Duration
}

// Status reads one move.
func (c Cluster) Status(ctx context.Context, name string) (Status, error) {
	j, err := c.store().Get(ctx, name)
	if err != nil {
		return Status{}, err
	}
	return statusOf(j), nil
}

// List reads every move of this version, the ended ones too, oldest first.
func (c Cluster) List(ctx context.Context) ([]Status, error) {
	journals, err := c.store().List(ctx)
	if err != nil && !errors.Is(err, rebind.ErrUnreadable) {
		return nil, err
	}
	all := make([]Status, len(journals))
	for i, j := range journals {
		all[i] = statusOf(j)
	}
	slices.SortStableFunc(all, func(a, b Status) int { return a.Began.Compare(b.Began) })
	return all, nil
}

// Names reports whether a ConfigMap is the journal of a move under way, of which a volume is a source or a copy.
// One that this version cannot read may be.
func Names(stored *corev1.ConfigMap, id volume.ID) bool { return journal.Names(stored, id) }

func statusOf(j *journal.Journal) Status {
	s := Status{
		Name: j.Name, From: j.From, To: j.To, Phase: j.Phase, Began: j.Began,
		Bytes: j.Bytes, Total: j.Total, BytesPerSecond: j.BytesPerSecond, Waiting: j.Waiting,
		Moved: j.Phase == Ended && j.Reason == "", Reason: j.Reason, Note: j.Note,
	}
	if j.Phase == Starting && s.Waiting == "" {
		s.Waiting = "for the driver's controller"
	}
	if !j.Resumed.IsZero() {
		s.Downtime = j.Resumed.Sub(j.Stopped)
	}
	for _, entry := range j.Volumes {
		s.PVs = append(s.PVs, entry.PV)
		if entry.ClaimUID == "" {
			entry.Claim = volume.Claim{}
		}
		s.Claims = append(s.Claims, entry.Claim)
	}
	return s
}
