package history

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/backup"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// source is one claim's repository, and a way to work on it.
type source struct {
	*Service
	worker   backup.Client
	progress Progress
	claim    volume.Claim
	volume   volume.ID // for scheduled snapshots
}

func (s *Service) sourceOf(ctx context.Context, q nodeapi.PointsQuery) (from source, err error) {
	from = source{Service: s, progress: ignoreProgress, claim: q.Claim, volume: q.Volume}
	if from.worker, err = s.worker(ctx, q.Keeping); err != nil || q.Keeping == volume.Backups {
		return from, err
	}
	v, err := s.Engine.Get(q.Volume)
	if err == nil {
		from.claim = v.Claim
	}
	return from, err
}

// with calls use in one of the slots.
func (from source) with(ctx context.Context, in slots, use func(backup.Client, backup.Repository) error) error {
	taken, err := in.take(ctx, from.progress)
	if err != nil {
		return err
	}
	defer taken.give()
	from.worker.Progress = taken.watch(from.progress).relay
	if from.worker.Keeping == volume.Backups {
		return use(from.worker, backup.Repository{Claim: from.claim})
	}
	return from.Engine.WithHistory(from.volume, func(history *linux.Dir) error {
		return use(from.worker, backup.Repository{Claim: from.claim, History: history})
	})
}

func (from source) list(ctx context.Context) (listings []backup.Listing, err error) {
	in := from.listing
	if from.worker.Keeping == volume.Snapshots { // they take no key, and must not wait for a server
		in = from.newSlots(1)
	}
	err = from.with(ctx, in, func(worker backup.Client, repository backup.Repository) (err error) {
		listings, err = worker.List(ctx, repository)
		return err
	})
	return listings, err
}

// List answers a query.
func (s *Service) List(ctx context.Context, q nodeapi.PointsQuery) ([]nodeapi.Points, error) {
	queries := []nodeapi.PointsQuery{q}
	if q.Keeping == volume.Snapshots && q.Volume == "" {
		queries = nil
		for _, v := range s.Engine.List() {
			matching := []volume.Claim{{}, {Namespace: v.Claim.Namespace}, v.Claim}
			if !v.Binding.IsReleased() && slices.Contains(matching, q.Claim) {
				queries = append(queries, nodeapi.PointsQuery{Keeping: q.Keeping, Volume: v.ID})
			}
		}
	}
	found := []nodeapi.Points{}
	for _, q := range queries {
		from, err := s.sourceOf(ctx, q)
		if err != nil {
			return nil, err
		}
		listings, err := from.list(ctx)
		if err != nil && (q.Keeping == volume.Backups || !errors.Is(err, volume.ErrNotFound)) {
			return nil, err
		}
		for _, listing := range listings {
			found = append(found, nodeapi.Points(listing))
		}
	}
	return found, nil
}

// Verify checks all Points of one claim.
func (s *Service) Verify(ctx context.Context, q nodeapi.Verify, progress Progress) (nodeapi.TaskResult, error) {
	from, err := s.sourceOf(ctx, nodeapi.PointsQuery(q))
	if err != nil {
		return nodeapi.TaskResult{}, err
	}
	var found backup.Findings
	from.progress = progress
	err = from.with(ctx, s.reads, func(worker backup.Client, repository backup.Repository) (err error) {
		found, err = worker.Verify(ctx, repository)
		return err
	})
	return nodeapi.TaskResult{Points: found.Points, Damaged: found.Damaged, Faults: found.Faults}, err
}

// content is a Point as the engine takes it. A volume goes on with the Point's line only from the end of that, and
// only in its cluster. Else it would expire Points whose data it has never had.
func (from source) content(point volume.Point, all []volume.Point, progress Progress) *engine.Backup {
	from.progress = progress
	b := &engine.Backup{Point: point}
	b.Write = func(ctx context.Context, to tree.Place, reserve func(int64, bool) error) error {
		return from.with(ctx, from.reads, func(worker backup.Client, repository backup.Repository) error {
			return worker.Restore(ctx, repository, point.ID, to, reserve)
		})
	}
	later := func(p volume.Point) bool { return p.Line == point.Line && p.Time.After(point.Time) }
	if point.Cluster == from.worker.Cluster && !slices.ContainsFunc(all, later) {
		b.Line = point.Line
	}
	return b
}

