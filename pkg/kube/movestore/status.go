package movestore

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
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
	if err != nil && !errors.Is(err, pvswap.ErrUnreadable) {
		return nil, err
	}
	all := make([]Status, len(journals))
	for i, j := range journals {
		all[i] = statusOf(j)
	}
	slices.SortStableFunc(all, func(a, b Status) int { return a.Began.Compare(b.Began) })
	return all, nil
}

func statusOf(j *Journal) Status {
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
