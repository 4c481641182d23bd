package backup_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/backup/restore"
	"github.com/localpath-csi/localpath-csi/pkg/restic"
	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/s3test"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

var errFault = errors.New("the server has gone away")

// fault fails one operation and all after it, as a power cut does. Or it carries that one out and loses its answer.
type fault struct {
	at       int64
	oneReply bool
	count    atomic.Int64
}

func (f *fault) do(operation func() error) error {
	switch number := f.count.Add(1); {
	case number < f.at || number > f.at && f.oneReply:
		return operation()
	case f.oneReply:
		_ = operation()
	}
	return errFault
}

type faulty struct {
	storage.Storage
	*fault
}

func (s faulty) Sub(dir string) storage.Storage { return faulty{s.Storage.Sub(dir), s.fault} }

func (s faulty) Put(ctx context.Context, name string, data []byte) error {
	return s.do(func() error { return s.Storage.Put(ctx, name, data) })
}

func (s faulty) Remove(ctx context.Context, name string) error {
	return s.do(func() error { return s.Storage.Remove(ctx, name) })
}

func (s faulty) ReadAt(ctx context.Context, name string, into []byte, offset int64) error {
	return s.do(func() error { return s.Storage.ReadAt(ctx, name, into, offset) })
}

func (s faulty) List(ctx context.Context, dir string, each func(string, int64) error) error {
	return s.do(func() error { return s.Storage.List(ctx, dir, each) })
}

func (s faulty) Get(ctx context.Context, name string, limit int64) (data []byte, err error) {
	err = s.do(func() (err error) {
		data, err = s.Storage.Get(ctx, name, limit)
		return err
	})
	return data, err
}

// wantWhole restores every snapshot in this process, which is quicker. One without a model is of the source as it is.
func (r *rig) wantWhole() map[string]bool {
	r.t.Helper()
	ctx, found := r.t.Context(), map[string]bool{}
	repository, err := restic.Open(ctx, r.storage().Sub(r.prefix()), s3test.Password)
	r.must(err)
	snapshots, damage, err := repository.Snapshots(ctx)
	r.must(errors.Join(err, errors.Join(damage...), repository.LoadIndex(ctx))) // as restic, it recovers nothing
	for _, s := range snapshots {
		path := r.disk + "/whole"
		to := tree.Place{Dir: openDir(r.t, path)}
		r.must(restore.Run(ctx, repository, s.Tree, to, mirror.Options{Progress: func(int64) {}}))
		model := r.models[s.ID.String()]
		if found[s.ID.String()] = true; model == nil {
			model = treetest.Inventory(r.t, r.source)
		}
		wantSame(r.t, model, treetest.Inventory(r.t, path))
		r.must(os.RemoveAll(path))
	}
	return found
}

// withHistory leaves a repository whose next capture forgets a Point, drops one pack and writes another again.
func (r *rig) withHistory() (kept volume.Point) {
	r.member.Like.Manual = true
	r.write("old", noise(1, 9000), 0)
	kept = r.capture()
	r.member.Like.Manual = false
	r.write("stays", noise(2, 9000), 0)
	r.write("goes", noise(3, 90_000), 0)
	r.capture()
	r.write("goes", noise(4, 90_000), 0)
	r.keep("1y")
	return kept
}

func TestFailureAtEveryOperation(t *testing.T) {
	t.Parallel()
	for _, oneReply := range []bool{false, true} {
		t.Run(fmt.Sprint("oneReply=", oneReply), func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			kept, saved := r.withHistory(), r.disk+"/saved"
			r.must(os.CopyFS(saved, os.DirFS(r.folder())))
			for at := int64(1); ; at++ {
				r.must(errors.Join(os.RemoveAll(r.folder()), os.CopyFS(r.folder(), os.DirFS(saved))))
				r.makePruneDue()
				f := &fault{at: at, oneReply: oneReply}
				points, err := r.client.CaptureHere(t.Context(), faulty{r.storage(), f}, r.member)
				if err != nil && !errors.Is(err, errFault) {
					t.Fatalf("operation %d: %v", at, err)
				}
				found := r.wantWhole()
				if !found[kept.ID] || len(found) < 2 || len(points) > 0 && !found[points[0].ID] {
					t.Fatalf("operation %d has left %v", at, found)
				}
				r.makePruneDue()
				_, err = r.client.CaptureHere(t.Context(), r.storage(), r.member)
				if r.must(err); len(r.wantWhole()) != 2 || len(r.files("locks")) > 0 || r.packBytes() > 125_000 {
					t.Fatalf("after operation %d the next run has left %d bytes in %q", at, r.packBytes(), r.files(""))
				}
				done := f.count.Load() < at
				if done || at%8 == 0 { // restic is slow to start
					r.check()
				}
				if done {
					t.Logf("a run has %d operations", at-1)
					return
				}
			}
		})
	}
}

func TestFailureWhileCreating(t *testing.T) {
	t.Parallel()
	r := newBareRig(t, newDisk(t, "ext4"), newFolder(t), "db")
	r.write("file", []byte("data"), 0)
	for at, done := int64(1), false; !done; at++ {
		for _, oneReply := range []bool{false, true} {
			r.must(os.RemoveAll(r.folder()))
			s := r.storage().Sub(r.prefix())
			_, err := restic.Create(t.Context(), faulty{s, &fault{at: at, oneReply: oneReply}}, s3test.Password,
				restic.PublicPassword)
			done = err == nil
			if _, err := restic.Open(t.Context(), s, s3test.Password); errors.Is(err, restic.ErrNoRepository) {
				r.withQuickKey()
			}
			_, err = r.client.CaptureHere(t.Context(), r.storage(), r.member)
			if r.must(err); len(r.wantWhole()) != 1 || len(r.files("keys")) != 1 {
				t.Fatalf("operation %d has left %q", at, r.files(""))
			}
		}
	}
	r.check()
}

func TestKilledWorker(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.withHistory()
	r.write("large", noise(5, 9<<20), 0)
	c := r.start()
	r.pass(c, idle, true)
	r.must(unix.Kill(c.Pid(), unix.SIGKILL))
	_, _, err := c.Commit(t.Context())
	wantError(t, err, "has ended")
	r.makePruneDue()
	r.capture()
	r.wantAllRestore()
	r.restic("check") // which needs a lock of its own
}

// noNewPacks is a disk that is full.
type noNewPacks struct{ storage.Storage }

func (s noNewPacks) Put(ctx context.Context, name string, data []byte) error {
	if strings.HasPrefix(name, "data/") {
		return unix.ENOSPC
	}
	return s.Storage.Put(ctx, name, data)
}

func TestPruneFreesAFullDisk(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.keep("1y")
	r.write("stays", noise(1, 9000), 0)
	r.write("goes", noise(2, 90_000), 0)
	r.capture()
	r.write("goes", noise(3, 900_000), 0)
	r.capture()
	r.must(os.Remove(r.source + "/goes"))
	r.capture()
	repository, err := restic.Open(t.Context(), noNewPacks{r.storage().Sub(r.prefix())}, s3test.Password)
	r.must(err)
	lock, err := repository.Lock(t.Context(), "test", true)
	r.must(err)
	wantKind(t, repository.Prune(t.Context()), unix.ENOSPC)
	if lock.Unlock(); r.packBytes() > 200_000 {
		t.Errorf("%d bytes are left", r.packBytes())
	}
	r.wantWhole()
	r.check()

}
