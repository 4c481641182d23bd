package storage_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/tests/s3test"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestMain(m *testing.M) {
	defer s3test.CloseShared()
	m.Run()
}

func open(t *testing.T, c storage.Config) storage.Storage {
	t.Helper()
	store, err := storage.Open(t.Context(), c, "/")
	testenv.Must(t, err)
	return store
}

func random(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.Read(data)
	return data
}

func wantError(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("got %v, want %v", err, want)
	}
}

// wantFailure also checks that nobody could take the error for a file that is missing or short.
func wantFailure(t *testing.T, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) ||
		errors.Is(err, fs.ErrNotExist) || errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("got %v, want a failure with %q", err, words)
	}
}

func wantFiles(t *testing.T, store storage.Storage, dir string, want ...string) {
	t.Helper()
	var got []string
	testenv.Must(t, store.List(t.Context(), dir, func(name string, size int64) error {
		got = append(got, fmt.Sprint(name, "=", size))
		return nil
	}))
	if slices.Sort(got); !slices.Equal(got, want) {
		t.Errorf("%q lists %q, want %q", dir, got, want)
	}
}

func wantDirs(t *testing.T, store storage.Storage, dir string, want ...string) {
	t.Helper()
	if got, err := store.Dirs(t.Context(), dir); err != nil || !slices.Equal(got, want) {
		t.Errorf("%q has the directories %q, want %q: %v", dir, got, want, err)
	}
}

func TestEveryStorageKeepsTheContract(t *testing.T) {
	behind := func(faults func(*proxy)) func(*testing.T) storage.Config {
		return func(t *testing.T) storage.Config {
			p := newProxy(t, true)
			faults(p)
			return p.config
		}
	}
	for name, config := range map[string]func(*testing.T) storage.Config{
		"folder":        markedFolder,
		"bucket":        func(t *testing.T) storage.Config { return s3test.Shared(t).Config(rand.Text() + "/a b+c") },
		"private CA":    behind(func(p *proxy) { p.config.Region = "" }),
		"throttled":     behind(func(p *proxy) { p.set(throttle()) }),
		"paged":         behind(func(p *proxy) { p.pageSize.Store(2) }),
		"broken bodies": behind(func(p *proxy) { p.pageSize.Store(2); p.set(breakBodies()) }),
		"no ranges":     behind(func(p *proxy) { p.noRanges.Store(true) }),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			store := open(t, config(t))
			wantFiles(t, store, "")
			wantDirs(t, store, "")
			checkFiles(t, store.Sub("files"))
			checkLists(t, store.Sub("lists"))
		})
	}
}

func checkFiles(t *testing.T, store storage.Storage) {
	ctx := t.Context()
	_, err := store.Get(ctx, "data/ab/file", 10)
	wantError(t, err, fs.ErrNotExist)
	wantError(t, store.ReadAt(ctx, "data/ab/file", make([]byte, 1), 0), fs.ErrNotExist)
	testenv.Must(t, store.Remove(ctx, "data/ab/file"))

	for _, size := range []int{8 << 20, 0, 1, 100_000} {
		data := random(size)
		testenv.Must(t, store.Put(ctx, "data/ab/file", data))
		if got, err := store.Get(ctx, "data/ab/file", int64(size)); err != nil || !bytes.Equal(got, data) {
			t.Fatalf("got %d bytes of %d: %v", len(got), size, err)
		}
		for _, span := range [][2]int{{0, size}, {size / 3, size / 2}, {size / 2, size}} {
			part := make([]byte, span[1]-span[0])
			testenv.Must(t, store.ReadAt(ctx, "data/ab/file", part, int64(span[0])))
			if !bytes.Equal(part, data[span[0]:span[1]]) {
				t.Errorf("%v of %d bytes differs", span, size)
			}
		}
		for _, offset := range []int{max(size-1, 0), size, size + 10} {
			wantError(t, store.ReadAt(ctx, "data/ab/file", make([]byte, 2), int64(offset)), io.ErrUnexpectedEOF)
		}
	}
	_, err = store.Get(ctx, "data/ab/file", 99_999)
	wantFailure(t, err, "more than the 99999 bytes")
	testenv.Must(t, store.Remove(ctx, "data/ab/file"))
	_, err = store.Get(ctx, "data/ab/file", 10)
	wantError(t, err, fs.ErrNotExist)

	wantFailure(t, store.Put(ctx, "../lists/file", nil), "no valid name")
	wantFailure(t, store.Sub("..").Put(ctx, "file", nil), "no valid name")
	cancelled, cancel := context.WithCancel(ctx)
	cancel()
	wantError(t, store.Put(cancelled, "file", nil), context.Canceled)
	wantError(t, store.List(cancelled, "", nil), context.Canceled)
}

