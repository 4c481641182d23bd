package restic

import (
	"errors"
	"os"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func newRepository(t *testing.T) *Repository {
	root, err := os.OpenRoot(t.TempDir())
	testenv.Must(t, err)
	t.Cleanup(func() { _ = root.Close() })
	r, err := Create(t.Context(), storage.NewFolder(root, "folder"), "password", PublicPassword)
	testenv.Must(t, err)
	return r
}

func TestOtherLocks(t *testing.T) {
	now := time.Now()
	for name, c := range map[string]struct {
		other                     lockFile
		exclusive, refused, stays bool
	}{
		"both shared":      {other: lockFile{Time: now}, stays: true},
		"theirs exclusive": {other: lockFile{Time: now, Exclusive: true}, refused: true, stays: true},
		"ours exclusive":   {other: lockFile{Time: now}, exclusive: true, refused: true, stays: true},
		"stale":            {other: lockFile{Time: now.Add(-time.Hour), Exclusive: true}},
		"an earlier run's": {other: lockFile{Time: now, Exclusive: true, Username: program, Hostname: "us"}},
		"another owner's": {
			other:   lockFile{Time: now, Exclusive: true, Username: program, Hostname: "them"},
			refused: true, stays: true,
		},
	} {
		r := newRepository(t)
		_, err := r.saveJSON(t.Context(), locksDir, c.other)
		testenv.Must(t, err)
		lock, err := r.Lock(t.Context(), "us", c.exclusive)
		if err == nil {
			lock.Unlock()
		}
		left, _ := r.list(t.Context(), locksDir)
		if errors.Is(err, ErrLocked) != c.refused || len(left) > 1 || (len(left) == 1) != c.stays {
			t.Errorf("%s: got %v, and %d locks are left", name, err, len(left))
		}
	}
}

func TestLostLockChangesNothing(t *testing.T) {
	r, ctx := newRepository(t), t.Context()
	lock, err := r.Lock(ctx, "us", true)
	testenv.Must(t, errors.Join(err, r.LoadIndex(ctx)))
	defer lock.Unlock()
	_, err = r.SaveTree(ctx, &TreeWriter{}, &Scratch{})
	testenv.Must(t, errors.Join(err, r.Flush(ctx), r.remove(ctx, locksDir, []ID{lock.id})))
	if r.Prune(ctx) == nil || r.Forget(ctx, nil) == nil || r.SaveSnapshot(ctx, &Snapshot{}) == nil {
		t.Error("it has gone on without its lock")
	}
	if packs, _ := r.list(ctx, packsDir); len(packs) != 1 {
		t.Errorf("the packs are %v", packs)
	}
}
