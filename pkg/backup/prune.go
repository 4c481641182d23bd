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
	m.unlock()
	if m.lock, err = m.repository.Lock(w.ctx, w.lockOwner(), true); err != nil {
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
