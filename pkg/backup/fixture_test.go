package backup_test

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/backup"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/restic"
	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/s3test"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

func TestMain(m *testing.M) {
	testenv.SeedProperties(6)
	_ = flag.Set("test.parallel", "6") // several tests mostly wait
	// For the workers: a race ends one, and so fails its test.
	_ = os.Setenv("GORACE", "halt_on_error=1 atexit_sleep_ms=0")
	defer s3test.CloseShared()
	m.Run()
}

const idle = mirror.Idle

// T lets a property's failures reach rapid.
type T struct {
	testing.TB
	fatal func(...any)
}

func (t T) Fatal(args ...any)                 { t.fatal(args...) }
func (t T) Fatalf(format string, args ...any) { t.fatal(fmt.Sprintf(format, args...)) }

// rig is one volume, and a client that keeps its Points.
type rig struct {
	t      testing.TB
	client backup.Client
	member backup.Member
	// disk holds the source, the history and what is restored.
	disk, source, history string
	// models has the inventory of each Point that capture has made.
	models map[string][]string
}

func newDisk(t testing.TB, fstype string) string {
	return testenv.NewFilesystemInMemory(t, fstype, 512<<20).Path
}

func newFolder(t testing.TB) storage.Config {
	folder := testenv.MountMemory(t, "tmpfs", testenv.TempDir(t)+"/backups")
	return storage.Config{Repository: folder, Password: s3test.Password}
}

func openDir(t testing.TB, path string) *linux.Dir {
	testenv.Must(t, os.MkdirAll(path, 0o755))
	dir, err := linux.OpenDir(path, nil)
	testenv.Must(t, err)
	t.Cleanup(dir.Close)
	return dir
}

// newBareRig has no repository yet. With the zero remote it keeps scheduled snapshots.
func newBareRig(t testing.TB, disk string, remote storage.Config, claim string) *rig {
	base, err := os.MkdirTemp(disk, "")
	testenv.Must(t, err)
	r := &rig{t: t, disk: base, source: base + "/source", history: base + "/history", models: map[string][]string{}}
	r.client = backup.Client{Keeping: volume.Backups, Remote: remote, HostRoot: "/", Cluster: "first"}
	if remote.Repository == "" {
		r.client.Keeping = volume.Snapshots
	}
	r.member = backup.Member{
		Repository: backup.Repository{
			Claim: volume.Claim{Namespace: "ns", Name: claim}, History: openDir(t, r.history),
		},
		Place: tree.Place{Dir: openDir(t, r.source)}, Reserve: func(int64, bool) error { return nil },
		Volume: "volume-1", Made: time.Now(), Like: volume.Point{Volume: "pv-1", Line: "pv-1", Size: 1 << 30},
	}
	return r
}

// newRig has a repository in a folder, with a key that is quick to open.
func newRig(t testing.TB) *rig {
	return newBareRig(t, newDisk(t, "ext4"), newFolder(t), "db").withQuickKey()
}

func (r *rig) withQuickKey() *rig {
	_, err := restic.Create(r.t.Context(), r.storage().Sub(r.prefix()), s3test.Password, restic.PublicPassword)
	r.must(err)
	return r
}

func (r *rig) must(err error) {
	r.t.Helper()
	testenv.Must(r.t, err)
}

func (r *rig) storage() storage.Storage {
	s, err := storage.Open(r.t.Context(), r.client.Remote, "/")
	r.must(err)
	return s
}

func (r *rig) prefix() string { return "ns/" + r.member.Claim.Name }

// folder is where the repository lies, unless that is a bucket.
func (r *rig) folder() string {
	if r.client.Keeping == volume.Snapshots {
		return r.history + "/" + backup.LocalRepository
	}
	return r.client.Remote.Repository + "/" + r.prefix()
}

// files lists those below a folder of the repository.
func (r *rig) files(dir string) (paths []string) {
	r.must(linux.IgnoreMissing(filepath.WalkDir(r.folder()+"/"+dir, func(path string, e fs.DirEntry, err error) error {
		if err == nil && !e.IsDir() {
			paths = append(paths, path)
		}
		return err
	})))
	return paths
}

func (r *rig) packBytes() (bytes int64) {
	for _, path := range r.files("data") {
		info, err := os.Stat(path)
		r.must(err)
		bytes += info.Size()
	}
	return bytes
}

func (r *rig) restic(args ...string) string {
	r.t.Helper()
	if r.client.Keeping == volume.Snapshots {
		return s3test.Restic(r.t, storage.Config{Repository: r.folder(), Password: backup.LocalPassword}, "", args...)
	}
	return s3test.Restic(r.t, r.client.Remote, r.prefix(), args...)
}

func (r *rig) check() {
	r.t.Helper()
	r.restic("check", "--read-data", "--no-lock")
}