func checkLists(t *testing.T, store storage.Storage) {
	ctx := t.Context()
	var group errgroup.Group
	for name := range strings.FieldsSeq("data/00/a data/00/b data/01/c data/ff/d data/ff/e database keys/k") {
		group.Go(func() error { return store.Sub("ns").Sub("claim").Put(ctx, name, []byte("abc")) })
	}
	for _, dir := range []string{"ns/claim2", "ns/tmp", "tmp/claim"} {
		group.Go(func() error { return store.Sub(dir).Put(ctx, "config", []byte("a")) })
	}
	group.Go(func() error { return store.Put(ctx, "mark", nil) })
	testenv.Must(t, group.Wait())

	claim := store.Sub("ns/claim")
	wantFiles(t, claim, "data", "data/00/a=3", "data/00/b=3", "data/01/c=3", "data/ff/d=3", "data/ff/e=3")
	wantFiles(t, claim, "keys/", "keys/k=3")
	wantFiles(t, claim, "locks")
	wantFiles(t, store, "tmp", "tmp/claim/config=1")
	wantDirs(t, store, "", "ns", "tmp")
	wantDirs(t, store, "ns", "claim", "claim2", "tmp")
	wantDirs(t, claim, "", "data", "keys")
	wantDirs(t, store, "absent")
	if want := store.String() + "/ns/claim"; claim.String() != want {
		t.Errorf("got %s, want %s", claim, want)
	}

	calls := 0
	wantError(t, claim.List(ctx, "", func(string, int64) error { calls++; return io.ErrClosedPipe }), io.ErrClosedPipe)
	if calls != 1 {
		t.Errorf("the listing went on for %d files", calls)
	}
	testenv.Must(t, claim.List(ctx, "", func(name string, _ int64) error { return claim.Remove(ctx, name) }))
	wantFiles(t, claim, "")
}

func TestStockResticFindsTheSameFiles(t *testing.T) {
	t.Parallel()
	from, to := newProxy(t, true).config, markedFolder(t)
	s3test.Restic(t, from, "ns/claim", "init")
	source, target := open(t, from).Sub("ns/claim"), open(t, to).Sub("ns/claim")
	testenv.Must(t, source.List(t.Context(), "", func(name string, size int64) error {
		data, err := source.Get(t.Context(), name, size)
		return errors.Join(err, target.Put(t.Context(), name, data))
	}))
	to.Repository = target.String()
	s3test.Restic(t, to, "", "check")
	_, err := s3test.TryRestic(t, to, "absent", "check")
	wantFailure(t, err, "repository does not exist")
}

func TestAReadOnlyStorageChangesNothing(t *testing.T) {
	c := markedFolder(t)
	testenv.Must(t, open(t, c).Put(t.Context(), "a/file", nil))
	c.ReadOnly = true
	store := open(t, c).Sub("a")
	wantError(t, store.Put(t.Context(), "other", nil), storage.ErrReadOnly)
	wantError(t, store.Remove(t.Context(), "file"), storage.ErrReadOnly)
	wantFiles(t, store, "", "file=0")
}