func (s *Service) find(
	ctx context.Context, q nodeapi.PointsQuery, id string, progress Progress,
) (*engine.Backup, error) {
	from, err := s.sourceOf(ctx, q)
	if err != nil {
		return nil, err
	}
	listings, err := from.list(ctx)
	if err != nil {
		return nil, err
	}
	for _, listing := range listings {
		if i := slices.IndexFunc(listing.Points, func(p volume.Point) bool { return p.ID == id }); i >= 0 {
			return from.content(listing.Points[i], listing.Points, progress), nil
		} else if listing.Problem != "" {
			return nil, errors.New(listing.Problem)
		}
	}
	return nil, volume.ErrNotFound.Errorf("claim %s has no %s %.8q", from.claim, q.Keeping, id)
}

// Create makes the volume of a request with a backup of its own namespace.
func (s *Service) Create(
	ctx context.Context, request engine.Request, asked nodeapi.Create, progress Progress,
) (engine.Volume, error) {
	if asked.From.Namespace != request.Class.Claim.Namespace || asked.From.Name == "" {
		return engine.Volume{}, volume.ErrRefused.Errorf("a backup of claim %s is restored only in its own namespace",
			asked.From)
	}
	b, err := s.find(ctx, nodeapi.PointsQuery{Keeping: volume.Backups, Claim: asked.From}, asked.Backup, progress)
	if err != nil {
		return engine.Volume{}, err
	}
	if asked.From != request.Class.Claim {
		b.Line = ""
	}
	return s.Engine.FillFromBackup(ctx, request, b)
}

// Replace gives claims earlier data in place, and describes what they had.
func (s *Service) Replace(ctx context.Context, asked nodeapi.Replace, progress Progress) ([]engine.Volume, error) {
	var members []member
	var replacements []engine.Replacement
	for _, r := range asked.Volumes {
		m, err := s.resolve(ctx, r.Volume, volume.Snapshots)
		next := engine.Replacement{ID: r.Volume, Snapshot: r.VolumeSnapshot, Trashed: r.Trashed}
		if err == nil && r.Backup != "" {
			q := nodeapi.PointsQuery{Keeping: volume.Backups, Claim: m.Claim}
			next.Backup, err = s.find(ctx, q, r.Backup, progress)
		} else if err == nil && r.Snapshot != "" {
			q := nodeapi.PointsQuery{Keeping: volume.Snapshots, Volume: m.ID}
			next.Backup, err = s.find(ctx, q, r.Snapshot, progress)
		}
		if err != nil {
			return nil, err
		}
		members, replacements = append(members, m), append(replacements, next)
	}
	progress(nodeapi.Progress{Stage: nodeapi.Writing})
	old, err := s.Engine.Replace(ctx, replacements, func() { progress(nodeapi.Progress{Stage: nodeapi.Waiting}) })
	for i, trashed := range old {
		has := "earlier data"
		if b := replacements[i].Backup; b != nil {
			has = "its data of " + b.Point.Time.Format(time.RFC3339)
		}
		claim := members[i].claim
		s.raise(ctx, refOf(claim), corev1.EventTypeNormal, volume.EventReverted, fmt.Sprintf("The claim now has %s. "+
			"What it had is in the trash as %s: `kubectl localpath revert %s -n %s --undo` brings that back",
			has, trashed.Name, claim.Name, claim.Namespace))
	}
	return old, err
}

// DeleteSnapshots erases all scheduled snapshots of a volume.
func (s *Service) DeleteSnapshots(ctx context.Context, id volume.ID) error {
	return s.WhileIdle(ctx, id, func() error {
		if err := s.Engine.WithHistory(id, func(history *linux.Dir) error {
			return backup.EraseSnapshots(ctx, history)
		}); err != nil && !errors.Is(err, volume.ErrNotFound) { // NoteRun tells a missing volume from one with none
			return err
		}
		err := s.Engine.NoteRun(id, volume.Snapshots, volume.Run{})
		r := &run{Service: s, keeping: volume.Snapshots}
		r.withTrack(id, func(t *track) { t.last = volume.Run{} })
		return err
	})
}