// noise is the same for the same seed, and does not compress.
func noise(seed any, length int) []byte {
	bytes := make([]byte, length)
	_, _ = rand.NewChaCha8(sha256.Sum256(fmt.Append(nil, seed))).Read(bytes)
	return bytes
}

func (r *rig) write(name string, data []byte, offset int64) {
	r.t.Helper()
	r.must(os.MkdirAll(filepath.Dir(r.source+"/"+name), 0o755))
	r.must(treetest.Overwrite(r.source+"/"+name, data, offset))
}

func (r *rig) keep(retention string) {
	var err error
	r.member.Keep, err = volume.ParseRetention(retention)
	r.must(err)
}

func (r *rig) makePruneDue() {
	stamp, old := r.history+"/"+backup.PrunedFile, time.Now().Add(-48*time.Hour)
	r.must(errors.Join(os.WriteFile(stamp, nil, 0o600), os.Chtimes(stamp, old, old)))
}

func (r *rig) start() *backup.Capture {
	r.t.Helper()
	c, err := r.client.StartCapture(r.t.Context(), []backup.Member{r.member}, false)
	r.must(err)
	r.t.Cleanup(c.Close)
	return c
}

func (r *rig) pass(c *backup.Capture, mode mirror.Mode, wantExact bool) {
	r.t.Helper()
	if exact, err := c.Pass(r.t.Context(), mode); err != nil || exact != wantExact {
		r.t.Fatalf("a pass of mode %d is exact: %v (%v), want %v", mode, exact, err, wantExact)
	}
}

func (r *rig) commit(c *backup.Capture) volume.Point {
	r.t.Helper()
	points, _, err := c.Commit(r.t.Context())
	r.must(err)
	r.models[points[0].ID] = treetest.Inventory(r.t, r.source)
	return points[0]
}

// try captures a volume that has no writers, and prunes even after a failure, as the driver does.
func (r *rig) try(takeOver bool) (point volume.Point, _ error) {
	ctx := r.t.Context()
	c, err := r.client.StartCapture(ctx, []backup.Member{r.member}, takeOver)
	if err != nil {
		return point, err
	}
	defer c.Close()
	var points []volume.Point
	if _, err = c.Pass(ctx, mirror.Idle); err == nil {
		points, _, err = c.Commit(ctx)
	}
	if err == nil {
		point = points[0]
		r.models[point.ID] = treetest.Inventory(r.t, r.source)
	}
	return point, cmp.Or(err, c.Prune(ctx))
}

func (r *rig) capture() volume.Point {
	r.t.Helper()
	point, err := r.try(false)
	r.must(err)
	return point
}

func (r *rig) points() []volume.Point {
	r.t.Helper()
	listings, err := r.client.List(r.t.Context(), r.member.Repository)
	if r.must(err); len(listings) == 0 {
		return nil
	}
	if listings[0].Problem != "" {
		r.t.Fatal(listings[0].Problem)
	}
	return listings[0].Points
}

func (r *rig) verify() backup.Findings {
	r.t.Helper()
	found, err := r.client.Verify(r.t.Context(), r.member.Repository)
	r.must(err)
	return found
}

func (r *rig) restore(id string) (path string, _ error) {
	path, err := os.MkdirTemp(r.disk, "restored")
	r.must(err)
	return path, r.client.Restore(r.t.Context(), r.member.Repository, id, tree.Place{Dir: openDir(r.t, path)}, nil)
}

func (r *rig) wantRestores(id string) {
	r.t.Helper()
	path, err := r.restore(id)
	r.must(err)
	wantSame(r.t, r.models[id], treetest.Inventory(r.t, path))
	r.must(os.RemoveAll(path))
}

func (r *rig) wantAllRestore() {
	r.t.Helper()
	for _, point := range r.points() {
		r.wantRestores(point.ID)
	}
}

func wantSame(t testing.TB, want, got []string) {
	t.Helper()
	for i := range max(len(want), len(got)) {
		if i >= len(want) || i >= len(got) || want[i] != got[i] {
			t.Fatalf("want\n%.900s\ngot\n%.900s", want[min(i, len(want)):], got[min(i, len(got)):])
		}
	}
}

func wantError(t testing.TB, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want an error with %q", err, text)
	}
}

func wantKind(t testing.TB, err, kind error) {
	t.Helper()
	if !errors.Is(err, kind) {
		t.Fatalf("got %v, want %v", err, kind)
	}
}

func wantIDs(t testing.TB, got []volume.Point, want ...volume.Point) {
	t.Helper()
	if !slices.EqualFunc(got, want, func(a, b volume.Point) bool { return a.ID == b.ID }) {
		t.Fatalf("the points are\n%v\nwant\n%v", got, want)
	}
}

// bytesRead is of all that a worker has read so far.
func bytesRead(t testing.TB, c *backup.Capture) int {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/io", c.Pid()))
	testenv.Must(t, err)
	bytes, err := strconv.Atoi(strings.Fields(string(text))[1])
	testenv.Must(t, err)
	return bytes
}
