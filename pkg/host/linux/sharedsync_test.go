package linux

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestASharedSyncCoversEachCallersChange(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const callers, changesEach = 16, 50
		var changes, durable, syncs atomic.Int64
		run := func() error { //nolint:unparam // await takes one that can fail
			covered := changes.Load() // what changes during a sync may miss it
			syncs.Add(1)
			time.Sleep(time.Millisecond)
			durable.Store(covered)
			return nil
		}
		s := newSharedSync()
		var group sync.WaitGroup
		for caller := range callers {
			group.Go(func() {
				for range changesEach {
					time.Sleep(time.Duration(caller) * 170 * time.Microsecond)
					mine := changes.Add(1)
					if err := s.await(s.last(), run); err != nil || durable.Load() < mine {
						t.Errorf("change %d was acknowledged with %d durable, and error %v", mine, durable.Load(), err)
					}
				}
			})
		}
		group.Wait()
		if syncs.Load() > changes.Load()/4 {
			t.Errorf("%d changes took %d syncs", changes.Load(), syncs.Load())
		}
	})
}

func TestAFailedSharedSyncReachesAllWhoseChangeItMayHaveLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, succeed := newSharedSync(), func() error { return nil }
		before := s.last()
		wantFailure := func(who string, err error) {
			if !errors.Is(err, unix.EIO) {
				t.Errorf("a caller %s got %v", who, err)
			}
		}
		failSlowly := func() error { time.Sleep(time.Second); return unix.EIO }
		go func() { wantFailure("that ran the sync", s.await(s.last(), failSlowly)) }()
		synctest.Wait()
		wantFailure("that came during it", s.await(s.last(), succeed))
		wantFailure("that opened the directory before it", s.await(before, succeed))
		if err := s.await(s.last(), succeed); err != nil {
			t.Errorf("a later caller got %v", err)
		}
	})
}

func TestOnlyDescriptorsOfOneDirectoryShareSyncs(t *testing.T) {
	dir, err := OpenDir(t.TempDir(), nil)
	testenv.Must(t, err)
	defer dir.Close()
	dir.ShareSyncs()
	testenv.Must(t, dir.Mkdir("child", 0o700))
	for name, want := range map[string]uint64{".": 1, "child": 0} {
		sub, err := dir.Sub(name)
		testenv.Must(t, err)
		before := dir.syncs.last()
		testenv.Must(t, sub.Sync())
		sub.Close()
		if counted := dir.syncs.last() - before; counted != want {
			t.Errorf("a sync of %q counted as %d of the directory's", name, counted)
		}
	}
}
