package backup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/restic"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// A prune reads every tree, and a bucket charges for that. On the volume's disk room matters more.
	remotePruneEvery = 24 * time.Hour
	// prunedFile is in a volume's History, and has the time of the last prune of its backups.
	prunedFile = "backup.pruned"

	// The scheduled snapshots of a hard volume may take so many times its size.
	historyPerSize, minHistoryBytes = 4, 8 << 20
	fileBytes                       = 4 << 10 // the least that a file takes
)

func (w *worker) prune(ctx context.Context) (failures error) {
	w.over = true
	w.enter(Pruning, 0)
	for _, m := range w.members {
		if m.scan != nil { // its spool takes room that the prune may need
			m.scan.Close()
		}
		if err := w.pruneMember(ctx, m); err != nil {
			failures = errors.Join(failures,
				fmt.Errorf("the old %ss of claim %s stay for now: %w", w.Keeping, m.Claim, err))
		} else if w.isLocal() && w.committed && m.Like.Hard {
			failures = errors.Join(failures, w.trimToLimit(ctx, m))
		}
	}
	return failures
}

func (w *worker) pruneMember(ctx context.Context, m *member) (err error) {
	expired := w.expired(m)
	due := len(expired) > 0 || !w.committed // what a failure has left on the disk is of no use
	if !w.isLocal() {
		if due, err = m.isPruneDue(); err != nil || !w.committed {
			return err
		}
	}
	if due = due || m.repository.IsCluttered(); !due && len(expired) == 0 {
		return nil
	}
	if !w.committed { // its packer has failed, or has half a pack
		_ = m.repository.Flush(ctx)
		if _, err := w.open(ctx, m); err != nil {
			return err
		}
	}
	if err := w.lockAlone(m); err != nil {
		return err
	}
	if err := m.repository.Forget(ctx, expired); err != nil || !due {
		return err
	}
	if err := m.repository.Prune(ctx); err != nil || w.isLocal() {
		return err
	}
	return m.History.WriteFile(prunedFile, []byte("\n"))
}

func (w *worker) lockAlone(m *member) (err error) {
	m.unlock()
	m.lock, err = m.repository.Lock(w.ctx, w.lockOwner(), true)
	return err
}

// trimToLimit expires a hard volume's oldest scheduled snapshots for as long as all take too much of the disk. Else a
// tenant could fill that by an annotation. Its error also says that it has done so.
func (w *worker) trimToLimit(ctx context.Context, m *member) (told error) {
	newest, limit := m.points[len(m.points)-1].ID, max(historyPerSize*m.Like.Size, minHistoryBytes)
	for {
		var bytes int64
		if err := m.repository.Storage.List(ctx, "", func(_ string, size int64) error {
			bytes += max(size, fileBytes)
			return nil
		}); err != nil || bytes <= limit {
			return errors.Join(told, err)
		}
		_, err := m.readPoints(ctx)
		oldest := slices.IndexFunc(m.points, func(p point) bool { return !p.Manual && p.ID != newest })
		if err != nil || oldest < 0 {
			return errors.Join(told, err)
		}
		if err = w.lockAlone(m); err == nil {
			err = m.repository.Forget(ctx, []restic.ID{m.points[oldest].snapshot.ID})
		}
		if err == nil {
			err = m.repository.Prune(ctx)
		}
		if err != nil {
			return err
		}
		told = fmt.Errorf("the snapshots of claim %s have reached their limit of %s, so the oldest expire early: "+
			"take fewer, or grow the claim", m.Claim, volume.FormatBytes(limit))
	}
}

// expired never has the Point that has just been made, whatever the clock has done.
func (w *worker) expired(m *member) (ids []restic.ID) {
	if !w.committed {
		return nil
	}
	expired := m.Keep.Expired(publicPoints(m.points), m.Like.Line, time.Now())
	for _, p := range m.points[:len(m.points)-1] {
		if slices.ContainsFunc(expired, func(e volume.Point) bool { return e.ID == p.ID }) {
			ids = append(ids, p.snapshot.ID)
		}
	}
	return ids
}

func (m *member) isPruneDue() (bool, error) {
	var stamp unix.Stat_t
	err := unix.Fstatat(m.History.Fd(), prunedFile, &stamp, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return false, m.History.WriteFile(prunedFile, []byte("\n"))
	}
	return time.Since(time.Unix(stamp.Mtim.Unix())).Abs() > remotePruneEvery, err
}

// EraseSnapshots erases the repository in a volume's History. Cut short, it leaves no part of it in service.
func EraseSnapshots(ctx context.Context, history *linux.Dir) error {
	const erased = LocalRepository + ".erased"
	if err := tree.Remove(ctx, history, erased); err != nil {
		return err
	}
	moveErr := linux.IgnoreMissing(history.Move(LocalRepository, history, erased))
	if err := errors.Join(moveErr, history.Sync()); err != nil {
		return err
	}
	return tree.Remove(ctx, history, erased)
}
