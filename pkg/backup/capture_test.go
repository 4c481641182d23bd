package backup_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/backup"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

// awaitSettled waits until the ledger may trust a file of under 1 MiB.
func awaitSettled() { time.Sleep(1100 * time.Millisecond) }

// measured captures, and gives the bytes that the pass has read.
func (r *rig) measured(mode mirror.Mode) (volume.Point, int) {
	r.t.Helper()
	c := r.start()
	defer c.Close()
	before := bytesRead(r.t, c)
	r.pass(c, mode, true)
	read := bytesRead(r.t, c) - before
	return r.commit(c), read
}

func TestIncrements(t *testing.T) {
	t.Parallel()
	const size, page, writes = 8 << 20, 8 << 10, 16
	r := newRig(t)
	r.write("table", noise(1, size), 0)
	r.capture()
	for i := range writes {
		r.write("table", noise(i+2, page), int64(i*61*page))
	}
	time.Sleep(10100 * time.Millisecond) // until a large file is settled
	if point := r.capture(); point.Added > 10*writes*page {
		t.Errorf("%d changed bytes have added %d", writes*page, point.Added)
	}
	if point, read := r.measured(mirror.Live); read > 32<<10 || point.Added > 0 {
		t.Errorf("an unchanged volume has read %d bytes and added %d", read, point.Added)
	}
	if _, read := r.measured(mirror.Thorough); read < size {
		t.Errorf("a thorough pass has read only %d bytes", read)
	}

	moved := newBareRig(t, r.disk, r.client.Remote, "db")
	testenv.Run(t, "cp", "-a", r.source+"/.", moved.source)
	point := moved.capture()
	if moved.wantRestores(point.ID); point.Added > 0 {
		t.Errorf("a copy of the volume has added %d bytes", point.Added)
	}
}

func TestLedgerIsOnlyACache(t *testing.T) {
	t.Parallel()
	const keyAt, bootAt, files, size = 12, 28, 8, 100 << 10
	flip := func(at int) func([]byte) []byte {
		return func(ledger []byte) []byte {
			ledger[at] ^= 1
			return ledger
		}
	}
	r := newRig(t)
	for i := range files {
		r.write(fmt.Sprint(i%3, "/", i), noise(i, size), 0)
	}
	awaitSettled()
	r.capture()
	path := r.history + "/backup.ledger"
	for name, spoil := range map[string]func([]byte) []byte{
		"empty": func([]byte) []byte { return nil }, "cut": func(l []byte) []byte { return l[:len(l)/2] },
		"record": flip(400), "length": flip(66), "key": flip(keyAt), "boot": flip(bootAt), "lost": nil,
	} {
		ledger, err := os.ReadFile(path)
		if r.must(errors.Join(err, os.Remove(path))); spoil != nil {
			r.must(os.WriteFile(path, spoil(ledger), 0o600))
		}
		point, read := r.measured(idle)
		if r.wantRestores(point.ID); point.Added > 0 || name == "boot" && read < files*size {
			t.Errorf("%s: it has read %d bytes and added %d", name, read, point.Added)
		}
	}
	r.must(os.RemoveAll(r.folder())) // the ledger now names blobs that are gone
	r.wantRestores(r.withQuickKey().capture().ID)
}

func TestHeldPassNeedsNoStorage(t *testing.T) {
	t.Parallel()
	for fstype, wantShared := range map[string]bool{"ext4": false, "xfs": true} {
		t.Run(fstype, func(t *testing.T) {
			t.Parallel()
			r := newBareRig(t, newDisk(t, fstype), newFolder(t), "db").withQuickKey()
			var shared atomic.Int64
			r.member.Reserve = func(bytes int64, isShared bool) error {
				if isShared {
					shared.Add(bytes)
				}
				return nil
			}
			c := r.start()
			r.write("table", noise(1, 1<<20), 0)
			r.pass(c, mirror.Live, false)
			r.write("table", noise(2, 9<<20), 4096) // more than a pack
			r.write("log", []byte("entry"), 0)

			aborted, cancel := context.WithCancel(t.Context())
			cancel()
			_, _ = c.Pass(aborted, mirror.Held)
			r.must(unix.Mount("", r.client.Remote.Repository, "", unix.MS_REMOUNT|unix.MS_RDONLY, ""))
			r.pass(c, mirror.Held, true)
			r.must(unix.Mount("", r.client.Remote.Repository, "", unix.MS_REMOUNT, ""))
			var log unix.Stat_t
			r.must(unix.Stat(r.source+"/log", &log))
			read, err := c.HasRead(t.Context(), []linux.FileID{{Device: log.Dev, Inode: log.Ino}})
			if r.must(err); !read || (shared.Load() > 0) != wantShared {
				t.Errorf("it has read the log: %v, and holds %d bytes in reflinks", read, shared.Load())
			}

			held := treetest.Inventory(t, r.source)
			r.write("table", []byte("after the pause"), 5000)
			r.write("log", []byte("after"), 0)
			point := r.commit(c)
			r.models[point.ID] = held
			if c.Close(); shared.Load() != 0 {
				t.Errorf("%d bytes of reflinks were not given back", shared.Load())
			}
			r.wantRestores(point.ID)
			r.wantRestores(r.capture().ID)
		})
	}
}

