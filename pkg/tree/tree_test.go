package tree

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestMain(m *testing.M) {
	testenv.SeedProperties(40)
	m.Run()
}

func unthrottled(int) error { return nil }

// setUp gives a folder that holds an empty "tree" and a "decoy" with one file.
func setUp(t *testing.T) (string, *linux.Dir) {
	base := testenv.TempDir(t)
	testenv.Write(t, base+"/decoy/keep", "precious")
	testenv.Must(t, os.Mkdir(base+"/tree", 0o755))
	dir, err := linux.OpenDir(base, nil)
	testenv.Must(t, err)
	t.Cleanup(dir.Close)
	return base, dir
}

func TestRandomTreesMeasureAsDuDoesAndAreRemovedWhole(t *testing.T) {
	base, dir := setUp(t)
	rapid.Check(t, func(r *rapid.T) {
		dirs, files := []string{base + "/tree"}, []string{}
		testenv.Must(t, os.MkdirAll(dirs[0], 0o755))
		for i := range rapid.IntRange(0, 40).Draw(r, "entries") {
			name := string(rapid.SliceOfN(rapid.SampledFrom([]byte("a.-\n\xff *")), 0, 5).Draw(r, "name")) +
				strconv.Itoa(i)
			path := filepath.Join(rapid.SampledFrom(dirs).Draw(r, "parent"), name)
			switch kind := rapid.IntRange(0, 4).Draw(r, "kind"); {
			case kind == 0:
				testenv.Must(t, os.Mkdir(path, 0o755))
				dirs = append(dirs, path)
			case kind == 1:
				testenv.Must(t, os.Symlink(base+"/decoy", path))
			case kind == 2:
				testenv.Must(t, unix.Mkfifo(path, 0o600))
			case kind == 3 && len(files) > 0:
				testenv.Must(t, os.Link(rapid.SampledFrom(files).Draw(r, "original"), path))
			default:
				testenv.Write(t, path, strings.Repeat("x", rapid.IntRange(0, 20000).Draw(r, "size")))
				files = append(files, path)
			}
		}
		size, err := Measure(dir, "tree", unthrottled)
		want := du(t, "-B1", dirs[0]) + " " + du(t, "--inodes", dirs[0])
		if got := fmt.Sprint(size.Bytes, size.Inodes); err != nil || got != want {
			r.Fatalf("measured %s (%v), du says %s", got, err, want)
		}
		if err := errors.Join(Remove(t.Context(), dir, "tree"), testenv.Holds(base, "decoy"),
			testenv.Holds(base+"/decoy", "keep")); err != nil {
			r.Fatal(err)
		}
	})
}

func du(t *testing.T, unit, path string) string {
	return strings.Fields(testenv.Run(t, "du", "-s", unit, path))[0]
}

func dig(t *testing.T, from string, depth int) {
	fd, err := unix.Open(from, unix.O_DIRECTORY, 0)
	testenv.Must(t, err)
	for range depth {
		testenv.Must(t, errors.Join(unix.Mkdirat(fd, "d", 0o755), unix.Mkdirat(fd, "side", 0o755)))
		next, err := unix.Openat(fd, "d", unix.O_DIRECTORY, 0)
		testenv.Must(t, errors.Join(err, unix.Close(fd)))
		fd = next
	}
	testenv.Must(t, unix.Close(fd))
}

func TestDepthCostsNoDescriptors(t *testing.T) {
	const depth = 5000
	base, dir := setUp(t)
	dig(t, base+"/tree", depth)
	open := func() int { entries, _ := os.ReadDir("/proc/self/fd"); return len(entries) }
	before, most := open(), 0
	size, err := Measure(dir, "tree", func(int) error { most = max(most, open()); return nil })
	if err != nil || size.Inodes != 2*depth+1 || most > before+maxOpenDepth+2 {
		t.Errorf("%d inodes with %d more descriptors: %v", size.Inodes, most-before, err)
	}
	testenv.Must(t, errors.Join(Remove(t.Context(), dir, "tree"), testenv.Holds(base, "decoy")))
	if open() != before {
		t.Errorf("%d descriptors leaked", open()-before)
	}
}

func TestADeepDirectoryThatIsMovedDoesNotLeadTheWalkOut(t *testing.T) {
	base, dir := setUp(t)
	dig(t, base+"/tree", 400)
	moved := false
	_, err := Measure(dir, "tree", func(int) error {
		if !moved {
			moved = true
			return os.Rename(base+"/tree"+strings.Repeat("/d", 50), base+"/decoy/d")
		}
		return nil
	})
	if !errors.Is(err, ErrMoved) {
		t.Errorf("got %v", err)
	}
}

func TestOtherMountsAreLeftAlone(t *testing.T) {
	testenv.NeedRoot(t)
	base, dir := setUp(t)
	testenv.Write(t, base+"/tree/a/file", "x")
	testenv.Write(t, base+"/tree/pinned", "")
	testenv.Must(t, os.Mkdir(base+"/tree/a/mount", 0o755))
	// A bind from the same filesystem has the same device number.
	testenv.Must(t, unix.Mount(base+"/decoy", base+"/tree/a/mount", "", unix.MS_BIND, ""))
	testenv.Must(t, unix.Mount(base+"/decoy/keep", base+"/tree/pinned", "", unix.MS_BIND, ""))

	if size, err := Measure(dir, "tree", unthrottled); err != nil || size.Inodes != 3 {
		t.Errorf("measured %d inodes, want 3: %v", size.Inodes, err)
	}
	if err := Remove(t.Context(), dir, "tree"); err == nil || !strings.Contains(err.Error(), "unmount") {
		t.Errorf("got %v", err)
	}
	testenv.WantFile(t, base+"/decoy/keep", "precious")
	testenv.Must(t, testenv.Holds(base+"/tree/a", "mount"))
}

func TestRemoveCanBeCancelled(t *testing.T) {
	base, dir := setUp(t)
	testenv.Write(t, base+"/tree/file", "x")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := Remove(ctx, dir, "tree"); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	testenv.WantFile(t, base+"/tree/file", "x")
}

func TestAFileThatGainsLinksDuringTheWalkCountsOnce(t *testing.T) {
	base, dir := setUp(t)
	testenv.Write(t, base+"/tree/file", "x")
	testenv.Must(t, errors.Join(os.Link(base+"/tree/file", base+"/tree/link"), os.Mkdir(base+"/tree/later", 0o755)))
	for i := range entriesPerThrottle {
		testenv.Write(t, fmt.Sprint(base, "/tree/later/", i), "")
	}
	testenv.Must(t, os.Mkdir(base+"/tree/later/last", 0o755))
	size, err := Measure(dir, "tree", func(int) error {
		return os.Link(base+"/tree/file", base+"/tree/later/last/link")
	})
	if want := int64(entriesPerThrottle + 4); size.Inodes != want || err != nil {
		t.Errorf("counted %d inodes, want %d: %v", size.Inodes, want, err)
	}
}
