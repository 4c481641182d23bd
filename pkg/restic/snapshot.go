package restic

import (
	"context"
	"errors"
	"io/fs"
	"sync"
	"time"
)

// Snapshot names a tree, and says when and of what that was made.
type Snapshot struct {
	ID ID `json:"-"`

	Time     time.Time `json:"time"`
	Tree     ID        `json:"tree"`
	Paths    []string  `json:"paths"`
	Hostname string    `json:"hostname,omitempty"`
	Tags     []string  `json:"tags,omitempty"`
	Program  string    `json:"program_version,omitempty"`
	Summary  Summary   `json:"summary"`
}

// Summary counts what a snapshot holds, and what it has added.
type Summary struct {
	Start time.Time `json:"backup_start"`
	End   time.Time `json:"backup_end"`
	Added int64     `json:"data_added_packed"`
	Files int64     `json:"total_files_processed"`
	Bytes int64     `json:"total_bytes_processed"`
}

// Snapshots reads all snapshots, in no order. damage has an error for each that cannot be read.
func (r *Repository) Snapshots(ctx context.Context) (snapshots []Snapshot, damage []error, err error) {
	ids, err := r.list(ctx, snapshotsDir)
	if err != nil {
		return nil, nil, err
	}
	var mu sync.Mutex
	err = inParallel(ctx, ids, func(ctx context.Context, id ID) error {
		s := Snapshot{ID: id}
		err := r.loadJSON(ctx, snapshotsDir, id, &s)
		mu.Lock()
		defer mu.Unlock()
		switch {
		case err == nil:
			snapshots = append(snapshots, s)
		case errors.Is(err, ErrDamaged):
			damage = append(damage, err)
		case !errors.Is(err, fs.ErrNotExist): // else it has just been forgotten
			return err
		}
		return nil
	})
	return snapshots, damage, err
}

// SaveSnapshot follows Flush, under the lock that was taken before LoadIndex. It sets the ID.
func (r *Repository) SaveSnapshot(ctx context.Context, s *Snapshot) (err error) {
	if err := r.lock.check(ctx); err != nil {
		return err
	}
	s.Program = program
	s.ID, err = r.saveJSON(ctx, snapshotsDir, s)
	return err
}

// Forget removes snapshots, and leaves their blobs to Prune. It needs an exclusive lock.
func (r *Repository) Forget(ctx context.Context, snapshots []ID) error {
	if err := r.lock.check(ctx); err != nil {
		return err
	}
	return r.remove(ctx, snapshotsDir, snapshots)
}