func TestBusyGroup(t *testing.T) {
	t.Parallel()
	data := newRig(t)
	log := newBareRig(t, data.disk, data.client.Remote, "wal").withQuickKey()
	data.write("table", noise(1, 100<<10), 0)
	log.write("first", nil, 0)
	c, err := data.client.StartCapture(t.Context(), []backup.Member{data.member, log.member}, false)
	data.must(err)
	defer c.Close()
	writing, stop := context.WithCancel(t.Context())
	var writer sync.WaitGroup
	writer.Go(func() {
		for i := 0; writing.Err() == nil; i++ { // one name is by turns a directory, a link and a file
			name := fmt.Sprint(log.source, "/", i%7)
			_ = os.RemoveAll(name)
			switch i % 3 {
			case 0:
				_ = os.MkdirAll(name+"/a/b", 0o755)
			case 1:
				_ = os.Symlink("first", name)
			default:
				_ = os.WriteFile(name, noise(i, 9000), 0o644)
			}
			time.Sleep(100 * time.Microsecond)
		}
	})
	for range 3 {
		data.pass(c, mirror.Live, false)
	}
	for range 30 {
		_, err := c.Pass(t.Context(), mirror.Held)
		data.must(err)
	}
	stop()
	writer.Wait()
	data.pass(c, mirror.Held, true)
	points, _, err := c.Commit(t.Context())
	data.must(err)
	for i, r := range []*rig{data, log} {
		r.models[points[i].ID] = treetest.Inventory(t, r.source)
		r.wantRestores(points[i].ID)
		if p := r.points()[0]; !p.Time.Equal(points[0].Time) || !slices.Equal(p.Group, []string{"db", "wal"}) {
			t.Errorf("got %v beside %v", p, points[0])
		}
	}
	all, err := data.client.List(t.Context(), backup.Repository{})
	if data.must(err); len(all) != 2 {
		t.Errorf("all claims are %v", all)
	}
}

func TestOnlyAnExactPassIsCommitted(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	c := r.start()
	r.write("file", []byte("new"), 0)
	r.must(os.Chtimes(r.source+"/file", time.Time{}, time.Unix(0, 0)))
	if exact, err := c.Pass(t.Context(), mirror.Live); err == nil && exact {
		t.Skip("the machine has stalled for a second")
	}
	_, _, err := c.Commit(t.Context())
	wantError(t, err, "not exact")
	r.must(c.Prune(t.Context()))
	_, err = c.Pass(t.Context(), idle) // its blobs may have been pruned
	wantError(t, err, "over")
	wantIDs(t, r.points())
}

func TestNoRoom(t *testing.T) {
	t.Parallel()
	r := newBareRig(t, newDisk(t, "ext4"), storage.Config{}, "db")
	r.write("kept", noise(1, 100<<10), 0)
	first := r.capture()
	before := r.packBytes()
	var room atomic.Int64
	r.member.Reserve = func(bytes int64, _ bool) error {
		if room.Add(-bytes) < 0 {
			return volume.ErrNoSpace.Errorf("the disk is full")
		}
		return nil
	}
	_, err := r.restore(first.ID)
	r.must(err)
	err = r.client.Restore(t.Context(), r.member.Repository, first.ID, newBareRig(t, r.disk, storage.Config{}, "to").
		member.Place, r.member.Reserve)
	wantKind(t, err, volume.ErrNoSpace)

	r.write("large", noise(2, 12<<20), 0)
	room.Store(10 << 20) // for one pack
	_, err = r.try(false)
	if wantKind(t, err, volume.ErrNoSpace); r.packBytes() > before {
		t.Errorf("the failure has left %d bytes on the disk", r.packBytes()-before)
	}

	room.Store(1 << 20)
	c := r.start()
	_, err = c.Pass(t.Context(), mirror.Held) // which spools
	wantKind(t, err, volume.ErrNoSpace)
	c.Close()
	wantIDs(t, r.points(), first)
	r.wantRestores(first.ID)
	r.check()
}
