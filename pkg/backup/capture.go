package backup

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime/debug"
	"slices"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/backup/scan"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/restic"
	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// Passes upload directly for as long as they find this much, and less each time. So little is left for the spool.
	catchUpBytes    = 64 << 20
	maxDirectPasses = 4
)

// capture is the state of a Capture in the worker.
type capture struct {
	began, instant, quietAt time.Time
	caughtUp, committed     bool
	over                    bool    // a commit or a prune has begun, so the scans are of no more use
	mounts                  []int64 // by member
}

func (w *worker) begin(ctx context.Context, takeOver bool) error {
	w.began, w.mounts = time.Now().UTC(), make([]int64, len(w.members))
	for _, m := range w.members { // first, so that a refusal leaves every repository untouched
		if err := w.checkOwner(ctx, m, takeOver); err != nil {
			return err
		}
	}
	for _, m := range w.members {
		if err := w.openToWrite(ctx, m); err != nil {
			return err
		}
		var err error
		if m.scan, err = scan.New(w.ctx, m.repository, scan.Options{
			From: m.Place, MmapTimes: m.MmapTimes, Work: m.History, Ledger: string(w.Keeping) + ".ledger",
			BlockBytes: m.chooseBlobBytes(), Reserve: m.Reserve, Progress: w.advance,
		}); err != nil {
			return err
		}
	}
	return nil
}

func (w *worker) openToWrite(ctx context.Context, m *member) error {
	_, err := w.open(ctx, m)
	if errors.Is(err, restic.ErrNoRepository) {
		cost := restic.SecretPassword
		if w.isLocal() {
			cost = restic.PublicPassword
		}
		var s storage.Storage
		if s, err = w.storageOf(ctx, m); err == nil {
			m.repository, err = restic.Create(ctx, s, w.password(), cost)
		}
	}
	debug.FreeOSMemory() // scrypt's
	if err == nil && !w.isLocal() {
		err = owner{Cluster: w.Cluster, Volume: m.Volume}.write(ctx, m.repository.Storage)
	}
	if err == nil {
		m.lock, err = m.repository.Lock(w.ctx, w.lockOwner(), false)
	}
	if err != nil {
		return err
	}
	return m.repository.LoadIndex(ctx)
}

func (w *worker) lockOwner() string { return "cluster " + w.Cluster }

func (w *worker) pass(ctx context.Context, mode mirror.Mode) (bool, error) {
	direct := !w.caughtUp && mode != mirror.Held
	w.caughtUp = true
	if !direct {
		result, err := w.passOnce(ctx, mode, false)
		return result.Exact, err
	}
	for passes, before := 1, int64(math.MaxInt64); ; passes++ {
		result, err := w.passOnce(ctx, mode, true)
		if err != nil || result.Exact || mode != mirror.Live || result.New < catchUpBytes || result.New > before/2 ||
			passes == maxDirectPasses {
			return result.Exact, err
		}
		before = result.New
	}
}

// passOnce gives all members one start, so that an exact pass is of that instant.
func (w *worker) passOnce(ctx context.Context, mode mirror.Mode, direct bool) (all scan.Result, _ error) {
	if mode.ExpectsWriters() {
		time.Sleep(time.Until(w.quietAt)) // else a volume that has just gone quiet would be paused for nothing
	}
	w.enter(Reading, 0)
	how := scan.Pass{Mode: mode, Start: time.Now(), Direct: direct}
	all.Exact = true
	for i, m := range w.members {
		result, err := m.scan.Pass(ctx, how)
		if err != nil {
			return scan.Result{}, fmt.Errorf("claim %s: %w", m.Claim, err)
		}
		all.Exact, all.New, w.mounts[i] = all.Exact && result.Exact, all.New+result.New, result.Mounts
		if result.QuietAt.After(w.quietAt) {
			w.quietAt = result.QuietAt
		}
	}
	w.instant = how.Start.UTC()
	return all, nil
}

func (w *worker) hasRead(files []linux.FileID) bool {
	set := map[linux.FileID]bool{}
	for _, file := range files {
		set[file] = true
	}
	return slices.ContainsFunc(w.members, func(m *member) bool { return m.scan.HasRead(set) })
}

// commit stores the data of all members before the first snapshot, so that a group is seldom left incomplete.
func (w *worker) commit(ctx context.Context) (points []volume.Point, warnings []string, _ error) {
	w.over = true
	debug.SetGCPercent(lateGCPercent)
	w.enter(Uploading, 0)
	var group []string
	saved := make([]scan.Saved, len(w.members))
	for i, m := range w.members {
		var err error
		if saved[i], err = m.scan.Commit(); err == nil {
			err = w.checkOwner(ctx, m, false)
		}
		if m.scan.Close(); err != nil {
			return nil, nil, err
		}
		if len(w.members) > 1 {
			group = append(group, m.Claim.Name)
		}
		if w.mounts[i] > 0 {
			warnings = append(warnings, fmt.Sprintf("claim %s has mounts inside it, which are left out: %d",
				m.Claim, w.mounts[i]))
		}
	}
	slices.Sort(group)
	for i, m := range w.members {
		p := point{Point: m.Like, blobBytes: m.scan.BlockBytes}
		p.Time, p.Claim, p.Group, p.Cluster = w.instant, m.Claim, group, w.Cluster
		p.Bytes, p.Files, p.Added = saved[i].Bytes, saved[i].Files, m.repository.Added()
		p.snapshot = p.toSnapshot(saved[i].Tree, w.began)
		if err := m.repository.SaveSnapshot(ctx, &p.snapshot); err != nil {
			return nil, nil, err
		}
		p.ID, m.scan = p.snapshot.ID.String(), nil
		points, m.points = append(points, p.Point), append(m.points, p)
	}
	w.committed = true
	return points, warnings, nil
}
